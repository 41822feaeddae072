import json
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch

from tests.toy_sims import LineConfig
from vla_rl.contracts import ActionPart, ActionSpec, Conventions, InputError

INF = np.inf
RELEASED = {  # LIBERO's, as the first release stored it
    **{"size": 7, "space": "cartesian", "frame": "base", "mode": "delta", "rotation": "axis_angle"},
    **{"metres_per_unit": 0.05, "radians_per_unit": 0.5, "rate_hz": 20.0, "gripper_close": 1.0, "gripper_open": -1.0},
}


def arm(side, close=0.0, open=1.0, unit=1.0):
    gripper = ActionPart(f"{side}_gripper", "gripper", close=close, open=open)
    return ActionPart(side, "joints", 2, unit=unit), gripper


TWO_ARMS = ActionSpec(mode="absolute", parts=(*arm("left"), *arm("right")))


@pytest.mark.parametrize(
    ("keys", "layout"),
    [
        ({}, [("position", 3), ("rotation", 3), ("gripper", 1)]),
        ({"size": 6}, [("position", 3), ("rotation", 3)]),
        ({"size": 4}, [("position", 3), ("gripper", 1)]),
        ({"size": 2}, [("position", 2)]),
        ({"size": 2, "gripper_close": 0, "gripper_open": 1}, [("position", 1), ("gripper", 1)]),
        ({"size": 8, "rotation": "quaternion_xyzw"}, [("position", 3), ("rotation", 4), ("gripper", 1)]),
        ({"size": 8, "space": "joint"}, [("joints", 7), ("gripper", 1)]),
        ({"size": 8, "space": "joint", "gripper_close": 0, "gripper_open": 0}, [("joints", 8)]),
        ({"space": "other"}, [("other", 7)]),
    ],
)
def test_flat_keys_imply_the_parts(keys, layout):
    assert [(part.kind, part.size) for part in ActionSpec(**keys).layout] == layout


def test_parts_give_the_size_the_names_and_every_gripper():
    assert TWO_ARMS.names == ("left.0", "left.1", "left_gripper", "right.0", "right.1", "right_gripper")
    assert (TWO_ARMS.size, TWO_ARMS.grippers) == (6, {2: (1, 0), 5: (1, 0)})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"mode": "Absolute"}, "action.mode 'Absolute'. Did you mean 'absolute'"),
        ({"space": "CARTESIAN"}, "action.space"),
        ({"space": "cartesian."}, "action.space"),
        ({"space": None}, "action.space"),
        ({"frame": ""}, "action.frame"),
        ({"rotation": "axisangle"}, "Did you mean 'axis_angle'"),
        ({"size": "7"}, "action.size is '7'"),
        ({"size": 10**9}, "action.size"),
        ({"rate_hz": 0}, "positive"),
        ({"metres_per_unit": "5e-2"}, "a number"),
        ({"gripper_open": float("nan")}, "a number"),
        ({"low": [0, 1]}, "a list of 7"),
        ({"low": 2}, "action.low of position.x"),
        ({"parts": [{"name": "a", "kind": "gripper"}]}, "`close` and `open`"),
        ({"parts": [{"name": "a", "kind": "joints", "close": 1}]}, "no meaning"),
        ({"parts": [{"name": "a", "kind": "joints", "sise": 1}]}, "Did you mean 'size'"),
        ({"parts": [{"name": "a", "kind": "rotation", "size": 4}]}, "3 for axis_angle"),
        ({"parts": [*arm("a"), *arm("a")]}, "repeated"),
        ({"parts": arm("a"), "size": 4}, "3, the sum"),
        ({"parts": arm("a"), "gripper_open": 0}, "Leave out gripper_"),
    ],
)
def test_every_value_is_validated(keys, message):
    with pytest.raises(InputError, match=message):
        ActionSpec(**keys)


@pytest.mark.parametrize("array", [np.float32, torch.tensor])
@pytest.mark.parametrize(
    ("keys", "clipped"),
    [
        ({}, [-1, 1]),
        ({"mode": "absolute"}, [-3, 200]),
        ({"mode": "absolute", "low": 0, "high": [512, 100]}, [0, 100]),
        ({"low": -INF}, [-3, 1]),
        ({"gripper_close": 255, "gripper_open": 0}, [-1, 200]),
    ],
)
def test_actions_are_clipped_to_their_own_range(array, keys, clipped):
    assert ActionSpec(size=2, **keys).clip(array([[-3.0, 200.0]])).tolist() == [clipped]


def test_a_spec_survives_strict_json_and_released_ones_equal_todays():
    spec = replace(TWO_ARMS, low=[-INF, 0, 0] * 2, high=3)
    again = ActionSpec.from_dict(json.loads(json.dumps(asdict(spec), allow_nan=False)))
    assert again == spec and again.limits[0].tolist() == [-INF, 0, 0] * 2
    assert ActionSpec.from_dict(json.loads(json.dumps(spec.to_dict()))).limits[1].tolist() == [3] * 6
    assert ActionSpec.from_dict(RELEASED) == ActionSpec()
    assert ActionSpec(low=-1, high=1).to_dict() == RELEASED
    assert ActionSpec.from_dict(RELEASED | {"mode": "Absolute", "frame": "my own"}) == ActionSpec(
        mode="absolute", frame="other"
    )


def test_declared_parts_mean_the_same_as_the_flat_keys_that_imply_them():
    parts = [ActionPart("move", "position", 3), ActionPart("turn", "rotation", 3), arm("a", 1, -1)[1]]
    assert not ActionSpec(parts=parts).differences(ActionSpec())
    assert ActionSpec(parts=parts, frame="tool").differences(ActionSpec()).keys() == {"move.frame", "turn.frame"}
    assert not ActionSpec(space="joint", frame="none", metres_per_unit=0).differences(ActionSpec(space="joint"))


def test_gripper_ends_units_and_the_order_of_parts_convert_exactly():
    degrees = ActionSpec(mode="absolute", parts=(*arm("right", 100, 0, np.pi / 180), *arm("left", 1, -1)))
    conversion, action = TWO_ARMS.conversion(degrees), np.array([0.1, 0.2, 1.0, np.pi, -np.pi / 2, 0.25])
    assert conversion(action) == pytest.approx([180, -90, 75, 0.1, 0.2, -1])
    assert conversion.inverse(conversion(torch.tensor(action))).numpy() == pytest.approx(action)
    assert "order" in TWO_ARMS.differences(replace(TWO_ARMS, parts=(*arm("right"), *arm("left"))))


@pytest.mark.parametrize(
    "keys",
    [
        {"rate_hz": 10},
        {"mode": "velocity"},
        {"frame": "tool"},
        {"rotation": "euler_xyz"},
        {"space": "joint"},
        {"metres_per_unit": 0},
        {"metres_per_unit": 0.01},  # a full step would be clipped
        {"gripper_close": 0, "gripper_open": 0},
    ],
)
def test_what_does_not_convert_exactly_is_refused(keys):
    assert ActionSpec().conversion(ActionSpec(**keys)) is None
    with pytest.raises(InputError, match=f"action {next(iter(keys))} is"):
        Conventions(ActionSpec(), {}, ()).conversion(replace(LineConfig().spec(), action=ActionSpec(**keys)))


def test_demonstrations_lift_an_implied_range_and_must_keep_a_declared_one():
    velocities, shown = ActionSpec(2, "joint", mode="velocity"), np.array([[0.0, -2.5], [0.5, 0.0]])
    assert velocities.demonstrated(shown, "d").clip(3 * shown).tolist() == (3 * shown).tolist()
    assert velocities.demonstrated(shown / 5, "d").clip(shown).tolist() == [[0, -1], [0.5, 0]]
    taught, spec = Conventions(velocities.demonstrated(shown, "d"), {}, ()), LineConfig().spec()
    taught.check(replace(spec, action=replace(velocities, low=-3, high=3)))
    with pytest.raises(InputError, match="would clip"):
        taught.check(replace(spec, action=velocities))
    with pytest.raises(InputError, match=r"In d, arm\.1 of the action runs from -2\.5 to 0, but .* -2 to 2"):
        replace(velocities, low=-2, high=2).demonstrated(shown, "d")


@pytest.mark.parametrize("kind", ["joints", "position"])
def test_a_unit_that_was_never_stated_rescales_no_target(kind):
    def arm(**unit):
        return ActionSpec(mode="absolute", parts=[ActionPart("arm", kind, 2, **unit)])

    assert arm().conversion(arm(unit=1.0)) is None
    assert not arm().differences(replace(arm(), metres_per_unit=0, radians_per_unit=0))
    flat = ActionSpec(6, "joint", mode="absolute")
    assert flat.conversion(replace(flat, radians_per_unit=1.0)) is None


def test_arms_in_another_order_are_not_matched_by_place():
    def arms(*names):
        return ActionSpec(parts=[ActionPart(name, "joints", 2, unit=1.0) for name in names])

    assert arms("left", "right", "neck").conversion(arms("right", "left", "head")) is None
    assert not arms("left", "right", "neck").differences(arms("left", "right", "head"))

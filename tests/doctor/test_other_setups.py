"""Set-ups unlike the shipped ones, on which a check must neither cry wolf nor pass what it has not tried."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import vla_rl
from vla_rl.contracts import ActionSpec, Camera, Conventions, EnvSpec, Episode, Observation, Task
from vla_rl.data.demonstration import Demonstration
from vla_rl.diagnosis import dataset
from vla_rl.diagnosis.actions import compare_gripper
from vla_rl.diagnosis.agreement import DemoSteps, check_agreement, check_spread
from vla_rl.diagnosis.dataset import replay
from vla_rl.diagnosis.findings import Diagnosis
from vla_rl.policy import Agent
from vla_rl.training.preflight import check_range, check_weights

SPEC = EnvSpec("made_up", "suite", (Task(0, "go", "go", 50),), {}, {"eef_pos": 3}, ActionSpec(size=3))


class Reader(Agent):
    """It moves by `scale` times the colour of the scene's first pixel, or of the state's `hint` if it is blind."""

    label, chunk = "a reader", 1

    def __init__(self, roles, scale=1.0, blind=False):
        super().__init__()
        self.conventions = Conventions(SPEC.action, {role: Camera(role) for role in roles}, ())
        self.scale, self.blind = scale, blind

    def act(self, observation, memories):
        colour = observation.state["hint"] if self.blind else observation.images["scene"][:, 0, 0]
        return self.scale * (colour[:, None] / 127.5 - 1)

    def save(self, folder):
        raise NotImplementedError


def statuses(agent, sides, shown=1.0, count=96):
    """Beside a demonstrator who acts like `Reader(scale=shown)`, but for some noise."""
    rng = np.random.default_rng(0)
    images = {role: rng.integers(256, size=(count, side, side, 3), dtype=np.uint8) for role, side in sides.items()}
    hint = images["scene"][:, 0, 0]
    demonstrated = shown * (hint / 127.5 - 1 + rng.normal(0, 0.1, (count, 3)))
    moments = DemoSteps("the demonstrations", Observation(images, {"hint": hint}, ("go",) * count), demonstrated)
    return {each.check: each.status for each in check_agreement(agent, SPEC, moments, 32).findings}


def test_camera_roles_pass_only_if_exchanging_them_does_harm():
    both = {"scene": 4, "wrist": 4}
    assert set(statuses(Reader(both), both).values()) == {"ok"}
    assert statuses(Reader(both, blind=True), both)["camera roles"] == "unknown"
    assert statuses(Reader(both), {"scene": 4, "wrist": 6})["camera roles"] == "unknown"
    assert statuses(Reader(["scene"]), {"scene": 4})["camera roles"] == "ok"


def test_small_actions_are_no_fault_where_the_demonstrator_makes_them_too():
    one = {"scene": 4}
    assert "fault" not in statuses(Reader(one, scale=0.03), one, shown=0.03).values()
    found = statuses(Reader(one, scale=0.03), one)
    assert found.pop("action scale") == "fault" and set(found.values()) == {"unknown"}


def test_a_handful_of_moments_decides_nothing_and_absent_parts_are_not_listed():
    found = statuses(Reader([], blind=True), {"scene": 4}, count=6)
    assert found == {"action axes": "unknown", "action scale": "unknown"}


@pytest.mark.parametrize(
    ("action", "healthy"),
    [
        (ActionSpec(), False),  # 1 mm
        (ActionSpec(metres_per_unit=0.5), True),  # Isaac Lab's: 1 cm
        (ActionSpec(space="joint", radians_per_unit=0.1), False),
        (ActionSpec(space="joint", radians_per_unit=1.0), True),
    ],
)
def test_whether_a_motion_is_too_small_depends_on_the_unit(action, healthy):
    assert (check_range(replace(SPEC, action=action), np.full((4, 7), 0.02), None) is None) == healthy


def test_a_closed_hand_beside_a_demonstrator_who_never_closes_proves_no_inversion():
    opened, mixed = np.full((20, 7), -1.0), np.repeat([[-1.0] * 7, [1.0] * 7], 10, axis=0)
    assert compare_gripper(ActionSpec(), -opened, opened, "them").status == "warning"
    assert compare_gripper(ActionSpec(), -mixed, mixed, "them").status == "fault"


def demonstration(size, positions, episode=None):
    moves = np.random.default_rng(0).uniform(-1, 1, (30, size)).astype(np.float32)
    state = {"eef_pos": np.resize(moves, (30, positions)).cumsum(0), "finger_pos": np.ones((30, 2))}
    low_dim = Observation({}, state, ("go",) * 30)
    return Demonstration(name="made up", low_dim=low_dim, actions=moves, cameras={}, episode=episode)


@pytest.mark.parametrize("positions", [2, 3])
def test_planar_demonstrations_are_unknown_rather_than_a_crash(positions):
    planar = replace(SPEC, state={"eef_pos": positions}, action=ActionSpec(size=2))
    assert dataset.check_motion(planar, [demonstration(2, positions)]).status == "unknown"


@pytest.mark.filterwarnings("error")
def test_fingers_without_a_declared_command_are_not_judged():
    undeclared = replace(SPEC, state={"finger_pos": 2}, action=ActionSpec(gripper_close=0, gripper_open=0))
    assert dataset.check_gripper(undeclared, [demonstration(7, 3)]).status == "unknown"


def test_tasks_that_share_an_instruction_keep_their_own_start_states(monkeypatch):
    monkeypatch.setattr("vla_rl.diagnosis.dataset._play", lambda *_, **__: None)
    spec = replace(SPEC, tasks=(Task(0, "near", "go", 50), Task(1, "far", "go", 50)))
    episodes = [Episode("suite", task, "train", 7) for task in (0, 1)]
    replays = replay(SimpleNamespace(spec=spec, slots=2), spec, [demonstration(3, 3, each) for each in episodes])
    assert [each.episode for each in replays] == episodes


def test_weights_that_are_elsewhere_are_not_passed():
    assert check_weights(Reader([])).status == "unknown"


def test_the_result_type_is_public():
    assert vla_rl.Diagnosis is Diagnosis


@pytest.mark.parametrize(("deviation", "warns"), [(0.1, False), (1.0, False), (10.0, True)])
def test_statistics_that_flatten_the_arms_motion_are_too_wide(deviation, warns):
    policy = SimpleNamespace(conventions=Conventions(SPEC.action, {}, ("eef_pos",)))
    policy.normalise_state = lambda state: state / deviation
    seen = Observation({}, {"eef_pos": np.linspace(0, 0.3, 30).reshape(10, 3)}, ("go",) * 10)
    assert (check_spread(policy, SPEC, seen) is not None) == warns

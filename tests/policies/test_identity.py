import hashlib
import json
from dataclasses import replace

import pytest

from tests.policies.robots import CPU, robot
from vla_rl.contracts import ActionSpec, Camera
from vla_rl.runs.hashes import began_with, hash_policy, how_it_acts, same_acting, same_hash
from vla_rl_policies.mini import MiniBlindConfig

SPEC = robot(ActionSpec(rate_hz=10.0))


def first_release(policy, rate_hz):
    """Its record of how `policy` acts, and its hash."""
    action = {"size": 7, "space": "cartesian", "frame": "base", "mode": "delta", "rotation": "axis_angle"}
    action |= {"metres_per_unit": 0.05, "radians_per_unit": 0.5, "gripper_close": 1.0, "gripper_open": -1.0}
    conventions = {
        "action": action | {"rate_hz": rate_hz},
        "cameras": {},
        "state": ["joints"],
        "axis_angle": "positive_x",
    }
    acting = [2, 4, conventions]
    digest = hashlib.sha256(json.dumps(acting, sort_keys=True).encode())
    for name, tensor in policy.state_dict().items():
        digest.update(name.encode() + tensor.numpy().tobytes())
    return acting, digest.hexdigest()


@pytest.mark.parametrize(("rate_hz", "same"), [(10.0, True), (10, True), (20.0, False)])
def test_a_stored_run_knows_its_policy_however_a_number_was_spelt(rate_hz, same):
    policy = MiniBlindConfig().load(SPEC, CPU)
    acting, stored = first_release(policy, rate_hz)
    assert (same_hash(stored, hash_policy(policy)) or began_with(stored, policy)) == same
    assert same_acting(acting, json.loads(json.dumps(how_it_acts(policy)))) == same


@pytest.mark.parametrize("change", [{"cameras": {"scene": Camera("scene")}}, {"action": replace(SPEC.action, low=-2)}])
def test_other_conventions_are_another_policy(change):
    policy = MiniBlindConfig().load(SPEC, CPU)
    stored, policy.conventions = hash_policy(policy), replace(policy.conventions, **change)
    assert not same_hash(stored, hash_policy(policy)) and not began_with(stored, policy)

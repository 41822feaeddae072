import ast
import importlib.util
from pathlib import Path

import numpy as np
import pytest

from vla_rl.contracts import Episode
from vla_rl.evaluation.plans import evaluation_plan, training_plan
from vla_rl.policy.start_states import SeenStartStates
from vla_rl_sims.libero import LiberoConfig
from vla_rl_sims.libero.suites import SETTLING_ACTION

pytestmark = pytest.mark.libero


def spec(**settings):
    return LiberoConfig(renderer="none", tasks=0, **settings).spec()


@pytest.mark.lerobot
def test_lerobots_limits_are_those_of_its_installed_source():
    source = Path(importlib.util.find_spec("lerobot").origin).with_name("sim") / "integrations" / "libero.py"
    tables = [node for node in ast.parse(source.read_text()).body if isinstance(node, ast.AnnAssign)]
    (limits,) = (ast.literal_eval(node.value) for node in tables if node.target.id == "TASK_SUITE_MAX_STEPS")
    assert len(limits) == 5
    assert {suite: spec(suite=suite, protocol="lerobot").tasks[0].max_steps for suite in limits} == limits


def test_the_protocol_is_recorded_and_a_custom_limit_is_measured_against_it():
    named = {"name": "LIBERO, RLinf's protocol", "step_limit": "240", "settling_steps": "15", "renderer": "none"}
    assert named.items() <= spec(protocol="rlinf").protocol.items()
    assert spec(protocol="rlinf", max_steps=240) == spec(protocol="rlinf")
    assert "not RLinf's 240" in spec(protocol="rlinf", max_steps=220).caveats[0]


def test_training_on_the_official_states_is_an_overlap():
    for borrows, expected in ((False, "none"), (True, "some")):
        trained = spec(train_on_test_states=borrows)
        exposure = SeenStartStates.of(trained, training_plan(trained, 0, range(1)))
        assert exposure.overlap([(spec(), evaluation_plan(spec(), "test", 1))])[0] == expected


@pytest.mark.slow
def test_rlinfs_start_is_five_settling_steps_after_the_standard_one():
    states = []
    for protocol, more in (("standard", 0), ("standard", 5), ("rlinf", 0)):
        world = LiberoConfig(renderer="none", protocol=protocol).make_world()
        world.reset(Episode("libero_object", 0, "test", 0))
        for _ in range(more):
            world.act(SETTLING_ACTION)
        states.append(world.simulation.data.qpos.copy())
        world.close()
    assert np.array_equal(states[1], states[2]) and not np.array_equal(states[0], states[2])

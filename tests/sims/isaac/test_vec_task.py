"""Isaac Gym's style, by contract only."""

import ast
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import vla_rl
import vla_rl_sims.isaac
from vla_rl.contracts import Episode, InputError

POINT = (
    *("sim=isaac", "sim.factory=tests.sims.isaac.vec_tasks:Point", "sim.instruction=go", "sim.max_steps=20"),
    *("sim.success=extras/arrived", "sim.state.eef_pos=env/states/position", "sim.state.eef_quat=obs[3:7]"),
    *("sim.action={size: 3, rate_hz: 20, space: cartesian, frame: base, mode: delta, metres_per_unit: 0.05}",),
    "sim.slots=3",
)
EPISODES = [Episode("point", 0, "train", index) for index in range(3)]


@pytest.mark.parametrize("same_step", [False, True])
def test_each_ending_has_its_verdict_and_last_observation_whenever_the_task_would_reset(settings, same_step):
    actions = np.zeros((3, 20, 3), np.float32)
    actions[:2, :, 0] = [[0.9], [-1.0]]
    with settings(*POINT, f"sim.kwargs.same_step={same_step}", "sim.state.x=obs[0:1]").open() as env:
        for _ in range(2):  # no reset of the round before is left pending
            start = env.reset([0, 1, 2], EPISODES).state["x"][:, 0]
            step = env.step([0, 1, 2], actions)
            assert step.steps.tolist() == [7, 7, 12]
            assert step.success.tolist() == [True, False, False]
            assert step.terminated.tolist() == [True, True, False]
            assert step.truncated.tolist() == [False, False, True]
            assert step.observation.state["x"][:, 0] - start == pytest.approx([7 * 0.045, -7 * 0.05, 0], abs=1e-6)


@pytest.mark.parametrize("same_step", [False, True])
def test_the_rewards_are_the_tasks_own_up_to_each_ending(settings, same_step):
    actions = np.zeros((3, 10, 3), np.float32)
    actions[:2, :, 0] = [[0.9], [-1.0]]
    with settings(*POINT, f"sim.kwargs.same_step={same_step}").with_rewards().open() as env:
        start = env.reset([0, 1, 2], EPISODES).state["eef_pos"][:, :1]
        step = env.step([0, 1, 2], actions)
    expected = -np.abs(0.3 - start - 0.05 * actions[..., 0].cumsum(axis=1))
    expected[:2, 7:] = 0
    assert step.env_rewards == pytest.approx(expected, abs=1e-6)


def test_slots_reset_in_one_write_repeatably_and_apart_from_the_trainers_generator(settings):
    before = torch.get_rng_state()
    with settings(*POINT).open() as env:
        task = env._batch._task.env
        writes, starts = (
            task.writes,
            [env.reset([0, 2], pair).state["eef_pos"] for pair in (EPISODES[:2], EPISODES[1:], EPISODES[:2])],
        )
        assert task.writes == writes + 3
    assert np.array_equal(starts[0], starts[2]) and not np.array_equal(starts[0], starts[1])
    assert torch.equal(before, torch.get_rng_state())


def test_it_conforms_but_for_what_it_declares(settings):
    outcomes = vla_rl.conform(*POINT)
    assert {name for name in outcomes if outcomes[name] == "passed"} == {"shapes", "last_observation", "translation"}
    assert "not paired" in settings(*POINT).spec().caveats[0]


@pytest.mark.slow
def test_a_worker_imports_isaac_gym_before_torch_and_trains(tmp_path, monkeypatch):
    (tmp_path / "isaacgym.py").write_text(
        f"import sys\nassert 'torch' not in sys.modules\nopen({str(tmp_path / 'imported')!r}, 'w').close()\n"
    )
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{Path(__file__).parents[3]}")
    small = ("algo.iterations=2", "algo.episodes=4", "eval.episodes=2", "val.episodes=0", f"run.dir={tmp_path / 'run'}")
    vla_rl.train(*POINT, f"sim.python={sys.executable}", "policy=mini_blind", *small)
    assert (tmp_path / "imported").exists()
    assert len((tmp_path / "run/metrics.jsonl").read_text().splitlines()) == 2


def test_the_source_is_python_3_8():
    for path in Path(vla_rl_sims.isaac.__file__).parent.glob("*.py"):
        ast.parse(path.read_text(), feature_version=(3, 8))


@pytest.mark.parametrize(
    ("argument", "complaint"),
    [
        ("sim.factory=tests.sims.isaac.vec_tasks", "MODULE:FUNCTION"),
        ("sim.factory=isaacgymenvs:make", "cannot be imported.*sim.python=PATH"),
        ("sim.factory=tests.sims.isaac.vec_tasks:Pint", "no function called Pint"),
        ("sim.factory=tests.sims.isaac.vec_tasks:deaf", "built 1 slots for num_envs=3"),
        ("sim.factory=argparse:Namespace", "must return a VecTask.*reset_idx"),
        ("sim.factory=tests.sims.isaac.vec_tasks:WithGoals", "slots alone.*goal_env_ids"),
        ("sim.kwargs.num_envs=1", "sim.slots"),
        ("sim.kwargs.size=1", "unexpected keyword argument 'size'"),
        ("sim.success=extras/distance", "not just 0 and 1"),
        ("sim.success=extras/mean", "flags are: extras/time_outs, extras/arrived"),
        ("sim.state.eef_pos=env/states/postion", "Did you mean 'position'"),
        ("sim.state.eef_pos=env/dt", "a row for each slot"),
        ("sim.state.finger_pos=obs", "finger_pos has 7 numbers and not 2"),
        ("sim.action.rate_hz=40", "set sim.action.rate_hz=20"),
    ],
)
def test_a_task_that_does_not_fit_the_settings_is_refused(settings, argument, complaint):
    with pytest.raises(InputError, match=complaint):
        settings(*POINT, argument).open()

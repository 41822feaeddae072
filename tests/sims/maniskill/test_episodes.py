from contextlib import closing
from types import SimpleNamespace
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import vla_rl
from vla_rl.contracts import Episode, InputError
from vla_rl.data.hdf5.layouts import _PANDA_ACTIONS
from vla_rl_sims.maniskill import ManiSkillConfig
from vla_rl_sims.maniskill.instructions import INSTRUCTIONS
from vla_rl_sims.maniskill.isolation import changing_only

pytestmark = [pytest.mark.maniskill, pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
USER = "tests.sims.maniskill.user_tasks"
ON = np.ones(1, bool)


def config(**settings):
    return ManiSkillConfig(**{"device": "cpu", "workers": 0, "slots": 1, "image_size": 32, **settings})


@pytest.fixture(scope="module", autouse=True)
def compiled_shaders():
    """SAPIEN drops them with its last scene, and lavapipe takes ten seconds to compile them again."""
    with closing(config().make_batch(1)) as batch:
        batch.observe([0])
        yield


def episode(index):
    return Episode("any", 0, "train", index)


@pytest.mark.parametrize("task", ["StackCube-v1", "PegInsertionSide-v1"])  # the second is rebuilt for each episode
def test_an_episode_equals_that_of_a_new_stock_environment_whatever_ran_before(task):
    actions = np.random.default_rng(0).uniform(-1, 1, (1, 6, 7)).astype(np.float32)
    with config(suite=task).open() as env:
        env.reset([0], [episode(0)])
        env.step([0], -actions)
        found = [env.reset([0], [episode(1)]), env.step([0], actions).observation]

    settings = {"obs_mode": "rgb", "control_mode": "pd_ee_delta_pose", "sensor_configs": {"width": 32, "height": 32}}
    with closing(gym.make(task, sim_backend="physx_cpu", render_backend="cpu", **settings)) as stock:
        seen = [stock.reset(seed=episode(1).start_seed % 2**32)[0], *(stock.step(action)[0] for action in actions[0])]
    for ours, theirs in zip(found, (seen[0], seen[-1]), strict=True):
        for role, camera in (("scene", "base_camera"), ("wrist", "hand_camera")):
            np.testing.assert_array_equal(ours.images[role], theirs["sensor_data"][camera]["rgb"])
        (x, y, z, qw, qx, qy, qz), joints = theirs["extra"]["tcp_pose"][0].tolist(), theirs["agent"]["qpos"][0].tolist()
        assert {name: values[0].tolist() for name, values in ours.state.items()} == {
            "eef_pos": [x, y, z],
            "eef_quat": [qx, qy, qz, qw],
            "finger_pos": [joints[7], -joints[8]],
            "joint_pos": joints[:7],
        }


def test_it_conforms():
    outcomes = vla_rl.conform(
        "sim=maniskill", "sim.device=cpu", "sim.workers=0", "sim.image_size=48", "sim.max_steps=14"
    )
    assert set(outcomes.values()) == {"passed"}


def test_pushing_the_cube_to_the_target_succeeds_and_draws_only_when_observed():
    with closing(config().make_batch(1)) as batch:
        task = batch.simulation.env
        camera = task.scene.sensors["base_camera"]
        with mock.patch.object(camera, "capture", wraps=camera.capture) as capture:
            batch.reset([0], [episode(0)])
            behind, verdicts = task.obj.pose.p[0] - torch.tensor([0.05, 0, 0]), []
            while len(verdicts) < 50 and not any(verdicts):
                target = behind if len(verdicts) < 15 else task.goal_region.pose.p[0] + torch.tensor([0, 0, 0.02])
                move = ((target - task.agent.tcp.pose.p[0]) * 10).clip(-0.5, 0.5).tolist()
                verdicts.append(int(batch.act(np.float32([[*move, 0, 0, 0, -1]]), ON)[0]))
            assert capture.call_count == 0
            batch.observe([0]), batch.picture(0)
            assert capture.call_count == 1
        assert verdicts[-1] == 1 and len(verdicts) > 15
        assert (task.obj.pose.p - task.goal_region.pose.p)[0, :2].norm() < task.goal_radius


def test_a_users_task_brings_its_words_and_its_failure_and_leaves_torchs_generator_alone():
    sim, before = config(suite=f"{USER}:UserKeepLow-v0", kwargs={"ceiling": 0.3}), torch.get_rng_state()
    with sim.open() as env:
        first = env.reset([0], [episode(0)])
        step = env.step([0], np.tile(np.float32([0, 0, 1, 0, 0, 0, 1]), (1, 20, 1)))
        other = mock.patch(f"{USER}.KeepLow.get_language_instruction", return_value=["pull"])
        with other, pytest.raises(InputError, match="changed from 'push, and keep low' to 'pull'"):
            env.reset([0], [episode(1)])
    assert (first.instructions, sim.spec().suite) == (("push, and keep low",), "UserKeepLow-v0")
    assert (step.terminated[0], step.success[0]) == (True, False)
    assert 0.3 < step.observation.state["eef_pos"][0, 2] < 0.36
    assert torch.equal(torch.get_rng_state(), before)


def test_a_pose_that_is_assigned_for_one_slot_keeps_the_others():
    from mani_skill.utils.structs import Pose

    task = SimpleNamespace(goal=Pose.create_from_pq(torch.zeros(3, 3)))
    with changing_only(task, [1], 3):
        task.goal = Pose.create_from_pq(torch.ones(1, 3))
    assert task.goal.p[:, 0].tolist() == [0, 1, 0]


def test_a_task_that_runs_physics_while_it_resets_forgets_the_last_episode():
    with config(suite=f"{USER}:UserSettling-v0", instruction="push", max_steps=5).open() as env:
        first = env.reset([0], [episode(0)])
        env.step([0], np.ones((1, 3, 7)))
        np.testing.assert_array_equal(env.reset([0], [episode(0)]).state["joint_pos"], first.state["joint_pos"])


def test_an_action_means_what_the_spec_says():
    """Where deltas add to the target, the tool comes to rest exactly one action away."""
    action = np.float32([0.3, -0.2, 0.5, 0.6, -0.5, 0.4, 1])
    with config(control_mode="pd_ee_target_delta_pose").open() as env:
        spec, start = env.spec.action, env.reset([0], [episode(0)]).state
        end = env.step([0], np.stack([action, *[action * [0, 0, 0, 0, 0, 0, 1]] * 30])[None]).observation.state
    assert (spec.mode, spec.rotation) == ("target_delta", "euler_xyz")
    np.testing.assert_allclose((end["eef_pos"] - start["eef_pos"])[0], action[:3] * spec.metres_per_unit, atol=3e-4)
    turn = Rotation.from_quat(end["eef_quat"][0]) * Rotation.from_quat(start["eef_quat"][0]).inv()
    np.testing.assert_allclose(turn.as_euler("XYZ"), action[3:6] * spec.radians_per_unit, atol=3e-4)


@pytest.mark.parametrize("mode", ["pd_ee_delta_pose", "pd_ee_delta_pos", "pd_joint_delta_pos", "pd_joint_pos"])
def test_maniskills_demonstrations_are_read_with_the_same_meaning(mode):
    assert config(control_mode=mode).spec().action == _PANDA_ACTIONS[mode]


def test_joint_targets_beyond_one_radian_are_reached():
    with config(control_mode="pd_joint_pos").open() as env:
        target = env.reset([0], [episode(0)]).state["joint_pos"][0] + np.float32([0, -0.1, 0, 0.1, 0, 0.1, 0])
        step = env.step([0], np.tile(np.append(target, 1), (1, 15, 1)))
    assert np.abs(target).max() > 1.5
    assert step.observation.state["joint_pos"][0] == pytest.approx(target, abs=0.02)


def test_a_task_that_ignores_its_seed_gets_a_caveat():
    sim = config(suite=f"{USER}:UserUnseeded-v0", instruction="push")
    assert any("same seed again" in caveat for caveat in sim.spec().caveats)
    assert "seeding" not in sim.exemptions()


@pytest.mark.parametrize("task", INSTRUCTIONS)
def test_every_task_with_an_instruction_builds_without_a_download(task):
    sim = config(suite=task, control_mode="pd_joint_delta_pos")
    spec = sim.spec()
    assert spec.cameras["scene"] == (32, 32) and spec.state["eef_pos"] == 3
    assert "start_states" not in spec.protocol
    assert ("translation" in sim.exemptions()) == (task in ("RollBall-v1", "PickCubeSO100-v1"))
    assert any("hides goal_site" in caveat for caveat in spec.caveats) == task.startswith("PickCube")


def test_the_keys_reach_the_task():
    kwargs = {"sim_config": {"control_freq": 10}, "sensor_configs": {"hand_camera": {"width": 16}}}
    spec = config(
        suite="PickCube-v1", robot="panda_wristcam", instruction="lift it", max_steps=70, kwargs=kwargs
    ).spec()
    assert (spec.cameras, spec.action.rate_hz) == ({"scene": (32, 32), "wrist": (32, 16)}, 10)
    assert (spec.tasks[0].instruction, spec.tasks[0].max_steps, spec.state["goal_pos"]) == ("lift it", 70, 3)
    assert "not ManiSkill's 50" in " ".join(spec.caveats)


@pytest.mark.lerobot
def test_a_vla_trains_on_scenes_in_a_worker(tmp_path):
    sim = ("sim=maniskill", "sim.device=cpu", "sim.workers=1", "sim.slots=2", "sim.max_steps=10", "sim.image_size=64")
    job = ("policy=pi0_tiny", "algo.episodes=2", "algo.critic_warmup=1", "algo.iterations=2", "device=cpu")
    vla_rl.train(*sim, *job, "eval.episodes=1", "val.episodes=0", f"run.dir={tmp_path}")
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 2
    assert "<video" in (tmp_path / "report.html").read_text()

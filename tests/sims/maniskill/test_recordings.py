"""Demonstrations as ManiSkill itself records them."""

import numpy as np
import pytest

from tests.data.script import read


@pytest.mark.maniskill
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("task", "mode"),
    [
        ("PickCube-v1", "pd_ee_target_delta_pose"),
        ("PushT-v1", "pd_ee_delta_pose"),
        ("PickCubeSO100-v1", "pd_joint_delta_pos"),
    ],
)
def test_what_maniskills_recorder_writes_has_the_spec_of_the_simulator(tmp_path, task, mode):
    from vla_rl_sims.maniskill import ManiSkillConfig

    spec = ManiSkillConfig(suite=task, control_mode=mode, device="cpu", workers=0, slots=1, image_size=32).spec()
    import gymnasium
    from mani_skill.utils.wrappers import RecordEpisode

    options = {
        "sim_backend": "physx_cpu",
        "render_backend": "sapien_cpu",
        "sensor_configs": {"width": 32, "height": 32},
    }
    env = RecordEpisode(
        gymnasium.make(task, obs_mode="rgb", control_mode=mode, **options), str(tmp_path), save_video=False
    )
    actions = np.random.default_rng(0).uniform(-1, 1, (3, spec.action.size)).astype(np.float32)
    first = env.reset(seed=0)[0]["agent"]["qpos"][0, : spec.state["joint_pos"]].numpy().copy()
    for action in actions:
        env.step(action)
    env.close()

    data = read(tmp_path, instruction="go")
    assert (data.spec.cameras, data.spec.state) == (spec.cameras, spec.state)
    assert not data.spec.action.differences(spec.action) and data.episodes[0].success is False
    assert np.array_equal(data.episodes[0].actions, actions)
    assert np.array_equal(data.episodes[0].low_dim.state["joint_pos"][0], first)

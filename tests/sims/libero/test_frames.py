"""What a robot is told of LIBERO: where its arm stands, and how far that moves for a delta."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from vla_rl.envs.local import LocalEnv
from vla_rl.policy.conventions import LIBERO
from vla_rl.policy.shares import probe_shares
from vla_rl_robot.state_frame import PRESETS
from vla_rl_sims.libero import LiberoConfig
from vla_rl_sims.tabletop.panda import tool_pose

pytestmark = [pytest.mark.libero, pytest.mark.slow]


def opened(suite, task):
    sim = LiberoConfig(suite=suite, tasks=task, renderer="none", workers=0)
    return LocalEnv(sim.make_world, sim.spec(), 1)


@pytest.mark.parametrize(
    ("preset", "suite", "task"),
    [
        ("libero_table", "libero_spatial", 0),
        ("libero_table", "libero_10", 2),
        ("libero_floor", "libero_object", 0),
        ("libero_living_room", "libero_10", 0),
        ("libero_study", "libero_10", 5),
    ],
)
def test_a_franka_at_liberos_joints_gives_liberos_state(preset, suite, task):
    with opened(suite, task) as env:
        theirs = env.reset([0], [env.spec.episode(task, "val", 0)]).state
    position, rotation, _ = tool_pose(theirs["joint_pos"][0])
    ours = PRESETS[preset].convert({"eef_pos": position, "eef_quat": Rotation.from_matrix(rotation).as_quat()})
    np.testing.assert_allclose(ours["eef_pos"], theirs["eef_pos"][0], atol=2e-4)
    assert abs(ours["eef_quat"] @ theirs["eef_quat"][0]) == pytest.approx(1, abs=1e-5)
    assert env.spec.state_frame == LIBERO.state_frame == PRESETS[preset].name


def test_the_presets_shares_are_those_that_libero_shows():
    with opened("libero_spatial", 0) as env:
        found = probe_shares(env)
    assert (found.share, found.rotation_share) == pytest.approx((LIBERO.share, LIBERO.rotation_share), rel=0.08)

import mujoco
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from vla_rl.contracts import Episode
from vla_rl_sims.tabletop import TabletopConfig, panda
from vla_rl_sims.tabletop.suites import SUITES
from vla_rl_sims.tabletop.world import TabletopWorld


def start(suite="pick_place", task=0, index=0, world=None):
    world = world or TabletopWorld(suite, 64)
    world.reset(Episode(suite, task, "test", index))
    return world


def act(world, *action, times=1):
    return [world.act(np.array(action, np.float32)) for _ in range(times)][-1]


def state(world):
    return world.observe()[1]


def demonstrate(world, imperfection=0.0, steps=70):
    return any(world.act(world.expert_action(imperfection)) for _ in range(steps))


def test_the_arm_has_the_pandas_kinematics():
    # Franka's documented flange positions: at zero, and in the ready pose; the tool is 0.1034 m further.
    ready = np.array([0, -1, 0, -3, 0, 2, 1]) * np.pi / 4
    assert panda.tool_pose(np.zeros(7))[0] == pytest.approx([0.088, 0, 0.926 - 0.1034], abs=1e-6)
    assert panda.tool_pose(ready)[0] == pytest.approx([0.307, 0, 0.590 - 0.1034], abs=1e-3)
    world, jacobian = start(), np.zeros((6, 27))
    for joints in np.random.default_rng(0).uniform(*world.model.jnt_range[:7].T, size=(10, 7)):
        world.data.qpos[:7] = joints
        mujoco.mj_forward(world.model, world.data)
        mujoco.mj_jacSite(world.model, world.data, jacobian[:3], jacobian[3:], 0)
        expected = world.data.site_xpos[0], world.data.site_xmat[0].reshape(3, 3), jacobian[:, :7]
        for ours, theirs in zip(panda.tool_pose(joints), expected, strict=True):
            assert ours == pytest.approx(theirs, abs=1e-9)


@pytest.mark.parametrize("axis", range(3))
def test_each_action_coordinate_moves_or_turns_about_its_base_axis(axis):
    world, unit = start(), np.eye(3)[axis]
    before = state(world)
    act(world, *unit, 0, 0, 0, -1)
    act(world, 0, 0, 0, 0, 0, 0, -1, times=3)
    assert state(world)["eef_pos"] - before["eef_pos"] == pytest.approx(0.043 * unit, abs=0.008)
    act(world, 0, 0, 0, *0.4 * unit, -1)
    act(world, 0, 0, 0, 0, 0, 0, -1, times=5)
    turned = Rotation.from_quat(state(world)["eef_quat"]) * Rotation.from_quat(before["eef_quat"]).inv()
    assert turned.as_rotvec() == pytest.approx(0.2 * unit, abs=0.01)


def test_close_closes_and_open_opens():
    world = start()
    act(world, 0, 0, 0, 0, 0, 0, 1, times=5)
    assert state(world)["finger_pos"] == pytest.approx([0, 0], abs=1e-3)
    act(world, 0, 0, 0, 0, 0, 0, -1, times=5)
    assert state(world)["finger_pos"] == pytest.approx([0.04, -0.04], abs=1e-3)


@pytest.mark.parametrize(("condim", "held"), [(3, True), (1, False)], ids=["with friction", "without"])
def test_the_gripper_holds_by_friction_alone(condim, held):
    world = start("insert")
    original = world.model.geom_condim.copy()
    try:
        world.model.geom_condim[:] = condim
        act(world, 0, 0, 0, 0, 0, 0, 1, times=30)
    finally:
        world.model.geom_condim[:] = original
    assert (abs(world.landmarks()[0, 2] - state(world)["eef_pos"][2] + 0.025) < 0.003) == held


@pytest.mark.parametrize("suite", SUITES)
def test_wild_actions_keep_the_joints_within_their_limits_and_earn_almost_nothing(suite):
    rng, world, successes = np.random.default_rng(0), start(suite), 0
    low, high = world.model.jnt_range[:7].T
    for index in range(10):
        start(suite, 0, index, world)
        for action in rng.uniform(-1, 1, size=(6, 7)).repeat(10, axis=0):
            successes += act(world, *action)
            assert (low < world.data.qpos[:7]).all() and (world.data.qpos[:7] < high).all()
    assert successes <= 2


@pytest.mark.parametrize("suite", SUITES)
def test_the_expert_solves_every_task_and_imperfection_hurts(suite):
    world, limit = start(suite), SUITES[suite].max_steps
    plan = [(n % len(SUITES[suite].instructions), n) for n in range(24)]
    exact, clumsy = (sum(demonstrate(start(suite, *e, world), level, limit) for e in plan) for level in (0, 6))
    assert exact >= 23 and clumsy < 20


@pytest.mark.parametrize("suite", SUITES)
def test_solving_one_instruction_solves_no_other(suite):
    world = start(suite, task=1)
    assert demonstrate(world)
    solved = [task for task in range(len(SUITES[suite].instructions)) if SUITES[suite].success(world.data, task)]
    assert solved == [1]


def test_a_cube_that_is_still_held_on_its_mat_does_not_count():
    world = start()
    while (action := world.expert_action(0))[6] > 0 or not _at_goal(world):
        assert not world.act(action)
    assert not act(world, 0, 0, -0.05, 0, 0, 0, 1, times=8)
    assert act(world, 0, 0, 0, 0, 0, 0, -1, times=3)


def _at_goal(world):
    return np.linalg.norm(np.diff(world.landmarks()[:, :3], axis=0)) < 0.015


@pytest.mark.parametrize(("offset", "enters"), [(0.002, True), (0.005, False)])
def test_the_socket_leaves_a_few_millimetres(offset, enters):
    world = start("insert")
    world.data.mocap_pos[0], world.data.mocap_quat[0] = (0.6, 0.25, 0), (1, 0, 0, 0)
    world.data.qpos[9:16] = 0.6 + offset, 0.25, 0.072, 1, 0, 0, 0
    assert act(world, 0, 0, 0, 0, 0, 0, -1, times=5) == enters


def test_the_scene_camera_is_upright_and_unmirrored():
    # It faces the robot, so +y is to its right, and +x is nearer: lower in the picture.
    world, places = start(), []
    for x, y in ((0.5, -0.15), (0.5, 0.15), (0.6, 0.15)):
        world.data.qpos[9:12] = x, y, 0.06
        frame = world.observe()[0]["scene"].astype(int)
        places.append(np.argwhere(frame[..., 0] > 4 * frame[..., 1]).mean(axis=0))
    assert places[0][1] < 24 and places[1][1] > 40 and places[2][0] > places[1][0] + 5


def test_an_episode_run_alone_equals_the_same_episode_run_last_in_a_worker():
    episode = Episode("pick_place", 3, "test", 7)

    def finish(env, slot, which, film=()):
        seen = [env.reset([slot], [which], film)]
        while not (step := env.step([slot], env.expert_actions([slot], 1.0)[:, None])).success[0]:
            seen.append(step.observation)
        return [values for each in seen for values in (*each.images.values(), *each.state.values())]

    with TabletopConfig(workers=0).open() as env:
        alone = finish(env, 0, episode)
    with TabletopConfig(workers=2).open() as env:
        others = [finish(env, 1, Episode("pick_place", 3, split, 7)) for split in ("train", "val")]
        last = finish(env, 1, episode, film=[1])
    assert len(last) == len(alone) and all(map(np.array_equal, last, alone))
    assert not any(np.array_equal(other[0], alone[0]) for other in others), "the splits have other layouts"

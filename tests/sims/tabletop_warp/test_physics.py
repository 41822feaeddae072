import numpy as np
import pytest

from tests.sims.tabletop_warp.twins import REST, SLOTS, Twins
from vla_rl.contracts import Episode, InputError, RunError
from vla_rl_sims.tabletop.suites import SUITES
from vla_rl_sims.tabletop.variation import Variation

pytestmark = [pytest.mark.warp, pytest.mark.slow]
DRAW = "vla_rl_sims.tabletop.scene.draw_variation"


def test_the_controller_sets_the_same_targets_up_to_every_limit(device):
    twins, rng = Twins(device, "reach"), np.random.default_rng(0)
    stops, at_a_stop, gaps = twins.worlds[0].model.jnt_range[:7], 0, []
    for actions in rng.uniform(-1, 1, (5, SLOTS, 7)).astype(np.float32).repeat(8, axis=0):
        twins.align()
        twins.batch.physics.goal_rotations.assign(np.array([each.goal_rotation for each in twins.worlds], np.float32))
        twins.act(actions)
        gaps += list(twins.gap("ctrl").max(axis=1))
        goals = np.array([world.goal_rotation for world in twins.worlds])
        assert twins.batch.physics.goal_rotations.numpy() == pytest.approx(goals, abs=1e-5)
        at_a_stop += (np.abs(twins.reference("ctrl")[:, :7, None] - stops) < 0.1001).sum()
    assert np.median(gaps) < 5e-6 and at_a_stop
    assert max(gaps) < 3e-3, "float32 times 5e4, the condition number at a singular pose"


def positions(twins):
    """The coordinates of `qpos` that are no quaternion."""
    return [*range(9), *(first + axis for first in range(9, twins.data.qpos.shape[1], 7) for axis in range(3))]


@pytest.mark.parametrize("suite", ["pick_place", "insert"])
def test_an_action_leads_from_the_same_state_to_the_same_state(device, suite):
    twins, gaps = Twins(device, suite, randomise=["friction", "mass", "delay"]), []
    for _ in range(16):
        twins.align()
        twins.act(twins.expert())
        gaps += list(twins.gap("qpos")[:, positions(twins)].max(axis=1))
    assert (np.percentile(gaps, [50, 90, 100]) < [1e-5, 2e-4, 1e-2]).all(), "only a few impacts may differ"


@pytest.mark.parametrize("randomise", [False, ["friction", "mass", "delay"]], ids=["plain", "varied"])
@pytest.mark.parametrize("suite", SUITES)
def test_the_same_actions_solve_the_same_episodes_along_the_same_path(device, suite, randomise):
    twins = Twins(device, suite, randomise=randomise)
    assert max(twins.gap(name).max() for name in ("qpos", "ctrl")) < 1e-6
    ends, worst = np.zeros((2, SLOTS)), np.zeros(SLOTS)
    for time in range(1, twins.tasks[0].max_steps + 1):
        going = ends[1] == 0
        ends = np.where(ends == 0, time * np.array(twins.act(twins.expert())), ends)
        worst = np.maximum(worst, going * twins.gap("qpos")[:, positions(twins)].max(axis=1))
        if ends.all():
            break
    # Contact amplifies rounding, so one episode may go its own way.
    assert ((ends[0] == ends[1]) & (ends[1] > 0)).sum() >= SLOTS - 1, ends
    assert np.median(worst) < 3e-3, worst


@pytest.mark.parametrize("steps", [0, 1, 9, 10])
def test_actions_arrive_in_the_same_physics_step(device, monkeypatch, steps):
    monkeypatch.setattr(DRAW, lambda episode, **settings: Variation(delay_s=0.01 * steps))
    twins = Twins(device, "reach")
    for _ in range(3):
        twins.act(twins.expert())
        assert max(twins.gap(name)[:, :7].max() for name in ("qpos", "ctrl")) < 1e-4


def test_a_delay_of_more_than_an_action_is_refused(device, monkeypatch):
    monkeypatch.setattr(DRAW, lambda episode, **settings: Variation(delay_s=0.11))
    with pytest.raises(InputError, match=r"delay_s is 0\.11.*at most 0\.1"):
        Twins(device)


def test_each_world_has_its_own_friction_and_mass(device):
    twins = Twins(device, "reach", randomise=["friction", "mass"])
    for world in twins.worlds:  # one cube is thrown along the table, and another is pushed with a newton
        world.data.qpos[9:] = 0.3, 0.4, 0.02, 1, 0, 0, 0, 0.7, -0.4, 0.02, 1, 0, 0, 0, 0.7, 0.4, 0.02, 1, 0, 0, 0
        world.data.qvel[9], world.data.qfrc_applied[15] = 0.4, 1.0
    twins.data.qfrc_applied.assign(twins.reference("qfrc_applied").astype(np.float32))
    twins.align()
    twins.act(REST)
    for coordinate in (9, 16):
        assert twins.gap("qpos")[:, coordinate].max() < 0.1 * np.ptp(twins.reference("qpos")[:, coordinate])


@pytest.mark.parametrize("suite", SUITES)
def test_verdicts_agree_around_every_threshold(device, suite):
    twins, rng = Twins(device, suite), np.random.default_rng(0)
    solved = {}
    for _ in range(twins.tasks[0].max_steps):
        for slot, world in enumerate(twins.worlds):
            if slot not in solved and world.act(world.expert_action(0.0)):
                solved[slot] = world.data.qpos.copy()
    verdicts = []
    for _ in range(100):
        for slot, qpos in solved.items():  # props are moved and stirred, mostly in one way at a time
            data = twins.worlds[slot].data
            props, sizes = len(qpos[9:]) // 7, rng.choice([0.0, 1.0], 5, p=[0.6, 0.4])
            data.qpos[:], data.qvel[:] = qpos, 0
            data.qpos[9:] += (
                rng.normal(size=(props, 7)) * np.repeat([0.015, 0.004, 0.2] * sizes[:3], [2, 1, 4])
            ).ravel()
            data.qvel[9:] = (rng.normal(size=(props, 6)) * np.repeat([0.015, 0.4] * sizes[3:], 3)).ravel()
            for pose in data.qpos[9:].reshape(-1, 7):
                pose[3:] /= np.linalg.norm(pose[3:])
        twins.align()
        twins.data.nacon.zero_()
        twins.batch.physics.success_test.launch()
        ours = twins.batch.physics.success_test.success.numpy()
        for slot in solved:
            verdicts.append((ours[slot], SUITES[suite].success(twins.worlds[slot].data, twins.episodes[slot].task)))
    ours, theirs = np.array(verdicts).T
    assert np.array_equal(ours, theirs) and 0.1 < theirs.mean() < 0.9


def test_a_cube_that_is_still_held_on_its_mat_does_not_count(device):
    twins = Twins(device)
    arrived = np.zeros(SLOTS, bool)
    for _ in range(30):
        actions, landmarks = twins.expert(), twins.batch.landmarks(range(SLOTS))
        arrived |= np.linalg.norm(landmarks[:, 0, :3] - landmarks[:, 1, :3], axis=1) < 0.02
        actions[arrived] = 0, 0, -0.05, 0, 0, 0, 1
        assert not twins.act(actions)[0].any()
    assert np.any([twins.act(REST)[0] for _ in range(2)], axis=0)[arrived].all() and arrived.sum() >= SLOTS - 1


def test_a_reset_slot_forgets_its_past_and_leaves_the_others_alone(device):
    def play(batch, slots, count):
        for _ in range(count):
            actions = REST.copy()
            actions[slots] = batch.expert_actions(slots, 1.0)
            batch.act(actions, np.ones(SLOTS, bool))
        frames, state = batch.observe(slots)
        return state["joint_pos"], batch.landmarks(slots)[:, 0], frames["wrist"].cpu().numpy().mean(axis=(1, 2))

    straight, interrupted = Twins(device, randomise=True), Twins(device, randomise=True)
    first, second = play(straight.batch, [0, 1], 5), play(straight.batch, [0, 1], 5)
    play(interrupted.batch, [0, 5], 5)
    interrupted.batch.reset([5, 2], [straight.episodes[1], Episode("pick_place", 3, "train", 0)])
    for found, early, late in zip(play(interrupted.batch, [0, 5], 5), first, second, strict=True):
        assert found == pytest.approx(np.stack([late[0], early[1]]), abs=0 if device == "cpu" else 0.02)


@pytest.mark.parametrize(("room", "flag"), [({"CONTACTS": 4}, "NARROWPHASE"), ({"CONSTRAINTS": 32}, "NEFC")])
def test_running_out_of_room_stops_the_run(device, monkeypatch, room, flag):
    for name, size in room.items():
        monkeypatch.setattr(f"vla_rl_sims.tabletop_warp.physics.{name}", size)
    with pytest.raises(RunError, match=f"ran out of room.*{flag}"):
        Twins(device).act(REST)


def test_divergence_stops_the_run_but_not_in_an_idle_slot_which_a_reset_heals(device):
    twins = Twins(device)
    twins.worlds[3].data.qvel[2] = np.nan
    twins.align()
    twins.batch.act(REST, np.arange(SLOTS) != 3)
    with pytest.raises(RunError, match=r"diverged.*index=3"):
        twins.batch.act(REST, np.ones(SLOTS, bool))
    twins.batch.reset([3], [twins.episodes[3]])
    twins.batch.act(REST, np.ones(SLOTS, bool))
    assert np.isfinite(twins.data.qpos.numpy()).all()

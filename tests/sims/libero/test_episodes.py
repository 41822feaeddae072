"""What an episode starts from, and that nothing else decides how it goes."""

import pickle

import numpy as np
import pytest

from vla_rl.contracts import Episode, InputError, RunError
from vla_rl_sims.libero import LiberoConfig
from vla_rl_sims.libero.suites import StartState, official_states

pytestmark = [pytest.mark.libero, pytest.mark.slow]

SUITE, TASK = "libero_spatial", 5  # the bowl on the ramekin, beside a cabinet and a stove
ACTIONS = np.random.default_rng(0).uniform(-1, 1, (4, 7)).astype(np.float32)


def episode(split, index, task=TASK):
    return Episode(SUITE, task, split, index)


def start_state(world, split, index):
    start = StartState.of(episode(split, index))
    return start.state(world.simulation.sample_layout(start.seed))


def as_bytes(frames, state):
    return {name: np.ascontiguousarray(values).tobytes() for name, values in {**frames, **state}.items()}


def after(world, action, count):
    for _ in range(count):
        world.act(np.float32(action))
    return world.robot_state()


def test_the_bowl_settles_where_the_published_results_had_it(world):
    """MuJoCo 3.4 lets it slide to 37 mm from the ramekin's centre."""
    world.reset(episode("test", 0))
    body = world.simulation.data.body
    offset = body("akita_black_bowl_1_main").xpos - body("glazed_rim_porcelain_ramekin_1_main").xpos
    assert np.hypot(*offset[:2]) == pytest.approx(0.0145, abs=0.0005)


def test_a_test_episode_is_its_official_state_after_half_a_second_of_settling(world):
    world.reset(episode("test", 31))
    data = world.simulation.data
    plate = world.simulation.model.joint("plate_1_joint0").qposadr[0]
    xy = official_states(SUITE, TASK)[:, 1 + plate : 3 + plate]
    assert np.linalg.norm(xy - data.qpos[plate : plate + 2], axis=1).argmin() == 31
    assert data.time == pytest.approx(10 / 20)


def test_train_and_val_layouts_are_new_and_spread_like_the_official_ones(world):
    world.reset(episode("train", 0))
    official = official_states(SUITE, TASK)
    fresh = np.array([start_state(world, split, index) for split in ("train", "val") for index in range(25)])
    arm, objects = slice(1, 8), slice(10, 1 + world.simulation.model.nq)
    for part in arm, objects:
        assert len(np.unique(np.concatenate([official, fresh])[:, part], axis=0)) == 100
    assert fresh[:, arm].std(axis=0).mean() == pytest.approx(official[:, arm].std(axis=0).mean(), rel=0.2)
    assert np.abs(fresh.mean(axis=0) - official.mean(axis=0)).max() < 0.02


def test_training_on_test_states_wraps_the_index_and_leaves_val_alone():
    test, borrowed = StartState.of(episode("test", 7)), StartState.of(episode("train", 10**15 + 7), True)
    assert borrowed.seed == test.seed and np.array_equal(borrowed.official, test.official)
    assert StartState.of(episode("val", 7), True).official is None
    assert StartState.of(episode("train", 7)).official is None


@pytest.mark.parametrize(
    ("split", "index", "message"),
    [("test", 50, "at most 50"), ("test", -1, "at most 50"), ("tset", 0, "'test'")],
)
def test_an_episode_that_does_not_exist_is_refused(world, split, index, message):
    with pytest.raises(InputError, match=message):
        world.reset(episode(split, index))


@pytest.mark.parametrize(("role", "camera"), [("scene", "agentview"), ("wrist", "robot0_eye_in_hand")])
def test_a_marked_object_appears_where_a_pinhole_camera_puts_it(world, role, camera):
    """A flip of either axis would move it by more than the tolerance."""
    world.reset(episode("test", 0))
    model, data = world.simulation.model, world.simulation.data
    eye, axes = world.posed().camera(camera).xpos, world.posed().camera(camera).xmat.reshape(3, 3)
    depth = 0.24
    half_view = depth * np.tan(np.radians(model.camera(camera).fovy[0]) / 2)
    point = eye + axes @ [half_view / 2, half_view / 2, -depth]  # half-way to the top right corner
    plate = model.body("plate_1_main").id
    geoms = model.geom_bodyid == plate
    before = model.geom_rgba.copy(), model.geom_matid.copy()
    model.geom_rgba[geoms], model.geom_matid[geoms] = (1, 0, 1, 1), -1
    try:
        data.joint("plate_1_joint0").qpos[:3] = point
        world.act(np.zeros(7))
        frame = world.observe()[0][role].astype(int)
    finally:
        model.geom_rgba[:], model.geom_matid[:] = before
    rows, columns = np.nonzero(np.minimum(frame[..., 0], frame[..., 2]) - frame[..., 1] > 40)
    assert (rows.mean(), columns.mean()) == pytest.approx((16, 48), abs=6)


def test_only_observing_draws_and_only_once(world, monkeypatch):
    import mujoco

    drawn = []
    render = mujoco.mjr_render
    monkeypatch.setattr(mujoco, "mjr_render", lambda *arguments: drawn.append(render(*arguments)))
    world.reset(episode("train", 2))
    after(world, ACTIONS[0], 2)
    assert drawn == []
    frames, state = world.observe()
    assert world.picture().shape == (64, 128, 3)
    assert len(drawn) == len(frames) == 2
    assert {name: (values.dtype, len(values)) for name, values in state.items()} == {
        name: (np.float64, size) for name, size in LiberoConfig().spec().state.items()
    }


def test_a_reset_leaves_the_global_generator_alone(world):
    before = pickle.dumps(np.random.get_state())
    world.reset(episode("train", 3))
    assert pickle.dumps(np.random.get_state()) == before


@pytest.mark.parametrize("placement", [True, False])
def test_a_reset_that_keeps_failing_ends(world, monkeypatch, placement):
    world.reset(episode("train", 0))
    from robosuite.utils.errors import RandomizationError
    from robosuite.utils.placement_samplers import SequentialCompositeSampler

    def fail(*_):
        raise RandomizationError("no room") if placement else ZeroDivisionError

    monkeypatch.setattr(SequentialCompositeSampler, "sample", fail)
    with pytest.raises(RunError if placement else ZeroDivisionError):
        world.reset(episode("train", 0))


def test_an_episode_alone_in_a_worker_equals_it_last_among_other_worlds(world, capfd):
    target = episode("val", 4)
    with LiberoConfig(image_size=64, workers=1, slots=1).open() as env:
        seen = [env.reset([0], [target]), env.step([0], ACTIONS[None]).observation]
    alone = [as_bytes(observation.images, observation.state) for observation in seen]
    assert capfd.readouterr() == ("", "")

    other = LiberoConfig(image_size=64).make_world()
    world.reset(episode("train", 0))
    after(world, [1, 1, -1, 1, 0, 0, 1], 3)
    world.reset(target)
    other.reset(episode("train", 1))  # the same model, with the fixtures elsewhere
    assert other.simulation is world.simulation
    last = [as_bytes(*world.observe())]
    for action in ACTIONS:
        other.act(-action)
        world.act(action)
    other.observe()
    other.reset(Episode("libero_object", 0, "train", 0))
    other.observe()
    other.close()
    last.append(as_bytes(*world.observe()))
    assert last == alone

from dataclasses import fields
from pathlib import Path

import mujoco
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import vla_rl_sims.tabletop
from vla_rl.contracts import Episode, InputError
from vla_rl_sims.tabletop import TabletopConfig, panda
from vla_rl_sims.tabletop.config import KINDS
from vla_rl_sims.tabletop.suites import SUITES
from vla_rl_sims.tabletop.variation import PLAIN, Offset, Variation
from vla_rl_sims.tabletop.world import TabletopWorld

EPISODE = Episode("pick_place", 0, "val", 0)
ACTIONS = np.random.default_rng(0).uniform(-1, 1, (6, 7)).astype(np.float32)
REST = np.array([0, 0, 0, 0, 0, 0, -1], np.float32)


def started(world, episode=EPISODE):
    world.reset(episode)
    return world


def drawn(episode=EPISODE, **settings):
    return started(TabletopConfig(suite=episode.suite, **settings).make_world(), episode)


def chosen(**values):
    return started(TabletopWorld("pick_place", 64, lambda _: Variation(**values)))


def seen(world):
    frames, state = world.observe()
    return {name: values.tobytes() for name, values in (frames | state).items()} | {"qpos": world.data.qpos.tobytes()}


def step(world):
    world.act(world.expert_action(1.0))
    return seen(world)


def test_plain_episodes_are_those_that_the_shipped_checkpoints_were_measured_on():
    world = drawn(Episode("pick_place", 0, "test", 0))
    frames, state = world.observe()
    assert world.landmarks()[:, :2].ravel() == pytest.approx([0.4405365, -0.0161611, 0.5805229, 0.0230622], abs=1e-7)
    assert state["eef_pos"] == pytest.approx([0.4394614, 0.0101285, 0.1647503], abs=1e-7)
    assert [frame.mean() for frame in frames.values()] == pytest.approx([140.740, 137.802], abs=0.02)
    assert world.expert_action(1.0)[:3] == pytest.approx([0.113868, -0.511788, -0.841436], abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "at_once"),
    [
        *((kind, {"scene", "wrist"}) for kind in ("colours", "lights", "camera")),
        *((kind, set()) for kind in ("friction", "mass", "delay")),
        ("noise", {"scene", "wrist", "eef_pos", "eef_quat", "finger_pos", "joint_pos"}),
    ],
)
def test_a_kind_keeps_the_layout_and_changes_either_what_is_seen_or_what_happens(kind, at_once):
    plain, varied = drawn(), drawn(randomise=[kind])
    assert {name for name, values in seen(varied).items() if values != seen(plain)[name]} == at_once
    assert np.array_equal(varied.data.mocap_pos, plain.data.mocap_pos)
    for _ in range(12):  # up to a lifted cube
        action = plain.expert_action(0.0)
        plain.act(action), varied.act(action)
    assert np.array_equal(varied.data.qpos, plain.data.qpos) == bool(at_once)


def test_a_kinds_values_follow_from_the_episode_whatever_else_is_randomised():
    together, alone = drawn(randomise=True).variation, [drawn(randomise=kind).variation for kind in KINDS]
    another = drawn(Episode("pick_place", 0, "train", 0), randomise=True).variation
    for name in {field.name for field in fields(Variation)} - {"outskirts"}:
        assert [getattr(each, name) for each in alone if getattr(each, name) != getattr(PLAIN, name)] == [
            getattr(together, name)
        ]
        assert getattr(another, name) != getattr(together, name)
    assert drawn(Episode("pick_place", 0, "val", 0, draw=3), randomise=True).variation == together


def test_interleaved_slots_and_earlier_episodes_leave_no_trace():
    episodes = [Episode("pick_place", 0, "val", index) for index in range(3)]

    def vary(episode):
        return drawn(episode, randomise=episode.index > 0).variation

    def world(episode):
        return started(TabletopWorld("pick_place", 64, vary), episode)

    alone = [[step(each) for _ in range(12)] for each in map(world, episodes)]
    worlds = [world(episode) for episode in episodes[1:] + episodes[:1]]
    for each, episode in zip(worlds, episodes, strict=True):
        step(each), each.reset(episode)
    assert [[step(each) for each in worlds] for _ in range(12)] == [list(moment) for moment in zip(*alone, strict=True)]


@pytest.mark.parametrize("friction", [0.5, 1.4])
def test_a_cube_slides_as_far_as_coulombs_law_says(friction):
    world = chosen(friction=friction * 0.4)  # beyond 1, a cube tips over
    world.data.qpos[9:16], world.data.qvel[9] = (0.3, 0.35, 0.02, 1, 0, 0, 0), 1.0
    for _ in range(8):
        world.act(REST)
    assert world.data.qpos[9] - 0.3 == pytest.approx(1 / (2 * friction * 0.4 * 9.81), rel=0.1)


def test_a_heavier_cube_is_the_one_that_mujoco_compiles():
    scene = Path(vla_rl_sims.tabletop.__file__).with_name("scene.xml").read_text(encoding="utf-8")
    props = SUITES["pick_place"].props().replace('mass="0.05"', 'mass="0.15"')
    compiled, world = mujoco.MjModel.from_xml_string(scene.replace("<!-- props -->", props)), chosen(mass=3)
    for name in ("body_mass", "body_inertia", "body_invweight0", "dof_invweight0", "dof_M0"):
        assert getattr(world.model, name) == pytest.approx(getattr(compiled, name)), name
    assert world.renderer.near == drawn().renderer.near


@pytest.mark.parametrize("steps", [1, 4, 10, 11, 25])
def test_the_controller_gets_each_action_so_many_physics_steps_late(steps):
    late, reference = chosen(delay_s=steps * 0.01), drawn()
    model, data = reference.model, reference.data
    for action in ACTIONS:
        late.act(action)
    for time in range(10 * len(ACTIONS)):
        if time >= steps and (time - steps) % 10 == 0:
            panda.control(ACTIONS[(time - steps) // 10], data.qpos, model.jnt_range, reference.goal_rotation, data.ctrl)
        mujoco.mj_step(model, data)
    assert np.array_equal(late.data.qpos, data.qpos)


@pytest.mark.parametrize(("settings", "most"), [({}, 10), ({"max_delay_s": 0.15}, 15)])
def test_drawn_delays_take_every_number_of_physics_steps_up_to_the_longest(settings, most):
    world = drawn(randomise="delay", **settings)
    assert {started(world, Episode("pick_place", 0, "val", index)).delay for index in range(150)} == set(
        range(most + 1)
    )


def test_noise_has_its_size_and_is_new_after_each_action_but_not_after_a_look():
    noisy, plain = chosen(pixel_noise=6, position_noise=0.001, angle_noise=0.01), drawn()
    pixels, metres, radians = [], [], []
    for _ in range(60):
        noisy.act(REST), plain.act(REST)
        assert seen(noisy) == seen(noisy)
        (frames, state), (true_frames, true) = noisy.observe(), plain.observe()
        pixels.append([frames[role].astype(int) - true_frames[role] for role in frames])
        metres += [*state["eef_pos"] - true["eef_pos"], *state["finger_pos"] - true["finger_pos"]]
        turn = Rotation.from_quat(state["eef_quat"]) * Rotation.from_quat(true["eef_quat"]).inv()
        radians += [*turn.as_rotvec(), *state["joint_pos"] - true["joint_pos"]]
    assert (np.std(pixels), np.std(metres), np.std(radians)) == pytest.approx((6, 0.001, 0.01), rel=0.1)
    assert abs(np.mean(pixels)) < 0.05
    assert np.abs(np.corrcoef(np.reshape(pixels[:2], (4, -1))) - np.eye(4)).max() < 0.05


def test_chosen_colours_and_camera_offsets_show():
    def magenta(world):
        frame = world.observe()[0]["scene"].astype(int)
        return np.argwhere((frame[..., 1] == 0) & (frame[..., 0] > 100) & (frame[..., 2] > 100))

    assert not len(magenta(drawn()))
    colours = {"yellow": (1.0, 0.0, 1.0), "peg": (0.0, 0.0, 0.0)}  # this suite has no peg
    before = magenta(chosen(colours=colours)).mean(axis=0)
    right = magenta(chosen(colours=colours, cameras={"scene": Offset(move=(0.03, 0, 0))})).mean(axis=0)
    raised = magenta(chosen(colours=colours, cameras={"scene": Offset(turn=(0.04, 0, 0))})).mean(axis=0)
    focal, depth = 32 / np.tan(np.radians(19)), (drawn().data.mocap_pos[0] - [1, 0, 0.56]) @ [-0.704, 0, -0.71]
    assert right - before == pytest.approx([0, -focal * 0.03 / depth], abs=0.7)
    assert raised - before == pytest.approx([focal * 0.04, 0], abs=0.7)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"colours": {"tabel": (0, 0, 0)}}, "Did you mean 'table'"),
        ({"cameras": {"front": Offset()}}, "scene, wrist"),
        ({"delay_s": -0.1}, "0 or more"),
    ],
)
def test_a_chosen_variation_that_means_nothing_is_refused(values, message):
    with pytest.raises(InputError, match=message):
        chosen(**values)

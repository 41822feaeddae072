"""The real Isaac Lab, in one process."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from tests.sims.isaac import inside
from vla_rl.contracts import InputError

pytestmark = [pytest.mark.isaac, pytest.mark.slow]

DOWN, REST = [0.0, 0, -1, 0, 0, 0, 1], [0.0, 0, 0, 0, 0, 0, 1]


class TestGantry:
    @pytest.fixture(scope="class", autouse=True)
    @staticmethod
    def changed(lab, settings, gantry):
        extra = ("sim.state.hand=scene/robot/body_pos_w[18:21]", "sim.state.clock=env/episode_length_buf[0:1]")
        yield lab(inside.start, settings(*gantry, "sim.slots=3", "sim.max_steps=30", *extra))
        lab(inside.stop)

    def test_the_trainers_generators_and_logging_are_left_alone(self, lab, changed):
        assert changed == []
        assert lab(inside.play_as_a_trainer, 2)[0] == []

    def test_frames_stay_tensors_and_are_drawn_only_when_observed(self, lab):
        _, drawn, device = lab(inside.play_as_a_trainer, 8)
        assert (drawn, device) == (2 * 2, "cpu")  # two cameras, after the reset and after the chunk

    def test_a_start_does_not_depend_on_the_slot_or_the_company(self, lab):
        together, blocks = lab(inside.reset, [0, 1, 2], [5, 6, 7]), lab(inside.blocks)
        alone = lab(inside.reset, [0], [7])
        assert alone.state["joint_pos"][0] == pytest.approx(together.state["joint_pos"][2], abs=1e-6)
        assert alone.state["eef_pos"][0] == pytest.approx(together.state["joint_pos"][2, :3], abs=1e-5)
        assert lab(inside.blocks) == pytest.approx(blocks[[2, 1, 2]], abs=1e-6)
        assert len(set(blocks[:, 1])) == 3

    @pytest.mark.parametrize(("delayed", "resets"), [(False, [3]), (True, [3, 1, 1, 1])])
    def test_the_scene_is_reset_for_all_slots_at_once_unless_that_draws(self, lab, delayed, resets):
        together, singly, found = lab(inside.starts_by_both_ways, [5, 6, 7], delayed)
        assert found == resets and np.array_equal(together, singly)

    def test_poses_are_from_the_slots_origin_and_xyzw(self, lab):
        lab(inside.reset, [0, 1, 2], [0, 1, 2])
        state = lab(inside.step, [0, 1, 2], [[[0.3, -0.2, 0.1, 0.2, -0.4, 0.7, 1]] * 3] * 3).observation.state
        for field in ("eef_pos", "hand"):  # the slides are the hand's position, and the hinges its Euler angles
            assert state[field] == pytest.approx(state["joint_pos"][:, :3], abs=1e-5)
        turned = Rotation.from_euler("ZYX", state["joint_pos"][:, 3:])
        assert (Rotation.from_quat(state["eef_quat"]) * turned.inv()).magnitude().max() < 1e-4

    def test_the_rewards_are_isaac_labs_weighted_terms_times_the_period(self, lab):
        lab(inside.reset, [0, 1, 2], [0, 1, 2])
        step = lab(inside.step, [0, 1], [[DOWN] * 25, [REST] * 25])
        last, expected = step.steps[0] - 1, np.array([[-2.0] * 25, [-1.0] * 25])  # minus the squared action
        expected[0, last], expected[0, last + 1 :] = -22.0, 0.0
        assert step.terminated.tolist() == [True, False]
        assert step.env_rewards == pytest.approx(0.05 * expected)

    def test_success_failure_and_time_out_are_told_apart_and_show_how_they_ended(self, lab):
        start, block = lab(inside.reset, [0, 1, 2], [0, 1, 2]), lab(inside.blocks)[0]
        way = block - start.state["eef_pos"][0]
        towards = [*(way / np.abs(way).max()).tolist(), 0, 0, 0, 1]
        step = lab(inside.step, [0, 1, 2], [[action] * 35 for action in (towards, DOWN, REST)])
        assert step.success.tolist() == [True, False, False]
        assert step.terminated.tolist() == [True, True, False]
        assert step.truncated.tolist() == [False, False, True]
        assert step.steps[2] == 30  # the task's own limit is 20
        assert step.observation.state["clock"][:, 0].tolist() == step.steps.tolist()
        hands = step.observation.state["eef_pos"]
        assert np.linalg.norm(hands[0] - block) < 0.04
        assert hands[1, 2] < 0.02
        rows = [_blue_row(seen.images["scene"][1]) for seen in (start, step.observation)]
        assert rows[1] > rows[0] + 10  # 0.18 m lower, 0.6 m from a lens of 55 pixels

    def test_the_last_observation_is_isaac_labs_final_one_in_every_episode(self, lab):
        for index in (3, 4):
            lab(inside.reset, [1], [index])
            final, returned = lab(inside.stock_step, 1, [DOWN] * 30)
            lab(inside.reset, [1], [index])
            last = lab(inside.step, [1], [[DOWN] * 30]).observation.state["eef_pos"][0]
            assert last == pytest.approx(final[:3], abs=1e-5)
            assert returned[2] > last[2] + 0.1

    def test_the_wrist_camera_moves_with_the_hand(self, lab):
        before = lab(inside.reset, [0], [0]).images["wrist"]
        after = lab(inside.step, [0], [[[-1.0, 0, 1, 0, 0, 0, 1]] * 20]).observation.images["wrist"]
        assert _background(before).mean() < 0.05  # the table fills the picture
        assert _background(after).mean() > 0.5  # from 0.7 m behind its middle and 0.9 m above

    def test_a_second_task_in_the_process_is_refused(self, lab, settings, gantry):
        with pytest.raises(InputError, match="already runs a task"):
            lab(inside.open_and_close, settings(*gantry))


def test_a_direct_task_of_isaac_lab_fails_where_it_ends(lab, settings, gantry):
    cartpole = ("sim=isaac", *gantry[1:], "sim.suite=Isaac-Cartpole-Direct", "sim.presets=newton_mjwarp", "sim.slots=2")
    mapping = ("sim.instruction=balance", "sim.success=truncated", "sim.state.cart=policy[0:1]", "sim.max_steps=25")
    task = ("sim.overrides.scene.ground=null", "sim.action.size=1", "sim.action.rate_hz=60")
    lab(inside.start, settings(*cartpole, *mapping, *task, "sim.overrides.max_cart_pos=1.5"))
    start = lab(inside.reset, [0, 1], [0, 1]).state["cart"]
    assert lab(inside.reset, [1], [0]).state["cart"][0] == start[0] != start[1]
    step = lab(inside.step, [0, 1], [[[1.0]] * 25, [[0.0]] * 25])
    lab(inside.stop)
    assert (step.terminated.tolist(), step.success.tolist()) == ([True, True], [False, True])
    assert step.observation.state["cart"][0] > 1.5


@pytest.mark.parametrize(
    ("argument", "complaint"),
    [
        ("sim.suite=Isaac-Cartpol", "Did you mean 'Isaac-Cartpole'"),
        ("sim.suite=nowhere:Gantry", "module nowhere.*PYTHONPATH"),
        ("sim.presets=newtn", "Unknown preset.*newtn"),
        ("sim.overrides.scene.tabel=null", r"sim.overrides.scene: 'tabel'. Did you mean 'table'"),
        ("sim.suite=Isaac-Cartpole", "missing: .*default_ground_plane.usda.*sim.assets=DIR"),
        ("sim.assets=/", "has loaded Isaac Lab with"),
        ("sim.device=cuda:99", r"torch finds \d+ CUDA devices"),
        ("sim.action.size=6", "must be 7"),
        ("sim.action.rate_hz=10", "set sim.action.rate_hz=20"),
        ("sim.success=terminations/success", "flags are: .*terminations/reached"),
        ("sim.state.eef_pos=policy/world_position", "world's frame"),
        ("sim.cameras.scene=scene/frnt", "Did you mean 'front'"),
        ("sim.cameras.scene=policy/front", r"set sim.image_size=\[24,24\]"),
        ("sim.cameras.scene=scene/robot", "no camera"),
    ],
)
def test_settings_that_do_not_fit_the_task_are_refused(lab, settings, gantry, argument, complaint):
    lab(inside.task_facts, settings("sim=isaac_stack", *gantry[1:]))  # loads Isaac Lab, if this test runs alone
    with pytest.raises(InputError, match=complaint):
        lab(inside.open_and_close, settings(*gantry, "sim.slots=2", argument))


@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_the_cpu_gets_a_caveat_unless_it_was_asked_for(lab, settings, gantry, device):
    spec = lab(inside.spec_without_a_gpu, settings(*gantry, f"sim.device={device}"))
    assert spec.protocol["device"] == "cpu"
    assert any("runs on the CPU" in caveat for caveat in spec.caveats) == (device == "auto")


@pytest.mark.gpu
def test_on_a_gpu_frames_stay_there_and_its_generator_is_left_alone(lab, settings, gantry):
    assert lab(inside.start, settings(*gantry, "sim.device=cuda:0", "sim.slots=2")) == []
    assert lab(inside.play_as_a_trainer, 8) == ([], 4, "cuda:0")
    lab(inside.stop)


def _blue_row(frame):
    return np.nonzero(frame[..., 2].astype(int) > frame[..., 0].astype(int) + 50)[0].mean()


def _background(frames):
    return frames.min(axis=-1) > 220


def test_a_task_without_reward_terms_gives_no_rewards(lab, settings, gantry):
    lab(inside.start, settings(*gantry, "sim.slots=1", "sim.overrides.rewards=null").with_rewards())
    lab(inside.reset, [0], [0])
    step = lab(inside.step, [0], [[REST]])
    lab(inside.stop)
    assert step.env_rewards is None

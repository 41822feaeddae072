import numpy as np
import psutil
import pytest
import torch

from tests.toy_sims import LineConfig, LinesConfig
from vla_rl.contracts import Episode, RunError


def episodes(count):
    return [Episode("line", index % 2, "train", index) for index in range(count)]


def chunks(*speeds, length=4):
    return np.array([[[speed, 0.0]] * length for speed in speeds], np.float32)


KINDS = {
    "in process": LineConfig(slots=5, cliff=-1.5),
    "workers": LineConfig(workers=2, slots=5, cliff=-1.5),
    "batch of tensors": LinesConfig(slots=5, cliff=-1.5, tensors=True),
    "batches in workers": LinesConfig(workers=2, slots=5, cliff=-1.5),
    "batches of one": LinesConfig(slots=5, cliff=-1.5, together=False),
}


@pytest.fixture(scope="module", params=KINDS)
def env(request):
    with KINDS[request.param].open() as opened:
        yield opened


def test_a_chunk_stops_at_success_and_returns_the_true_last_observation(env):
    start = env.reset([4, 1, 2], episodes(3))
    assert start.instructions == ("go right", "go on", "go right")
    step = env.step([4, 1, 2], chunks(7.0, 0.0, 0.7))
    assert step.steps.tolist() == [3, 4, 4]
    assert step.rewards.tolist() == [[0, 0, 1, 0], [0] * 4, [0, 0, 0, 1]]
    assert step.actions[0, :, 0].tolist() == [1, 1, 1, 0], "clipped, and zero past the end"
    assert step.terminated.tolist() == step.success.tolist() == [True, False, True] and not step.truncated.any()
    assert step.observation.images["scene"][:, 0, 0, 0].tolist() == [3, 4, 4]
    assert (step.observation.state["x"] - start.state["x"])[:, 0] == pytest.approx([3, 0, 2.8])


def test_a_timeout_truncates_unless_the_last_action_succeeds(env):
    env.reset([0, 1], episodes(2))
    first = env.step([0, 1], chunks(0.0, 0.46))
    step = env.step([1, 0], chunks(0.46, 0.0))
    assert step.steps.tolist() == [2, 2]
    assert (step.terminated.tolist(), step.truncated.tolist()) == ([True, False], [False, True])
    assert first.observation.images["scene"].max() == 4, "a later step must not overwrite earlier frames"


def test_a_failure_terminates_without_a_reward(env):
    env.reset([2, 3], episodes(2))
    step = env.step([2, 3], chunks(-1.0, 0.0))
    assert (step.steps.tolist(), step.terminated.tolist()) == ([2, 4], [True, False])
    assert not (step.success.any() or step.truncated.any() or step.rewards.any())


def test_in_a_batch_frames_stay_tensors_and_a_slot_left_out_is_over():
    with KINDS["batch of tensors"].open() as env:
        env.reset([0, 1, 2], episodes(3))
        step = env.step([0, 1], chunks(1.0, 0.0), frames=2)
        assert all(isinstance(each.images["scene"], torch.Tensor) for each in (step.observation, *step.trails))
        with pytest.raises(ValueError, match="reset them first"):
            env.step([2], chunks(0.0))


def test_nothing_resets_by_itself(env):
    env.reset([0], episodes(1))
    env.step([0], chunks(1.0))
    with pytest.raises((ValueError, RunError), match="reset them first"):
        env.step([0], chunks(1.0))


@pytest.mark.parametrize(("frames", "slow", "quick"), [(2, [3, 4], [3]), (4, [1, 2, 3, 4], [1, 2, 3])])
def test_a_trail_holds_the_last_frames_of_the_chunk(env, frames, slow, quick):
    env.reset([3, 0], episodes(2))
    trails = env.step([3, 0], chunks(0.0, 1.0), frames).trails
    assert [trail.images["scene"][:, 0, 0, 0].tolist() for trail in trails] == [slow, quick]


def test_submissions_are_answered_in_order_and_only_filmed_slots_have_video(env):
    env.reset([0, 4], episodes(2), film=[4])
    env.submit([4, 0], chunks(0.0, 0.0, length=2))
    env.submit([0], chunks(0.0, length=3))
    assert [env.wait().steps.tolist() for _ in range(2)] == [[2, 2], [3]]
    assert env.video(0) is None and env.video(4).frames[:, 0, 0, 0].tolist() == [0, 1, 2]


def test_a_non_finite_action_is_never_executed(env):
    env.reset([0], episodes(1))
    with pytest.raises(RunError, match="non-finite"):
        env.step([0], chunks(np.nan))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("die", r"worker 0 \(process \d+\) died with status 3. That is 2 times"),
        ("freeze", "silent for 4 s"),
        ("raise", "a bug in the simulator"),
    ],
)
@pytest.mark.slow
def test_a_failing_worker_is_named_and_leaves_no_process(fault, message):
    others = set(psutil.Process().children())
    with LineConfig(workers=1, fault=fault, restarts=1, timeout_s=4 if fault == "freeze" else 60).open() as env:
        env.reset([0], episodes(1))
        with pytest.raises(RunError, match=message):
            env.step([0], chunks(0.0))
    assert set(psutil.Process().children()) <= others


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("fault", "message"),
    [("float", r"float64 \[4, 6, 3\].*uint8"), ("grey", r"\[4, 6, 1\]"), ("stateless", "state field 'x'")],
)
def test_an_observation_that_breaks_the_spec_is_refused_not_cast(workers, fault, message):
    with LineConfig(workers=workers, fault=fault).open() as env, pytest.raises(RunError, match=message):
        env.reset([0], episodes(1))

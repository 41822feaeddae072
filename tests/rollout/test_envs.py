import numpy as np
import psutil
import pytest

from tests.toys import LineConfig
from vla_rl.contracts import Episode, RunError


def episodes(count):
    return [Episode("line", index % 2, "train", index) for index in range(count)]


def chunks(*speeds, length=4):
    return np.array([[[speed, 0.0]] * length for speed in speeds], np.float32)


@pytest.fixture(scope="module", params=[0, 2], ids=["in process", "workers"])
def env(request):
    with LineConfig(workers=request.param, slots=5).open() as opened:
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
    env.reset([0, 1], episodes(2), film=[1])
    env.submit([1], chunks(0.0, length=2))
    env.submit([0], chunks(0.0, length=3))
    assert [env.wait().steps.tolist() for _ in range(2)] == [[2], [3]]
    assert env.video(0) is None and env.video(1).frames[:, 0, 0, 0].tolist() == [0, 1, 2]


def test_a_non_finite_action_is_never_executed(env):
    env.reset([0], episodes(1))
    with pytest.raises(RunError, match="non-finite"):
        env.step([0], chunks(np.nan))


@pytest.mark.parametrize(
    ("fault", "message"),
    [("die", "worker 0 died with status 3"), ("freeze", "silent for 0.5 s"), ("raise", "a bug in the simulator")],
)
def test_a_failing_worker_is_named_and_leaves_no_process(fault, message):
    others = set(psutil.Process().children())
    with LineConfig(workers=1, fault=fault).open() as env:
        env.reset([0], episodes(1))
        env._workers[0]._timeout_s = 0.5 if fault == "freeze" else 60
        with pytest.raises(RunError, match=message):
            env.step([0], chunks(0.0))
    assert set(psutil.Process().children()) <= others

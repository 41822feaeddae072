import json
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from scipy.special import expit

from tests.rewards.made import LINE, beyond
from tests.toy_sims import LineConfig, LinesConfig
from vla_rl.contracts import Episode, InputError, Step
from vla_rl.rewards.base import ClassifiedEnv
from vla_rl.rewards.classifier import NO_INSTRUCTION
from vla_rl.rewards.config import RewardConfig
from vla_rl.rollout.play import Player, play

CPU = torch.device("cpu")
SIMULATORS = {"local": LineConfig(), "workers": LineConfig(workers=2), "lockstep": LinesConfig(tensors=True)}


def episodes(count):
    return [Episode("line", 0, "train", index) for index in range(count)]


def first_step(env, speeds, chunk, frames=1):
    """Each slot starts within 0.1 of x = 0. The simulator's goal is x = 2.5, and its limit 6 actions."""
    slots = list(range(len(speeds)))
    env.reset(slots, episodes(len(speeds)))
    return env.step(slots, np.array([[[speed, 0.0]] * chunk for speed in speeds]), frames)


def ending(step):
    return [flags.tolist() for flags in (step.success, step.terminated, step.truncated)]


class Steady(Player):
    def act(self, observation, playing):
        return np.array([[[0.3 * (each.episode.index % 3), 0.0]] for each in playing])


@pytest.mark.parametrize("sim", SIMULATORS.values(), ids=SIMULATORS)
def test_an_accepted_episode_ends_though_the_simulator_would_go_on_and_its_slot_is_used_again(sim):
    with replace(sim, slots=2).open() as env:
        judged = ClassifiedEnv(env, beyond(1.35))
        outcomes = play(judged, episodes(6), Steady(), seed=0)
    assert [(each.success, each.steps) for each in outcomes] == [(False, 6), (True, 5), (True, 3)] * 2
    counts = {"reward_true_positives": 0, "reward_false_positives": 4, "reward_false_negatives": 0}
    assert judged.agreement() == counts | {"reward_precision": 0.0}


def test_the_reward_falls_on_the_last_executed_action():
    step = first_step(ClassifiedEnv(LineConfig().open(), beyond(1.5)), [1.0, 0.5, 0.1], chunk=4)
    assert step.rewards.tolist() == [[0, 0, 1, 0], [0, 0, 0, 1], [0, 0, 0, 0]]
    assert step.steps.tolist() == [3, 4, 4]
    assert step.actions[0, :, 0].tolist() == [1, 1, 1, 0]
    assert ending(step) == [[True, True, False], [True, True, False], [False] * 3]


def test_only_the_last_frame_of_a_chunk_is_judged():
    env = ClassifiedEnv(LineConfig().open(), beyond(1.5))
    env.reset([0], episodes(1))
    step = env.step([0], np.array([[[1.0, 0], [1.0, 0], [-1.0, 0]]]), frames=3)
    assert step.trails[0].state["x"][:, 0] == pytest.approx([1, 2, 1], abs=0.1)
    assert not step.success[0] and not step.rewards.any()


def test_a_success_that_only_the_simulator_sees_is_truncated_without_a_reward():
    step = first_step(ClassifiedEnv(LineConfig().open(), beyond(50)), [1.0], chunk=4)
    assert ending(step) == [[False], [False], [True]] and not step.rewards.any()


def test_a_failure_stays_terminal_and_an_acceptance_at_the_limit_is_not_truncated():
    step = first_step(ClassifiedEnv(LineConfig(cliff=-1.5).open(), beyond(1.5)), [-1.0, 0.3, 0.1], chunk=6)
    assert ending(step) == [[False, True, False], [True, True, False], [False, False, True]]


def test_an_accepted_slot_must_be_reset_and_submissions_keep_their_order():
    env = ClassifiedEnv(LineConfig().open(), beyond(0.5))
    env.reset([0, 1], episodes(2))
    env.submit([1], np.ones((1, 1, 2)))
    env.submit([0], np.zeros((1, 1, 2)))
    assert [env.wait().success[0], env.wait().success[0]] == [True, False]
    with pytest.raises(ValueError, match=r"Slots \[1\] have no running episode"):
        env.step([0, 1], np.zeros((2, 1, 2)))


def test_agreement_counts_since_the_last_call():
    env = ClassifiedEnv(LineConfig().open(), beyond(2.85))
    first_step(env, [1.0, 1.0, 1.0, 0.67, 0.1], chunk=4)  # the simulator stops the first four at x = 3 and 2.68
    counts = {"reward_true_positives": 3, "reward_false_positives": 0, "reward_false_negatives": 1}
    assert env.agreement() == counts | {"reward_precision": 1.0, "reward_recall": 0.75}
    assert env.agreement() == dict.fromkeys(counts, 0)


def test_other_fields_of_a_step_pass_through_and_the_simulator_stays_open(monkeypatch):
    @dataclass(frozen=True)
    class Timed(Step):
        captured_s: float = 0.0

    env, closed = LineConfig().open(), []
    monkeypatch.setattr(env, "wait", lambda wait=env.wait: Timed(**vars(wait()), captured_s=7.0))
    monkeypatch.setattr(env, "close", lambda: closed.append(True))
    with ClassifiedEnv(env, beyond(0.5)) as judged:
        assert first_step(judged, [1.0], chunk=1).captured_s == 7.0
    assert not closed


def test_without_a_path_the_environment_keeps_its_own_reward():
    env = LineConfig().open()
    assert RewardConfig().with_detector(env, CPU) is env


@pytest.mark.parametrize("within", ["", "classifier"])
def test_the_stored_threshold_holds_unless_another_is_given(tmp_path, within):
    replace(beyond(0.0), threshold=expit(0.75)).save(tmp_path / "classifier")
    for threshold, accepted in ((None, [False, True]), (expit(0.25), [True, True])):
        env = RewardConfig(str(tmp_path / within), threshold).with_detector(LineConfig().open(), CPU)
        assert first_step(env, [0.5, 1.0], chunk=1).success.tolist() == accepted


def test_loading_draws_no_random_number(tmp_path):
    beyond(1).save(tmp_path / "c")
    torch.manual_seed(5)
    before = torch.get_rng_state()
    RewardConfig(str(tmp_path / "c")).check(LineConfig().spec())
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cameras": ["wrist"]}, "camera 'wrist', and there is only scene"),
        ({"state": {"y": 1}}, "'y' of size 1, which is missing"),
        ({"state": {"x": 2}}, "'x' of size 2, which has size 1"),
        ({"instructions": ["go right"]}, "does not know 'go on', only 'go right'"),
        ({"instructions": [NO_INSTRUCTION]}, "cannot tell 2 tasks apart"),
    ],
)
def test_an_environment_that_does_not_fit_is_refused_from_its_spec(tmp_path, change, message):
    beyond(1, replace(LINE, **change)).save(tmp_path / "c")
    with pytest.raises(InputError, match=message):
        RewardConfig(str(tmp_path / "c")).check(LineConfig().spec())


def test_labels_without_an_instruction_serve_any_single_task():
    env = ClassifiedEnv(LineConfig(tasks=0).open(), beyond(0.5, replace(LINE, instructions=[NO_INSTRUCTION])))
    assert first_step(env, [1.0], chunk=1).success[0]


def test_a_missing_or_damaged_classifier_is_refused(tmp_path):
    folder, spec = tmp_path / "c", LineConfig().spec()
    with pytest.raises(InputError, match="is not a folder"):
        RewardConfig(str(folder)).check(spec)
    beyond(1).save(folder)
    stored = json.loads((folder / "classifier.json").read_text())
    for change, message in (
        ({"format_version": 2}, "format version 2"),
        ({"threshold": 1.5}, "not between 0 and 1"),
        ({"inputs": {}}, "damaged"),
        ({"inputs": stored["inputs"] | {"cameras": ["scene", "wrist"]}}, "do not match the model"),
    ):
        (folder / "classifier.json").write_text(json.dumps(stored | change))
        with pytest.raises(InputError, match=message):
            RewardConfig(str(folder)).check(spec)

"""What `train` records in a simulator, and what learns from it."""

import json
from dataclasses import fields, replace

import numpy as np
import pytest
import torch

import vla_rl
from tests.data.script import read
from tests.distributed.launch import train_together
from tests.rewards.dense import PAID
from tests.rewards.made import beyond
from tests.runs.toy_runs import assert_same_run, rows
from tests.toy_sims import LineConfig, LinesConfig
from tests.toys import ARGUMENTS
from vla_rl.algorithms.off_policy.replay import Experience
from vla_rl.contracts import Episode, InputError, RunError, to_numpy
from vla_rl.rewards.base import ClassifiedEnv
from vla_rl.rollout.recording import Recorder
from vla_rl.runs.recording import TrainingRecording

BRIEF = "algo.iterations=3", "algo.episodes=4", "eval.episodes=1", "eval.videos=0", "val.episodes=1", "sim.goal=1.8"
QUICK = "algo.hidden=8", "algo.update_ratio=0.1", "algo.critic_only_updates=0", "algo.critic_skill=null"
ALGORITHMS = {
    "ppo": ("algo.critic_warmup=0",),
    "grpo": ("algo=grpo", "algo.group_size=2"),
    "residual": ("algo=residual", "algo.warmup_actions=10", "algo.batch_size=8", "algo.base_episodes=0", *QUICK),
}
RECORD = "run.record_gib=1"
START = Episode("line", 0, "train", 0)


def train(folder, algorithm, *arguments):
    toy = [each for each in ARGUMENTS if not (PAID in arguments and each.startswith("sim."))]
    return vla_rl.train(*toy, *BRIEF, *ALGORITHMS[algorithm], *arguments, f"run.dir={folder}")


def stored(folder):
    found = read(folder).episodes
    return sorted((e.version, repr(e.episode), e.success, e.actions.round(4).tolist()) for e in found)


def assert_has_every_episode(folder):
    episodes, metrics = read(folder, split="all").episodes, rows(folder / "metrics.jsonl")
    assert {each.episode.split for each in episodes} == {"train"}
    assert sum(map(len, episodes)) == metrics[-1]["env_steps"]
    for row in metrics:
        own = [each.success for each in episodes if each.version == row["iteration"] - 1]
        assert (len(own), np.mean(own)) == (row["episodes"], pytest.approx(row["success"]))
    listed = [json.loads(path.read_text())["total_episodes"] for path in folder.glob("recorded*/meta/info.json")]
    assert sum(listed) == len(episodes)


@pytest.mark.parametrize("sim", [LineConfig(slots=2), LinesConfig(slots=2, tensors=True)], ids=["local", "lockstep"])
def test_an_episode_holds_what_was_seen_proposed_and_done(sim):
    kept = []
    with sim.open() as env:
        recorder = Recorder(env, kept.append, "policy")
        recorder.version = 7
        recorder.reset([0, 1], [START, replace(START, index=1)])
        recorder.step([0, 1], np.float32([[[0, 0]] * 4, [[0, 0], [0, 0], [3, 0], [3, 0]]]))
        recorder.step([0, 1], np.float32([[[0, 0]] * 4, [[3, 0]] * 4]))
    timeout, success = kept
    assert (timeout.success, timeout.terminated, success.success, success.terminated) == (False, False, True, True)
    assert success.observations(include_final=True).images["scene"][:, 0, 0, 0].tolist() == [0, 1, 2, 3, 4, 5]
    assert success.proposed[:, 0].tolist() == [0, 0, 3, 3, 3] and success.actions[:, 0].tolist() == [0, 0, 1, 1, 1]
    assert success.chunk_starts.tolist() == [1, 0, 0, 0, 1] and success.rewards.tolist() == [0, 0, 0, 0, 1]
    assert (len(timeout), success.version, success.episode.index, set(success.actors)) == (6, 7, 1, {"policy"})


@pytest.mark.parametrize("frames", [1, 2, 3])
@pytest.mark.parametrize("speed", [0.0, 0.55, 1.0])
def test_the_caller_gets_the_trails_that_it_would_get_without_a_recorder(frames, speed):
    def trails(env):
        env.reset([0], [START])
        while True:
            step = env.step([0], np.full((1, 4, 2), speed), frames)
            yield [to_numpy(each.images["scene"])[:, 0, 0, 0].tolist() for each in step.trails]
            if step.terminated[0] or step.truncated[0]:
                return

    with LineConfig().open() as env:
        assert list(trails(Recorder(env, lambda episode: None, "policy"))) == list(trails(env))


def test_an_environment_without_trails_is_refused_by_name():
    with LineConfig().open() as env:
        wait, recorder = env.wait, Recorder(env, lambda episode: None, "policy")
        env.wait = lambda: replace(wait(), trails=())
        recorder.reset([0], [START])
        with pytest.raises(RunError, match=r"1 observations for 2 actions.*Step.trails"):
            recorder.step([0], np.zeros((1, 2, 2)))


@pytest.mark.parametrize(("goal", "accepted", "expected"), [(9, -9, (False, False)), (0.5, 1000, (True, True))])
def test_a_detectors_mistake_is_not_stored_as_the_outcome(goal, accepted, expected):
    kept = []
    with LineConfig(goal=goal).open() as env:
        recorder = Recorder(ClassifiedEnv(env, beyond(accepted)), kept.append, "policy")
        recorder.reset([0], [START])
        step = recorder.step([0], np.ones((1, 1, 2)))
    assert (kept[0].success, kept[0].terminated) == expected and step.success[0] != kept[0].success


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_recording_keeps_every_train_episode_and_changes_nothing_else(tmp_path, algorithm):
    train(tmp_path / "plain", algorithm)
    train(tmp_path / "run", algorithm, RECORD)
    assert_same_run(tmp_path / "run", tmp_path / "plain")
    assert_has_every_episode(tmp_path / "run")
    assert {each.success for each in read(tmp_path / "run").episodes} == {True, False}
    with pytest.raises(InputError, match=r"recorded no episode.*run.record_gib"):
        read(tmp_path / "plain")


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "residual"])
def test_a_run_that_dies_between_checkpoints_resumes_without_duplicates_or_holes(tmp_path, monkeypatch, algorithm):
    train(tmp_path / "whole", algorithm, RECORD, "sim.slots=1")
    add, added = TrainingRecording.add, []

    def dying(self, episode):
        add(self, episode)
        added.append(episode)
        if len(added) == 7:  # in the second iteration, and before replay has it
            raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(TrainingRecording, "add", dying)
        train(tmp_path / "run", algorithm, RECORD, "sim.slots=1")
    assert len(stored(tmp_path / "run")) == 7
    vla_rl.train("run.resume=true", f"run.dir={tmp_path / 'run'}")
    assert stored(tmp_path / "run") == stored(tmp_path / "whole")
    assert_has_every_episode(tmp_path / "run")


@pytest.mark.slow
def test_at_the_bound_recording_stops_and_says_so_and_resuming_does_not_pass_it(tmp_path):
    train(tmp_path, "ppo", f"run.record_gib={25_000 / 2**30}")
    sizes = [sum(each.stat().st_size for each in tmp_path.glob(f"recorded/*/*/file-{n:03d}.*")) for n in range(12)]
    kept = len(stored(tmp_path))
    assert 1 < kept < 12 and sum(sizes[: kept - 1]) < 25_000 <= sum(sizes)
    assert "run.record_gib is used up" in (tmp_path / "summary.json").read_text()
    vla_rl.train("run.resume=true", f"run.dir={tmp_path}", "algo.iterations=4")
    assert len(stored(tmp_path)) == kept


@pytest.mark.slow
def test_two_ranks_record_apart_and_are_read_and_resumed_together(tmp_path):
    train_together(2, [[*ARGUMENTS, *BRIEF, *ALGORITHMS["ppo"], RECORD, f"run.dir={tmp_path}"]])
    assert [len(stored(tmp_path / name)) for name in ("recorded", "recorded-rank1")] == [6, 6]
    (max(tmp_path.glob("checkpoints/*")) / "counters.json").unlink()  # so one rank plays what both have played
    vla_rl.train("run.resume=true", f"run.dir={tmp_path}", "algo.iterations=4")
    assert [len(stored(tmp_path / name)) for name in ("recorded", "recorded-rank1")] == [10, 6]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((*ARGUMENTS, "runtime=ray", "runtime.placement=separate"), "Inference actors do not record"),
        (("robot=virtual",), "a robot keeps every episode"),
    ],
)
def test_a_bound_is_refused_where_it_cannot_apply(tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        vla_rl.train(*arguments, RECORD, f"run.dir={tmp_path / 'run'}")


@pytest.mark.slow
@pytest.mark.parametrize("reward", [(), (PAID, "reward=env")], ids=["success", "env"])
def test_a_runs_episodes_enter_another_replay_as_they_entered_its_own(tmp_path, reward):
    train(tmp_path / "first", "residual", RECORD, "sim.cliff=-0.4", *reward)
    train(tmp_path / "second", "residual", f"data.path={tmp_path / 'first'}", "sim.cliff=-0.4", *reward)
    own, read_back = (
        sorted(map(Experience.read, folder.glob("*.safetensors")), key=lambda each: each.executed.flatten().tolist())
        for folder in (tmp_path / "first/replay/episodes", tmp_path / "second/replay/demonstrations")
    )
    assert {(each.success, each.terminated) for each in own} == {(True, True), (False, True), (False, False)}
    for ours, theirs in zip(own, read_back, strict=True):
        torch.testing.assert_close(ours.seen.vector, theirs.seen.vector)
        for name in {each.name for each in fields(Experience)} - {"seen", "role", "affine"}:
            torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), msg=name)


@pytest.mark.slow
def test_sft_learns_from_a_resumed_run_of_several_suites(tmp_path):
    sim = "sim.suite=[reach,stack]", "sim.tasks=0", "sim.workers=0", "sim.max_steps=6"
    brief = "algo.iterations=1", "algo.episodes=4", "eval.episodes=1", "eval.videos=0", "val.episodes=0"
    run = vla_rl.train(*sim, *brief, RECORD, f"run.dir={tmp_path / 'run'}").dir
    vla_rl.train("run.resume=true", f"run.dir={run}", "algo.iterations=2")
    assert {each.episode.suite for each in read(run / "recorded").episodes} == {"reach", "stack"}
    assert_has_every_episode(run)
    chosen = f"data.path={run}", "data.failures=true", "data.acted_by=policy"
    tuned = vla_rl.sft(*chosen, "sft.steps=1", "sft.batch_size=4", f"run.dir={tmp_path / 'sft'}")
    assert json.loads((tuned.dir / "summary.json").read_text())["demonstrations"] == 8

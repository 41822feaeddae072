import json
import os
import signal
import subprocess
import sys
from itertools import product
from pathlib import Path

import av
import pytest

import vla_rl
from tests.cli.eval_toys import ARGUMENTS, LOADED
from vla_rl import InputError
from vla_rl.data.config import DataConfig
from vla_rl.data.reading import read_demonstrations
from vla_rl.runs.folder import RunFolder
from vla_rl.runs.job import Job

BOTH = ("sim.suite=[a,b]", "policy.jump=0.4", "eval.videos=0")


def run(folder, *arguments):
    return vla_rl.eval(*ARGUMENTS, "eval.videos=0", f"run.dir={folder}", *arguments)


def resume(folder, *arguments):
    return vla_rl.eval("run.resume=true", f"run.dir={folder}", *arguments)


def rows(folder):
    return RunFolder(folder).rows(folder / "episodes.jsonl")


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def interrupt(monkeypatch, call, command, *arguments):
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setenv("TOY_INTERRUPTED_AT", str(call))
        command(*arguments)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return run(tmp_path_factory.mktemp("whole") / "run", *BOTH).dir


def test_each_suite_and_shift_goes_as_it_would_alone_with_one_load_of_the_policy(tmp_path, capsys):
    LOADED.clear()
    result = run(tmp_path / "all", "sim.suite=[a,b]", "sim.shift=[null,far]")
    assert LOADED == ["a+b"]
    pairs, found = list(product("ab", (None, "far"))), rows(result.dir)
    assert [(each["name"], each["shift"]) for each in summary(result.dir)["suites"]] == pairs
    assert [(row["suite"], row["shift"], row["task"], row["index"]) for row in found] == [
        (*pair, task, index) for pair in pairs for task in range(2) for index in range(10)
    ]
    assert result.eval.success == sum(row["success"] for row in found) / 80 > 0
    assert "b, far shift: 0.0% of 20 episodes" in capsys.readouterr().out
    assert found[40:60] == rows(run(tmp_path / "b", "sim.suite=b").dir)
    again = vla_rl.eval(f"recipe={result.dir / 'config.yaml'}", f"run.dir={tmp_path / 'again'}")
    assert rows(again.dir) == found


def test_a_checkpoint_with_statistics_by_suite_is_checked_for_all_before_any_is_played(tmp_path):
    by_suite = "policy.path=0.3", "policy.only=a b"
    with pytest.raises(InputError, match="No statistics for c"):
        run(tmp_path / "run", *by_suite, "sim.suite=[a,c,b]")
    with pytest.raises(InputError, match=r"No statistics for a\+b"):  # with no path, suites could get other weights
        run(tmp_path / "run", by_suite[1], "sim.suite=[a,b]")
    with pytest.raises(InputError, match="both a and wide: the action's size is 2 and 3"):
        run(tmp_path / "run", "sim.suite=[a,wide]")
    assert not (tmp_path / "run").exists()
    LOADED.clear()
    assert run(tmp_path / "run", *by_suite, "sim.suite=[a,b]").eval.episodes == 40
    assert LOADED == ["b", "a", "b"]


@pytest.mark.slow
def test_a_killed_evaluation_with_a_torn_line_goes_on_with_other_workers_to_the_same_rows(whole, tmp_path):
    script = [sys.executable, Path(__file__).parents[2] / "scripts" / "eval.py", *ARGUMENTS, *BOTH]
    variables = os.environ | {"TOY_KILLED_AT": "28", "PYTHONPATH": str(Path(__file__).parents[2])}
    assert subprocess.run([*script, f"run.dir={tmp_path}"], env=variables).returncode == -signal.SIGKILL
    assert 20 < len(rows(tmp_path)) < 40
    file = tmp_path / "episodes.jsonl"
    file.write_bytes(file.read_bytes()[:-20])
    assert resume(tmp_path, "sim.workers=2").eval.episodes == 40
    assert file.read_bytes() == (whole / "episodes.jsonl").read_bytes()


def test_interruptions_change_no_row_and_repeat_no_finished_episode(whole, tmp_path, monkeypatch, capsys):
    interrupt(monkeypatch, 8, run, tmp_path, *BOTH)
    assert f"To continue: vla-rl eval run.resume=true run.dir={tmp_path}" in capsys.readouterr().out
    counts = [len(rows(tmp_path))]
    for _ in range(2):
        interrupt(monkeypatch, 8, resume, tmp_path)
        counts.append(len(rows(tmp_path)))
    assert 0 < counts[0] < counts[1] < counts[2] < 40
    resume(tmp_path)
    assert rows(tmp_path) == rows(whole)
    monkeypatch.setenv("TOY_INTERRUPTED_AT", "1")  # so a finished run must not ask the policy at all
    assert resume(tmp_path).eval.episodes == 40
    assert summary(tmp_path) | {"wall_s": 0} == summary(whole) | {"wall_s": 0}


@pytest.mark.slow
def test_workers_that_warm_up_as_the_policy_loads_give_the_same_rows(whole, tmp_path):
    assert rows(run(tmp_path, *BOTH, "sim.workers=2").dir) == rows(whole)


def test_with_other_slots_each_episode_still_counts_once(whole, tmp_path, monkeypatch):
    interrupt(monkeypatch, 8, run, tmp_path, *BOTH)
    kept = rows(tmp_path)
    resume(tmp_path, "sim.slots=7")
    found = rows(tmp_path)
    assert all(row in found for row in kept) and found != rows(whole), "the toy does depend on its batch"
    assert [row | {"success": 0, "steps": 0} for row in found] == [r | {"success": 0, "steps": 0} for r in rows(whole)]


def test_resuming_with_anything_that_changes_the_score_is_refused(tmp_path, monkeypatch):
    interrupt(monkeypatch, 8, run, tmp_path, *BOTH)
    before = contents(tmp_path)
    for argument, message in {
        "policy.path=0.5": "began with other weights",
        "sim.max_steps=3": "has sim.max_steps=None, and resuming cannot change it to 3",
        "sim.suite=a": r"has sim.suite=\['a', 'b'\]",
        "seed=1": "has seed=0",
    }.items():
        with pytest.raises(InputError, match=message):
            resume(tmp_path, argument)
    with monkeypatch.context() as patched, pytest.raises(InputError, match="renderer of a was 'plain', and is now 'x'"):
        patched.setenv("TOY_RENDERER", "x")
        resume(tmp_path)
    with RunFolder(tmp_path).locked(), pytest.raises(InputError, match="still going"):
        resume(tmp_path)
    with pytest.raises(InputError, match=r"add run\.resume=true"):
        run(tmp_path)
    with pytest.raises(InputError, match="holds no `eval` run"):
        resume(tmp_path / "videos")
    with pytest.raises(InputError, match="holds no `deploy` run"):
        vla_rl.deploy("run.resume=true", f"run.dir={tmp_path}")
    assert contents(tmp_path) == before

    RunFolder(tmp_path).append(tmp_path / "episodes.jsonl", rows(tmp_path)[:1])
    with pytest.raises(InputError, match="repeats an episode"):
        resume(tmp_path)


def test_the_hash_follows_the_weights_and_not_where_they_are(whole, tmp_path):
    same, other = (summary(run(tmp_path / path, f"policy.path={path}").dir)["policy"] for path in ("0.3", "0.31"))
    assert summary(whole)["policy"]["hash"] == same["hash"] != other["hash"] and len(bytes.fromhex(same["hash"])) == 32


@pytest.mark.parametrize(("goal", "successes", "failures"), [(3.0, 2, 2), (3.4, 1, 3), (-0.05, 4, 0)])
def test_videos_are_of_the_first_successes_and_the_first_failures(tmp_path, goal, successes, failures):
    run(tmp_path, "eval.videos=4", "eval.episodes=40", f"sim.goal={goal}", f"policy.mean={0.3 + (not failures)}")
    ordered = sorted(rows(tmp_path), key=lambda row: row["index"])
    assert len({row["success"] for row in ordered[:4]}) == 1, "filming the first four would show one kind only"
    expected = [row for row in ordered if row["success"]][:successes]
    expected += [row for row in ordered if not row["success"]][:failures]
    assert set((tmp_path / "videos").iterdir()) == set(map(RunFolder(tmp_path).video, expected))
    for row in expected:
        with av.open(RunFolder(tmp_path).video(row)) as video:
            assert len(list(video.decode(video=0))) == row["steps"] + 1 + 20


@pytest.mark.parametrize(("stage", "call"), [("before", 10), ("after", 42)])
def test_training_goes_on_within_its_tests(tmp_path, monkeypatch, stage, call):
    job = (*ARGUMENTS, *BOTH[1:], "algo.iterations=1", "algo.episodes=8", "val.episodes=0")
    expected = rows(vla_rl.train(*job, f"run.dir={tmp_path / 'whole'}").dir)
    folder = tmp_path / "run"
    interrupt(monkeypatch, call, vla_rl.train, *job, f"run.dir={folder}")
    kept = [row for row in rows(folder) if row["stage"] == stage]
    assert 0 < len(kept) < 20
    interrupt(monkeypatch, 1, vla_rl.train, "run.resume=true", f"run.dir={folder}")
    assert all(row in rows(folder) for row in kept)
    vla_rl.train("run.resume=true", f"run.dir={folder}")
    assert rows(folder) == expected


def test_training_drops_the_episodes_of_an_interrupted_test_of_other_weights(tmp_path, monkeypatch):
    job = (*ARGUMENTS, "eval.videos=0", "algo.iterations=1", "algo.episodes=8", "val.episodes=0", f"run.dir={tmp_path}")
    interrupt(monkeypatch, 10, vla_rl.train, *job, "policy.path=-5")
    assert rows(tmp_path) and not any(row["success"] for row in rows(tmp_path))
    assert vla_rl.train("run.resume=true", f"run.dir={tmp_path}", "policy.path=5").before.success == 1


def test_training_says_so_if_its_two_tests_follow_different_protocols(tmp_path, monkeypatch):
    job = (*ARGUMENTS, "eval.videos=0", "algo.iterations=1", "algo.episodes=8", "val.episodes=0", f"run.dir={tmp_path}")
    vla_rl.train(*job)
    vla_rl.train(*job, "run.resume=true", "algo.iterations=2")
    assert "renderer" not in str(summary(tmp_path)["caveats"])
    monkeypatch.setenv("TOY_RENDERER", "x")
    vla_rl.train(*job, "run.resume=true", "algo.iterations=3")
    assert "renderer was 'plain' in the test before training, and is 'x'" in str(summary(tmp_path)["caveats"])


def test_the_start_states_that_a_run_trains_on_do_not_count_against_its_starting_policy(tmp_path, capsys):
    job = (*ARGUMENTS, "eval.videos=0", "algo.iterations=1", "algo.episodes=8", "val.episodes=0")
    trained = vla_rl.train(*job, "sim.train_on_test_states=true", f"run.dir={tmp_path / 'run'}").dir
    vla_rl.compare(f"runs=[{trained}:before,{trained}:after]", f"run.dir={tmp_path / 'compared'}")
    said = capsys.readouterr().out
    assert f"{trained}:after has met evaluated" in said and f"{trained}:before has met" not in said


def test_resuming_on_another_device_is_noted(tmp_path, monkeypatch):
    interrupt(monkeypatch, 8, run, tmp_path, *BOTH)
    file = tmp_path / "environment.json"
    file.write_text(file.read_text().replace('"device": "cpu"', '"device": "H100"'))
    resume(tmp_path)
    assert "The evaluation was resumed with the device cpu in place of H100." in summary(tmp_path)["caveats"]


@pytest.mark.slow
def test_a_deployment_goes_on_after_its_finished_episodes(tmp_path, monkeypatch):
    patient = [f"robot.safety.{name}_timeout=5" for name in ("state", "frame", "policy", "tick")]
    job = ("robot=virtual", "robot.suite=reach", "robot.tasks=0", "robot.max_steps=2", *patient, "eval.episodes=2")

    def press_ctrl_c(self):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Job, "tick", press_ctrl_c)  # after the first episode
        vla_rl.deploy(*job, "device=cpu", f"run.dir={tmp_path}")
    assert "Only 1 of the 2 planned episodes ran." in summary(tmp_path)["caveats"]
    with pytest.raises(InputError, match=r"robot\.safety"):
        vla_rl.deploy("run.resume=true", f"run.dir={tmp_path}", "robot.safety.dry_run=true")
    assert vla_rl.deploy("run.resume=true", f"run.dir={tmp_path}").eval.episodes == 2
    recorded = read_demonstrations(DataConfig(str(tmp_path), split="all")).episodes
    assert [row["index"] for row in rows(tmp_path)] == [each.episode.index for each in recorded] == [0, 1]


def test_reward_env_stores_each_episodes_return(tmp_path):
    paid = "sim._target_=tests.cli.eval_toys.PaidLineConfig"
    assert all(row["return"] == 0.5 * row["steps"] for row in rows(run(tmp_path / "env", paid, "reward=env").dir))
    assert not any("return" in row for row in rows(run(tmp_path / "success", paid).dir))
    assert "gave no rewards" in summary(run(tmp_path / "none", "reward=env").dir)["caveats"][-1]


@pytest.mark.parametrize("command", [("eval",), ("deploy", "robot=virtual")], ids=lambda command: command[0])
@pytest.mark.parametrize(
    "keys", [("reward._target_=tests.rewards.dense.DistanceConfig",), ("reward=env", "reward.success_pays_rest=false")]
)
def test_reward_settings_that_only_learning_uses_are_refused(command, keys, tmp_path):
    with pytest.raises(InputError, match=r"reward\S* would have no effect"):
        getattr(vla_rl, command[0])(*command[1:], *keys, f"run.dir={tmp_path / 'run'}")
    assert not (tmp_path / "run").exists()


def test_a_training_recipe_with_a_reward_model_still_serves_eval(tmp_path):
    (tmp_path / "idea.yaml").write_text("reward: {_target_: tests.rewards.dense.DistanceConfig}")
    assert rows(run(tmp_path / "run", f"recipe={tmp_path / 'idea.yaml'}").dir) == rows(run(tmp_path / "plain").dir)

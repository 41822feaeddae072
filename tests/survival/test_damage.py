"""Resuming `train` from a folder that has lost something."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import vla_rl
from tests.runs.toy_runs import assert_same_run, rows, train
from tests.survival.trials import cut, damage, snapshot
from tests.toys import ARGUMENTS
from vla_rl.algorithms.ppo import PPO
from vla_rl.runs.checkpoints import saved_numbers
from vla_rl.storage import read_tensors, write_tensors

JOB = "algo.episodes=16", "algo.critic_warmup=1", "val.every=2", "eval.episodes=10", "eval.videos=0"
RESIDUAL = (*ARGUMENTS, "algo=residual", "sim.slots=1", "algo.episodes=3", "algo.warmup_actions=20", "algo.hidden=16")
RESIDUAL += ("algo.critic_only_updates=4", "algo.batch_size=8", "algo.replay_steps=200", "algo.patience=null")
RESIDUAL += ("eval.episodes=2", "eval.videos=0", "val.episodes=2", "val.every=2")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A run of six iterations, and the same one stopped before its fifth."""
    folder, iterate = tmp_path_factory.mktemp("runs"), PPO.collect

    def until_four(self, env, number, on_finish):
        if number == 4:
            raise KeyboardInterrupt
        return iterate(self, env, number, on_finish)

    train(folder / "whole", *JOB, "algo.iterations=6")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PPO, "collect", until_four)
        train(folder / "stopped", *JOB, "algo.iterations=6")
    return folder


@pytest.fixture
def stopped(runs, tmp_path):
    return shutil.copytree(runs / "stopped", tmp_path / "run")


@pytest.fixture
def finished(runs, tmp_path):
    return shutil.copytree(runs / "whole", tmp_path / "run")


def resume(folder, *arguments):
    """Returns the run's caveats."""
    vla_rl.train(f"run.dir={folder}", "run.resume=true", *arguments)
    return " ".join(json.loads((folder / "summary.json").read_text())["caveats"])


def assert_refused(folder, message, *arguments):
    before = snapshot(folder)
    with pytest.raises(vla_rl.InputError, match=message):
        resume(folder, *arguments)
    assert snapshot(folder) == before


def test_one_changed_bit_of_a_tensor_is_noticed(tmp_path):
    tensors = {"half": torch.ones(3, 2, dtype=torch.bfloat16), "one": torch.ones(1, 4)[:, 0], "none": torch.ones(0, 2)}
    write_tensors(file := tmp_path / "weights.safetensors", tensors | {"flag": torch.tensor(True)})
    content = file.read_bytes()
    assert torch.equal(read_tensors(file)["half"], tensors["half"])
    for place in range(len(content) - 17, len(content)):
        file.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        with pytest.raises(vla_rl.InputError, match="checksum differs"):
            read_tensors(file)


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("weights.safetensors", "zeroed"),
        ("weights.safetensors", "missing"),
        ("algorithm.safetensors", "truncated"),
        ("shard-0-of-1.safetensors", "zeroed"),
        ("shard-0-of-1.safetensors", "missing"),
        ("counters.json", "zeroed"),
    ],
)
@pytest.mark.slow
def test_a_damaged_checkpoint_gives_way_to_the_previous_one(runs, stopped, name, how):
    saved = (stopped / "policy/toy.safetensors").read_bytes()
    damage(stopped / "checkpoints/000004" / name, how)
    caveats = resume(stopped)
    assert f"000004/{name}" in caveats and "went on from iteration 2" in caveats and "download" not in caveats
    assert_same_run(stopped, runs / "whole")
    assert (stopped / "earlier/000004/policy/toy.safetensors").read_bytes() == saved


def test_a_checkpoint_without_checksums_or_metrics_resumes(runs, stopped):
    for file in stopped.glob("checkpoints/*/*.safetensors"):
        save_file({name: each.clone() for name, each in load_file(file).items()}, file)
    for file in stopped.glob("checkpoints/*/metrics.jsonl"):
        file.unlink()
    cut(stopped / "metrics.jsonl", "last line")
    assert "lacks 1 of the first 4 iterations" in resume(stopped)
    torch.testing.assert_close(*(load_file(each / "policy/toy.safetensors") for each in (stopped, runs / "whole")))


@pytest.mark.parametrize("run", ["stopped", "finished"])
def test_a_run_without_a_whole_checkpoint_is_refused_and_left_as_it_is(run, request):
    folder = request.getfixturevalue(run)
    for file in folder.glob("checkpoints/*/weights.safetensors"):
        damage(file, "zeroed")
    assert_refused(folder, "checksum differs.*start a new run .*from policy.path=", "algo.iterations=8")
    shutil.rmtree(folder / "checkpoints")
    assert_refused(folder, "holds no checkpoint", "algo.iterations=1")


@pytest.mark.parametrize("name", ["environment.json", "episodes.jsonl"])
def test_a_damaged_record_is_refused_before_anything_is_written(finished, name):
    (finished / name).write_bytes(b"\0" * 20 + (finished / name).read_bytes())
    assert_refused(finished, f"{name} is missing, truncated or damaged", "algo.iterations=8")


def test_a_finished_run_stays_as_it_is(finished, capsys):
    before, stored = snapshot(finished), json.loads((finished / "summary.json").read_text())
    summary = vla_rl.train(f"run.dir={finished}", "run.resume=true", "sim.slots=3")
    assert snapshot(finished) == before and summary.after.success == stored["after"]["success"]
    said = capsys.readouterr().out
    assert "none is left" in said and "Raise algo.iterations" in said


def test_a_finished_run_whose_policy_is_damaged_saves_it_again(runs, finished):
    damage(finished / "policy/toy.safetensors", "zeroed")
    resume(finished)
    assert_same_run(finished, runs / "whole")


def test_a_policy_whose_checkpoint_was_deleted_is_not_overwritten(stopped):
    saved = (stopped / "policy/toy.safetensors").read_bytes()
    assert json.loads((stopped / "checkpoints/000004/counters.json").read_text())["best_iteration"] == 4
    shutil.rmtree(stopped / "checkpoints/000004")
    resume(stopped, "algo.iterations=2")
    assert (stopped / "earlier/000004/policy/toy.safetensors").read_bytes() == saved


@pytest.mark.parametrize(("peak", "kept"), [(None, 0.3), (2, 0.5)], ids=["the start", "a later one"])
def test_a_run_goes_on_when_its_best_checkpoint_is_damaged(tmp_path, monkeypatch, peak, kept):
    def update(self, rollout, number, *_):
        self.policy.mean.data.fill_(0.1 if peak is None else 1.5 if number + 1 == peak else 0.5)
        return {}

    monkeypatch.setattr(PPO, "update", update)
    train(tmp_path, *JOB, "algo.iterations=6", "algo.patience=null")
    damage(tmp_path / f"checkpoints/{peak or 0:06d}/weights.safetensors", "zeroed")
    caveats = resume(tmp_path, "algo.iterations=8")
    assert load_file(tmp_path / "policy/toy.safetensors")["mean"].unique().tolist() == [pytest.approx(kept)]
    if peak:
        assert "no longer a candidate" in caveats
        assert load_file(tmp_path / "earlier/000006/policy/toy.safetensors")["mean"].unique().tolist() == [1.5]


@pytest.mark.parametrize("where", ["last line", "half", "empty"])
def test_cut_logs_are_made_whole(runs, stopped, where):
    assert 0 not in saved_numbers(stopped / "checkpoints"), "so the starting weights must come from policy.path"
    for name in ("episodes.jsonl", "metrics.jsonl"):
        cut(stopped / name, where)
    resume(stopped)
    assert_same_run(stopped, runs / "whole")


def test_a_finished_run_whose_episodes_were_cut_plays_them_again(runs, finished):
    cut(finished / "episodes.jsonl", "last line")
    resume(finished)
    assert_same_run(finished, runs / "whole")


@pytest.fixture(scope="module")
def residuals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("residuals")
    for iterations in (4, 6):
        vla_rl.train(*RESIDUAL, f"algo.iterations={iterations}", f"run.dir={folder / str(iterations)}")
    return folder


@pytest.fixture
def residual(residuals, tmp_path):
    return shutil.copytree(residuals / "4", tmp_path / "run")


@pytest.mark.slow
def test_a_new_episode_that_is_damaged_is_played_again(residuals, residual):
    damage(residual / "replay/episodes/00000010.safetensors", "zeroed")
    assert "went on from iteration 2" in resume(residual, "algo.iterations=6")
    assert_same_run(residual, residuals / "6")


@pytest.mark.slow
def test_an_old_episode_that_is_damaged_is_left_out(residuals, residual):
    lost = len(load_file(file := residual / "replay/episodes/00000001.safetensors")["choices"])
    damage(file, "zeroed")
    assert "lost 1 of its 12 episodes" in resume(residual, "algo.iterations=5")
    ours, theirs = (rows(folder / "metrics.jsonl")[4]["replay_steps"] for folder in (residual, residuals / "6"))
    assert ours == theirs - lost


@pytest.mark.slow
def test_a_run_that_has_lost_its_replay_is_refused(residual):
    shutil.rmtree(residual / "replay")
    assert_refused(residual, "lost 12 of its 12 episodes", "algo.iterations=6")


@pytest.mark.parametrize("lost", ["*.safetensors", "vla_rl_env.json"])
def test_a_finished_run_saves_a_policy_again_that_lacks_a_file(finished, lost):
    (file,) = (finished / "policy").glob(lost)
    whole = file.read_bytes()
    file.unlink()
    vla_rl.train("run.resume=true", f"run.dir={finished}")
    assert len(file.read_bytes()) == len(whole)


def test_the_hidden_files_of_a_mac_damage_no_checkpoint(runs, stopped):
    for checkpoint in (stopped / "checkpoints").iterdir():
        (checkpoint / "._weights.safetensors").write_bytes(b"\0\5\26\7")
    vla_rl.train("run.resume=true", f"run.dir={stopped}")
    assert_same_run(stopped, runs / "whole")


def test_a_step_limit_that_was_edited_in_the_stored_settings_is_refused(stopped):
    config = stopped / "config.yaml"
    config.write_text(config.read_text().replace("max_steps: null", "max_steps: 2"))
    with pytest.raises(vla_rl.InputError, match="other tasks, instructions or step limits"):
        vla_rl.train("run.resume=true", f"run.dir={stopped}")

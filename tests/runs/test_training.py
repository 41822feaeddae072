import base64
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import av
import pytest
import torch
from safetensors.torch import load_file

import vla_rl
from tests.runs.toy_runs import assert_same_run, rows, train
from vla_rl.algorithms.ppo import PPO


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(tmp_path_factory.mktemp("whole") / "run", "algo.iterations=8", "algo.start_kl_weight=0.01")


def test_the_run_folder_holds_what_the_summary_says(whole):
    summary, episodes = json.loads((whole.dir / "summary.json").read_text()), rows(whole.dir / "episodes.jsonl")
    assert whole.after.success > whole.before.success + 0.3
    for stage in ("before", "after"):
        played = [row for row in episodes if row["stage"] == stage]
        assert [(row["task"], row["split"], row["index"]) for row in played] == [
            (task, "test", index) for task in range(2) for index in range(20)
        ]
        assert summary[stage]["success"] == sum(row["success"] for row in played) / 40
    metrics = rows(whole.dir / "metrics.jsonl")
    assert [row["iteration"] for row in metrics if "val_success" in row] == [3, 6]
    assert all("likelihood_gap" in row for row in metrics)
    assert summary["env_steps"] == whole.env_steps == sum(32 * row["episode_steps"] for row in metrics)
    assert summary["format_version"] == 1
    assert json.loads((whole.dir / "environment.json").read_text())["versions"]["torch"] in torch.__version__
    assert len(list((whole.dir / "checkpoints").iterdir())) <= 3


@pytest.mark.parametrize("first", [1, 2, 4], ids=["in warm-up", "at its end", "after it"])
@pytest.mark.slow
def test_stopping_and_resuming_equals_not_stopping(whole, tmp_path, first):
    train(tmp_path, f"algo.iterations={first}", "algo.start_kl_weight=0.01")
    vla_rl.train(f"run.dir={tmp_path}", "run.resume=true", "algo.iterations=8", "sim.slots=3")
    assert_same_run(tmp_path, whole.dir)


def test_an_interrupted_run_goes_on_from_its_checkpoint(whole, tmp_path, monkeypatch):
    iterate = PPO.collect

    def interrupted(self, env, number, on_finish):
        if number == 5:
            raise KeyboardInterrupt
        return iterate(self, env, number, on_finish)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PPO, "collect", interrupted)
        train(tmp_path, "algo.iterations=8", "algo.start_kl_weight=0.01")
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"iteration": 6, "cut sho')
    vla_rl.train(f"run.dir={tmp_path}", "run.resume=true")
    assert_same_run(tmp_path, whole.dir)


@pytest.mark.slow
def test_the_default_job_resumed_in_a_new_process_equals_one_that_never_stopped(tmp_path):
    job = ("algo.episodes=12", "algo.critic_warmup=1", "eval.episodes=2", "val.episodes=2", "eval.videos=0")
    vla_rl.train(*job, "device=cpu", "sim.workers=0", "algo.iterations=4", f"run.dir={tmp_path / 'whole'}")
    vla_rl.train(*job, "device=cpu", "sim.workers=0", "algo.iterations=2", f"run.dir={tmp_path / 'halves'}")
    script = Path(__file__).parents[2] / "scripts" / "train.py"
    more = ("run.resume=true", "algo.iterations=4", "sim.workers=2", f"run.dir={tmp_path / 'halves'}")
    subprocess.run([sys.executable, script, *more], check=True)
    assert_same_run(tmp_path / "halves", tmp_path / "whole")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("algo.clip=0.1", "algo.clip=0.3, and resuming cannot change it"),
        ("seed=1", "seed=0"),
        ("recipe=reach", "sim.suite=line"),
        ("algo.iterations=2", "at least the 8 done"),
        ("sim=tabletop", "not started with sim=tabletop"),
    ],
)
def test_resuming_refuses_to_become_another_run(whole, change, message):
    before = {path: path.read_bytes() for path in whole.dir.rglob("*") if path.is_file()}
    with pytest.raises(vla_rl.InputError, match=message):
        vla_rl.train(f"run.dir={whole.dir}", "run.resume=true", change)
    assert {path: path.read_bytes() for path in whole.dir.rglob("*") if path.is_file()} == before


def test_resuming_refuses_another_base(tmp_path):
    train(tmp_path, "algo.iterations=1")
    config = (tmp_path / "config.yaml").read_text()
    (tmp_path / "config.yaml").write_text(config.replace("mean: 0.3", "mean: 0.4"))
    with pytest.raises(vla_rl.InputError, match="other starting weights"):
        vla_rl.train(f"run.dir={tmp_path}", "run.resume=true")


def test_extending_a_run_sets_its_earlier_result_aside(tmp_path, monkeypatch):
    def peak_at_four(self, rollout, number, *_):
        self.policy.mean.data.fill_(1.5 if number == 3 else 0.3)
        if number == 5:
            raise KeyboardInterrupt
        return {}

    monkeypatch.setattr(PPO, "update", peak_at_four)
    assert train(tmp_path, "algo.iterations=4").after.success == 1
    with pytest.raises(KeyboardInterrupt):
        vla_rl.train(f"run.dir={tmp_path}", "run.resume=true", "algo.iterations=6")
    earlier = tmp_path / "earlier" / "000004"
    assert json.loads((earlier / "summary.json").read_text())["after"]["success"] == 1
    means = [load_file(folder / "policy" / "toy.safetensors")["mean"][0, 0].item() for folder in (earlier, tmp_path)]
    assert means == pytest.approx([1.5, 0.3]) and not (tmp_path / "summary.json").exists()


def test_a_run_that_is_going_cannot_be_resumed(tmp_path, monkeypatch):
    monkeypatch.setattr(PPO, "collect", lambda *_: vla_rl.train(f"run.dir={tmp_path}", "run.resume=true"))
    with pytest.raises(vla_rl.InputError, match="still going"):
        train(tmp_path)


def test_a_rollout_that_cannot_fit_in_memory_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(vla_rl.InputError, match=r"Lower algo\.episodes to \d+\."):
        train(tmp_path / "run", "algo.episodes=100000", "sim.max_steps=100000")
    assert not (tmp_path / "run").exists()


def test_a_policy_that_got_worse_is_not_kept(tmp_path, monkeypatch):
    def erode(self, *_):
        self.policy.mean.data -= 0.5
        return {}

    monkeypatch.setattr(PPO, "update", erode)
    summary = train(tmp_path, "algo.iterations=4")
    assert summary.after == summary.before and summary.before.success > 0
    assert load_file(tmp_path / "policy" / "toy.safetensors")["mean"].unique().tolist() == [pytest.approx(0.3)]


def test_a_run_with_no_reward_stops_says_what_to_check_and_can_be_told_to_go_on(tmp_path):
    with pytest.raises(
        vla_rl.RunError, match=r"No episode earned a reward in 5 iterations.*vla-rl doctor.*gripper sign"
    ):
        train(tmp_path, "sim.goal=100")
    assert len(rows(tmp_path / "metrics.jsonl")) == 5
    assert "stopped early" in (tmp_path / "report.html").read_text()
    vla_rl.train(f"run.dir={tmp_path}", "run.resume=true", "algo.patience=null", "algo.iterations=7")
    assert len(rows(tmp_path / "metrics.jsonl")) == 7


@pytest.mark.parametrize(("mean", "said"), [(1.5, True), (0.3, False)])
def test_a_run_that_starts_above_95_percent_says_that_little_is_left(tmp_path, capsys, mean, said):
    train(tmp_path, f"policy.mean={mean}", "algo.iterations=1")
    assert ("little is left to gain" in capsys.readouterr().out) == said


def test_the_time_limit_ends_training_and_still_reports(tmp_path):
    assert train(tmp_path, "run.max_hours=1e-9").after.episodes == 40
    assert len(rows(tmp_path / "metrics.jsonl")) == 1


def test_the_report_is_self_contained_and_keeps_instructions_as_text(tmp_path):
    summary = train(tmp_path, "algo.iterations=3", "sim.instruction=<script>alert('{{ 1 }}')</script> [bold]")
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;alert(&#39;{{ 1 }}&#39;)&lt;/script&gt; [bold]" in page
    assert f"{summary.after.success:.1%}" in page and "data:image/svg+xml" in page
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)"', page))
    videos = re.findall(r'data:video/mp4;base64,([^"]+)', page)
    steps = [row["steps"] for row in rows(tmp_path / "episodes.jsonl") if row["task"] == row["index"] == 0]
    frames = [len(list(av.open(io.BytesIO(base64.b64decode(video))).decode(video=0))) for video in videos]
    assert frames == [count + 1 + 20 for count in steps], "the start, each action, and a second's hold at 20 Hz"

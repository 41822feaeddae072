"""Dashboards get the metrics, and one that dies costs no training."""

import json
import subprocess
import sys

import psutil
import pytest

import vla_rl
from tests.runs.toy_runs import rows, train
from vla_rl.algorithms.ppo import PPO
from vla_rl.runs import Wandb

SHORT = "algo.iterations=3", "eval.episodes=2", "eval.videos=0", "val.episodes=2"


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    """With none of the user's settings, and a server on loopback that no test asks."""
    import wandb

    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.chdir(tmp_path)
    yield wandb
    wandb.teardown()


def caveats(folder):
    return " ".join(json.loads((folder / "summary.json").read_text())["caveats"])


@pytest.mark.parametrize(("when", "said"), [("open", "to start"), ("log", "at iteration 1"), ("close", "to finish")])
def test_a_loggers_failure_is_said_once_and_the_run_goes_on(tmp_path, capsys, when, said):
    train(tmp_path, *SHORT, "logger._target_=tests.survival.trials.DyingLogger", f"logger.when={when}")
    assert len(rows(tmp_path / "metrics.jsonl")) == 3
    assert capsys.readouterr().out.count(f"The logger failed {said} (ConnectionResetError") == 1
    assert (said in caveats(tmp_path)) == (when != "close"), "it is closed after the report"


def test_tensorboard_reads_back_the_metrics(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(tmp_path, "algo.iterations=1")
    vla_rl.train(f"run.dir={tmp_path}", "run.resume=true", "algo.iterations=2", "logger=tensorboard")
    vla_rl.train(f"run.dir={tmp_path}", "run.resume=true", "algo.iterations=3")
    logged = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("success")
    expected = [(row["iteration"], row["success"]) for row in rows(tmp_path / "metrics.jsonl")]
    assert [(event.step, event.value) for event in logged] == expected[1:] and len(expected) == 3


def test_a_run_goes_on_where_tensorboard_cannot_write(tmp_path):
    train(tmp_path, *SHORT)
    (tmp_path / "tensorboard").write_text("a file in its folder's place")
    vla_rl.train(f"run.dir={tmp_path}", "run.resume=true", "algo.iterations=4", "logger=tensorboard")
    assert "The logger failed to start" in caveats(tmp_path)


@pytest.mark.slow
def test_wandb_logs_offline(wandb, tmp_path):
    train(tmp_path / "run", *SHORT, "logger=wandb", "logger.mode=offline")
    (record,) = (tmp_path / "run" / "wandb").glob("offline-run-*/*.wandb")
    for row in rows(tmp_path / "run" / "metrics.jsonl"):
        assert repr(row["value_loss"]).encode() in record.read_bytes()


@pytest.mark.slow
def test_a_run_outlives_wandbs_service(wandb, tmp_path, monkeypatch, capsys):
    iterate, others = PPO.collect, set(psutil.Process().children())

    def kill_the_service(self, env, number, on_finish):
        if number == 1:
            (service,) = set(psutil.Process().children()) - others
            service.kill()
            service.wait()
        return iterate(self, env, number, on_finish)

    monkeypatch.setattr(PPO, "collect", kill_the_service)
    train(tmp_path / "run", *SHORT, "algo.episodes=8", "logger=wandb", "logger.mode=offline")
    assert len(rows(tmp_path / "run" / "metrics.jsonl")) == 3 and "The logger failed" in capsys.readouterr().out


@pytest.mark.slow
def test_a_stop_is_no_failure_to_wandb(wandb, tmp_path, monkeypatch, capfd):
    def interrupt(*_):
        raise KeyboardInterrupt

    finish, codes = wandb.Run.finish, []
    monkeypatch.setattr(wandb.Run, "finish", lambda run, code: codes.append(code) or finish(run, code))
    monkeypatch.setattr(PPO, "collect", interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "run", *SHORT, "logger=wandb", "logger.mode=offline")
    assert codes == [0] and "Traceback" not in capfd.readouterr().err


def test_wandb_without_a_key_is_refused_rather_than_prompting(wandb, tmp_path):
    with pytest.raises(vla_rl.InputError, match="wandb login"):
        train(tmp_path / "run", "logger=wandb", "logger.mode=online")
    assert not (tmp_path / "run").exists()


def test_wandb_finds_a_key_under_any_login_for_its_own_host(wandb, tmp_path):
    (tmp_path / "netrc").write_text(f"machine elsewhere.invalid login user password {'k' * 40}\n")
    with pytest.raises(vla_rl.InputError, match="no API key"):
        Wandb(mode="online").check()
    (tmp_path / "netrc").write_text(f"machine 127.0.0.1:9 login someone password {'k' * 40}\n")
    Wandb(mode="online").check()


@pytest.mark.slow
def test_wandb_needs_no_key_after_its_own_offline_command(wandb, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    with pytest.raises(vla_rl.InputError, match="no API key"):
        Wandb().check()
    wandb.teardown()
    subprocess.run([sys.executable, "-m", "wandb", "offline"], check=True)
    Wandb().check()

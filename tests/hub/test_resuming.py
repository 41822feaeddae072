"""A run stores what its settings left open, and resumes from that."""

import shutil

import pytest
import torch
import yaml

import vla_rl
from tests.distributed.launch import train_together
from tests.policies.pi0.scene import edit_tensors
from vla_rl.config.settings import load_settings, to_values
from vla_rl.training.settings import TrainSettings
from vla_rl_policies.mini.config import BASE

pytestmark = pytest.mark.slow

NAME = "someone/mini"
SIM = ("sim.suite=reach", "sim.tasks=0", "sim.workers=0", "sim.slots=2", "eval.episodes=1", "eval.videos=0")
TRAIN = (*SIM, "algo.episodes=2", "algo.critic_warmup=0", "algo.epochs=1", "val.episodes=0", "algo.patience=null")


@pytest.fixture
def other_weights(tmp_path):
    folder = shutil.copytree(BASE / "mini", tmp_path / "other")
    with edit_tensors(folder / "model.safetensors") as tensors:
        next(tensor for tensor in tensors.values() if tensor.is_floating_point()).add_(0.01)
    return folder


def stored_policy(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())["policy"]


def iterations(folder):
    return len((folder / "metrics.jsonl").read_text().splitlines())


def test_training_resumes_from_its_commit_after_a_push_and_on_an_empty_cache(hub, other_weights, tmp_path):
    commit, run = hub.push(NAME, BASE / "mini"), tmp_path / "run"
    command = (*TRAIN, f"policy.path={NAME}", f"run.dir={run}")
    vla_rl.train(*command, "algo.iterations=1")
    assert stored_policy(run)["path"] == f"{NAME}@{commit}"
    assert (hub.count("revision"), hub.count("tree")) == (1, 1)

    newer = hub.push(NAME, other_weights)
    shutil.rmtree(tmp_path / "cache")
    vla_rl.train(*command, "algo.iterations=2", "run.resume=true")
    assert (stored_policy(run)["path"], iterations(run)) == (f"{NAME}@{commit}", 2)
    with pytest.raises(vla_rl.InputError, match="other starting weights"):
        vla_rl.train(f"run.dir={run}", "run.resume=true", f"policy.path={NAME}@{newer}")


def test_two_learners_load_one_commit_although_the_name_moves_between_them(hub, other_weights, tmp_path, monkeypatch):
    commits = [hub.push(NAME, folder) for folder in (BASE / "mini", other_weights)]

    class Moving(dict):
        def get(self, revision, default):
            return commits.pop() if revision == "main" else default

    hub.repos["model", NAME].refs = Moving()
    for name, value in hub.variables.items():
        monkeypatch.setenv(name, value)
    train_together(2, [[*TRAIN, f"policy.path={NAME}", "algo.iterations=1", f"run.dir={tmp_path / 'run'}"]])
    assert not commits and iterations(tmp_path / "run") == 1


def test_an_evaluation_resumes_from_its_commit_and_a_new_one_sees_the_push(hub, other_weights, tmp_path):
    commit, command = hub.push(NAME, BASE / "mini"), (*SIM, f"policy.path={NAME}@main")
    first = vla_rl.eval(*command, f"run.dir={tmp_path / 'first'}").dir
    newer = hub.push(NAME, other_weights)
    vla_rl.eval(*command, f"run.dir={first}", "run.resume=true")
    second = vla_rl.eval(*command, f"run.dir={tmp_path / 'second'}").dir
    assert [stored_policy(run)["path"] for run in (first, second)] == [f"{NAME}@{commit}", f"{NAME}@{newer}"]


@pytest.mark.lerobot
def test_a_run_resumes_in_its_precision_on_a_device_where_auto_means_another(tmp_path, monkeypatch):
    command = (*TRAIN, "policy=pi0_tiny", "policy.precision=auto", f"run.dir={tmp_path / 'run'}")
    with monkeypatch.context() as on_a_gpu:
        on_a_gpu.setattr("vla_rl_policies.precision._LARGE", 0)  # `auto` is then bfloat16, as on CUDA
        run = vla_rl.train(*command, "algo.iterations=1").dir
    settings = load_settings(TrainSettings, command)
    assert not settings.policy.load(settings.sim.spec(), torch.device("cpu")).reduced_precision
    vla_rl.train(*command, "algo.iterations=2", "run.resume=true")
    assert (stored_policy(run)["precision"], iterations(run)) == ("bfloat16", 2)


@pytest.mark.parametrize("typed", [[], ["sim=libero", "policy=pi05"]])
def test_a_run_from_before_old_lerobot_keeps_its_default_checkpoint_and_its_prompt(typed):
    stored = to_values(load_settings(TrainSettings, ["sim=libero", "policy=pi05"]))
    assert load_settings(TrainSettings, typed, stored).policy.old_lerobot is None
    del stored["policy"]["old_lerobot"]
    policy = load_settings(TrainSettings, typed, stored).policy
    assert (policy.path, policy.old_lerobot, policy.chunk) == ("lerobot/pi05_libero_finetuned", False, None)

"""The short form of `benchmarks/faults.py`, for what strikes while a run is written."""

import random
import signal
from pathlib import Path

import pytest
import torch

import vla_rl
from tests.runs.toy_runs import assert_same_run, train
from tests.survival.sittings import sit
from tests.toys import ARGUMENTS
from vla_rl.runs.folder import RunFolder
from vla_rl.storage import mend, read_tensors, writing

JOB = (*ARGUMENTS, "algo.episodes=8", "algo.iterations=6", "algo.critic_warmup=1", "algo.learning_rate=0.01")
JOB += ("eval.episodes=3", "eval.videos=1", "val.episodes=4", "val.every=2")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole") / "run"
    sitting = sit(["train", *JOB, f"run.dir={folder}"], folder)
    assert sitting.status == 0, sitting.output
    return folder, sitting.moments


def survive(folder, whole, fault, at):
    """Strike a run, and check that it goes on to equal `whole`. Returns the moment that was struck."""
    command = "train", *JOB, f"run.dir={folder}"
    struck = sit(command, folder, fault, at)
    assert struck.status == {"killed": -signal.SIGKILL, "full disk": 1}[fault], struck.output
    if (folder / "policy").exists():
        assert read_tensors(folder / "policy" / "toy.safetensors")["mean"].shape == (3, 3)
    resumed = sit([*command, f"run.resume={(folder / 'config.yaml').exists()}"], folder)
    assert resumed.status == 0, resumed.output
    assert_same_run(folder, whole)
    assert not list(folder.rglob(".*")), "something was left half done"
    return struck.moments[at]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "change"),
    [
        ("killed", "os.rename /.config.yaml.partial"),
        ("killed", "os.rename /checkpoints/.000002.partial/.weights.safetensors.partial"),
        ("killed", "os.remove weights.safetensors"),
        ("killed", "os.rename /.policy.partial"),
        ("full disk", "os.mkdir /checkpoints/.000004.partial"),
    ],
)
def test_a_run_that_is_struck_in_a_save_goes_on_to_the_same_end(whole, tmp_path, fault, change):
    folder, changes = whole
    at = len(changes) - 1 - changes[::-1].index(change) if "policy" in change else changes.index(change)
    assert survive(tmp_path / "run", folder, fault, at) == change


@pytest.mark.slow
def test_a_run_that_is_killed_anywhere_goes_on_to_the_same_end(whole, tmp_path):
    folder, changes = whole
    for at in random.Random(0).sample(range(len(changes)), 2):
        survive(tmp_path / str(at), folder, "killed", at)


def test_a_full_device_is_named_as_such(tmp_path):
    with pytest.raises(vla_rl.RunError, match="No space left on device"):
        RunFolder(tmp_path).append(Path("/dev/full"), [{"iteration": 1}])
    with pytest.raises(IsADirectoryError), writing(tmp_path):
        tmp_path.write_text("")


def test_a_folder_that_was_being_replaced_comes_back(tmp_path):
    for name in (".policy.old", ".policy.partial", "tables", ".tables.old"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "from").write_text(name)
    mend(tmp_path)
    assert {path.name: (path / "from").read_text() for path in tmp_path.iterdir()} == {
        "policy": ".policy.old",
        "tables": "tables",
    }


def test_two_runs_cannot_share_a_folder(tmp_path):
    train(tmp_path / "run", "algo.iterations=1")
    with RunFolder(tmp_path / "run").locked(), pytest.raises(vla_rl.InputError, match="still going"):
        vla_rl.train(f"run.dir={tmp_path / 'run'}", "run.resume=true")

    first, second = (RunFolder.new(str(tmp_path / "new"), "train") for _ in range(2))  # both found it free
    first.create({"seed": 1}, torch.device("cpu"))
    with pytest.raises(vla_rl.InputError, match="in use"):
        second.create({"seed": 2}, torch.device("cpu"))
    assert first.read_config() == {"seed": 1}

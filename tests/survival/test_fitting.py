"""`sft` goes on from where it was stopped."""

import json
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

import vla_rl
from tests.runs.toy_runs import rows
from tests.survival.trials import damage, snapshot
from vla_rl.algorithms.sft import FineTuning
from vla_rl.runs.checkpoints import saved_numbers

LINE = "sim._target_=tests.survival.faulty.FaultyLineWithExpert"
TOY = "policy._target_=tests.toys.ToyConfig", "sft.steps=110", "sft.batch_size=4", "device=cpu"


@pytest.fixture(autouse=True)
def hearing_hang_ups():
    """Under nohup they are ignored, and a command leaves that as it is."""
    earlier = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, earlier)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return vla_rl.collect(LINE, "data.episodes_per_task=40", f"data.path={tmp_path_factory.mktemp('data') / 'line'}")


def stop(folder, after, *arguments, number=signal.SIGTERM):
    """Run until the signal comes, within step `after`."""
    step = FineTuning.update

    def signalled(self, data, each):
        if each + 1 == after:
            signal.raise_signal(number)
        return step(self, data, each)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FineTuning, "update", signalled)
        vla_rl.sft(f"run.dir={folder}", *arguments)
    assert max(saved_numbers(folder / "checkpoints")) == after


def resume(folder, *arguments):
    return vla_rl.sft(f"run.dir={folder}", "run.resume=true", *arguments)


def assert_same_fit(found, expected):
    (file,) = (expected / "policy").glob("*.safetensors")
    torch.testing.assert_close(load_file(found / "policy" / file.name), load_file(file), atol=0, rtol=0)
    assert rows(found / "metrics.jsonl") == rows(expected / "metrics.jsonl")


@pytest.mark.parametrize(("cache", "how"), [(2, "encoded once"), (8e-6, "streamed")])
@pytest.mark.slow
def test_a_resumed_fit_equals_an_unbroken_one(data, tmp_path, capsys, cache, how):
    job = *TOY, f"data.path={data}", f"sft.host_cache_gib={cache}"
    vla_rl.sft(*job, f"run.dir={tmp_path / 'whole'}")
    stop(folder := tmp_path / "parts", 30, *job)
    stop(folder, 104, "run.resume=true", number=signal.SIGHUP)
    resume(folder)
    assert_same_fit(folder, tmp_path / "whole")
    assert not (folder / "checkpoints").exists()
    said = capsys.readouterr().out
    assert "To continue: vla-rl sft run.resume=true" in said and how in said


@pytest.mark.slow
def test_a_policy_that_augments_its_examples_resumes_exactly_too(tmp_path):
    reach = vla_rl.collect(
        "sim.suite=reach", "sim.workers=0", "data.episodes_per_task=1", f"data.path={tmp_path / 'd'}"
    )
    job = f"data.path={reach}", "sft.steps=6", "sft.batch_size=4", "device=cpu"
    vla_rl.sft(*job, f"run.dir={tmp_path / 'whole'}")
    stop(tmp_path / "parts", 3, *job)
    resume(tmp_path / "parts")
    assert_same_fit(tmp_path / "parts", tmp_path / "whole")


def test_a_damaged_checkpoint_gives_way_to_the_previous_one(data, tmp_path):
    vla_rl.sft(*TOY, f"data.path={data}", f"run.dir={tmp_path / 'whole'}")
    stop(folder := tmp_path / "parts", 30, *TOY, f"data.path={data}")
    stop(folder, 60, "run.resume=true")
    damage(folder / "checkpoints/000060/weights.safetensors", "zeroed")
    resume(folder)
    assert_same_fit(folder, tmp_path / "whole")
    assert "went on from step 30" in " ".join(json.loads((folder / "summary.json").read_text())["caveats"])


def test_a_fit_that_cannot_go_on_changes_nothing(data, tmp_path):
    def assert_refused(message, *arguments, command=vla_rl.sft):
        before = snapshot(folder)
        with pytest.raises(vla_rl.InputError, match=message):
            command(f"run.dir={folder}", "run.resume=true", *arguments)
        assert snapshot(folder) == before

    stop(folder := tmp_path / "run", 30, *TOY, f"data.path={data}")
    with pytest.raises(vla_rl.InputError, match=r"add run\.resume=true"):
        vla_rl.sft(*TOY, f"data.path={data}", f"run.dir={folder}")
    other = vla_rl.collect(LINE, "data.episodes_per_task=3", f"data.path={tmp_path / 'other'}")
    assert_refused("other demonstrations", f"data.path={other}")
    assert_refused("sft.steps=110, and resuming cannot change it", "sft.steps=200")
    assert_refused("Resume it with `vla-rl sft`", command=vla_rl.train)
    damage(folder / "checkpoints/000030/shard-0-of-1.safetensors", "truncated")
    assert_refused("delete .*checkpoints to start over")

    shutil.rmtree(folder / "checkpoints")
    resume(folder, f"data.path={shutil.copytree(data, tmp_path / 'moved')}")
    before = snapshot(folder)
    assert resume(folder).dir == folder and snapshot(folder) == before
    (folder / "summary.json").unlink()
    assert_refused("starting over would replace")


@pytest.mark.parametrize("setting", ["data.video=true", "sft.token_spread=2"])
def test_a_setting_that_the_fit_would_ignore_is_refused(data, tmp_path, setting):
    with pytest.raises(vla_rl.InputError, match=setting.partition("=")[0]):
        vla_rl.sft(*TOY, f"data.path={data}", f"run.dir={tmp_path / 'run'}", setting)
    assert not (tmp_path / "run").exists()

"""`sim.python` and `vla-rl setup`, with real environments built from a wheel that is made here."""

import sys
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import vla_rl
from tests.conftest import OLDEST_PYTHON
from tests.toy_sims import LineConfig, LinesConfig
from vla_rl.contracts import Episode, InputError, RunError
from vla_rl.envs.side_environment import SideEnvironment

SIM = "sim._target_=tests.toy_sims.LineConfig"
TRAIN = ("policy=mini_blind", "algo.iterations=1", "algo.episodes=4", "eval.episodes=2", "val.episodes=0")


@pytest.fixture
def side(tmp_path, monkeypatch):
    """Makes the line need the distribution `rails`, which brings NumPy and nothing else of this environment."""
    (packages := tmp_path / "packages").mkdir()
    for folder in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / folder.name).symlink_to(folder)
    with zipfile.ZipFile(tmp_path / "rails-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("rails.pth", f"{packages}\n")
        wheel.writestr("rails-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: rails\nVersion: 1.0\n")
        wheel.writestr("rails-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("rails-1.0.dist-info/RECORD", "")
    for name, value in (("UV_OFFLINE", 1), ("UV_FIND_LINKS", tmp_path), ("XDG_CACHE_HOME", tmp_path / "mes données")):
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(LineConfig, "side_environment", SideEnvironment("line", {"rails": "1.0"}))
    return LineConfig.side_environment


@pytest.mark.slow
def test_setup_builds_an_environment_once_and_runs_then_use_it(side, tmp_path):
    with pytest.raises(InputError, match=r"needs rails 1\.0 \(found none\).*vla-rl setup sim=line"):
        side.require()
    assert vla_rl.setup(SIM, "sim.workers=1") == side.python
    built = side.receipt.stat().st_mtime_ns
    assert vla_rl.setup(SIM, "sim.workers=1") == side.python and side.receipt.stat().st_mtime_ns == built

    assert LineConfig(workers=None, fault="tell").spec().protocol["python"] == str(side.python)
    assert vla_rl.train(SIM, "sim.workers=2", *TRAIN, f"run.dir={tmp_path / 'run'}").after.episodes == 4
    with pytest.raises(InputError, match=r"sim\.workers is 0"):
        LineConfig(workers=0).spec()
    with pytest.raises(InputError, match="needs the module torch"):  # the trainer's packages do not leak in
        env = LinesConfig(workers=1, python=str(side.folder), tensors=True).open()
        with env:
            env.reset([0], [Episode("line", 0, "train", 0)])


@pytest.mark.slow
def test_a_failed_or_outdated_build_does_not_count(side, monkeypatch):
    vla_rl.setup(SIM, "sim.workers=1")
    monkeypatch.setattr(LineConfig, "side_environment", newer := SideEnvironment("line", {"rails": "2.0"}))
    assert not newer.built()
    with pytest.raises(RunError, match=r"(?s)could not be built.*rails==2\.0.*sim\.python"):
        vla_rl.setup(SIM, "sim.workers=1")
    assert not newer.built()
    assert LineConfig(workers=1, fault="tell").spec().protocol["python"] == sys.executable


def test_an_unusable_interpreter_is_refused_with_the_cause(tmp_path, capfd):
    with pytest.raises(InputError, match="neither a program nor an environment"):
        LineConfig(workers=1, python=str(tmp_path)).spec()
    with pytest.raises(InputError, match=r"at least 1 with sim\.python"):
        LineConfig(workers=0, python=sys.executable)
    venv.create(tmp_path / "bare", symlinks=True)
    for command in (vla_rl.setup, vla_rl.conform):
        with pytest.raises(InputError, match="ended with status 1 before it answered"):
            command(SIM, "sim.workers=1", f"sim.python={tmp_path / 'bare'}")
    assert "has no NumPy" in capfd.readouterr().err


def test_a_batch_that_cannot_start_says_so_on_opening():
    with pytest.raises(InputError, match="needs the module a_missing_driver"):
        LinesConfig(workers=2, fault="start").open()


@pytest.mark.oldest
@pytest.mark.parametrize("kind", ["LineConfig", "LinesConfig"])
def test_python_3_8_with_numpy_1_gives_the_same_run(kind, tmp_path):
    sim = (f"sim._target_=tests.toy_sims.{kind}", "sim.workers=1", "sim.goal=0.3", "algo.critic_warmup=0")
    assert LineConfig(workers=1, python=str(OLDEST_PYTHON), fault="tell").spec().protocol["numpy"].startswith("1.")
    here = vla_rl.train(*sim, *TRAIN, f"run.dir={tmp_path / 'here'}")
    there = vla_rl.train(*sim, *TRAIN, f"run.dir={tmp_path / 'there'}", f"sim.python={OLDEST_PYTHON}")
    np.testing.assert_equal(*(load_file(run.dir / "policy" / "model.safetensors") for run in (here, there)))

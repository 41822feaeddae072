"""The checks of the machine and of the planned run, and those that `train` runs first."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import vla_rl
from tests.doctor.plants import faulty_checkpoint
from tests.policies.pi0.scene import TABLETOP
from tests.toy_sims import Line
from tests.toys import ARGUMENTS
from vla_rl.algorithms.memory import Machine
from vla_rl.contracts import InputError
from vla_rl.diagnosis.drafts import guess, write_draft
from vla_rl.diagnosis.system import check_install
from vla_rl.diagnosis.transforms import FrameTransform, best_transform
from vla_rl.policy.config import Unstated
from vla_rl.policy.conventions import load_conventions

SHORT = ("algo.iterations=1", "algo.episodes=2", "eval.episodes=1", "eval.videos=0", "val.episodes=0")
REACH = ("sim.suite=reach", "sim.tasks=0", "sim.workers=0", "sim.slots=2", "device=cpu", *SHORT)


def faults(tmp_path, *arguments):
    diagnosis = vla_rl.doctor(*ARGUMENTS, f"run.dir={tmp_path}", "doctor.episodes=4", *arguments)
    return {each.check: each for each in diagnosis.faults}


@pytest.fixture
def visible(monkeypatch):
    """The line's frames start black, which is a fault."""
    observe = Line.observe

    def shaded(self):
        images, state = observe(self)
        return {"scene": images["scene"] + np.arange(6, dtype=np.uint8)[:, None]}, state

    monkeypatch.setattr(Line, "observe", shaded)


def test_blank_frames_are_a_fault(tmp_path):
    assert faults(tmp_path).keys() == {"rendering"}


def test_a_head_that_is_random_by_itself_fails_the_likelihood_gap(visible, tmp_path):
    assert not faults(tmp_path)
    assert "dropout" in faults(tmp_path, "policy.wobble=0.5")["likelihood gap"].text


def test_a_run_that_outgrows_the_machine_is_told_how_to_shrink(visible, tmp_path, monkeypatch):
    monkeypatch.setattr(Machine, "of", lambda device: Machine(2 * 2**30))
    assert "Lower algo.episodes to" in faults(tmp_path, "algo.episodes=100000", "sim.max_steps=1000")["memory"].text


def test_a_missing_device_and_unmet_pins_are_findings(tmp_path, monkeypatch):
    assert "device=auto" in str(faults(tmp_path, "device=cuda:99")["devices"])
    monkeypatch.setattr("vla_rl.envs.side_environment.installed_version", lambda name: "9.9")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (fault,) = vla_rl.doctor("sim=libero", f"run.dir={tmp_path}").faults
    assert "mujoco 3.3.2 (found 9.9)" in fault.text and "vla-rl setup sim=libero" in fault.text


def test_the_install_is_held_against_the_declared_requirements():
    assert check_install(["numpy>=1", "not-a-package; extra == 'lerobot'"]).status == "ok"
    assert check_install(["numpy<1; extra == 'lerobot'"]).status == "warning"
    finding = check_install(["numpy<1", "not-a-package"])
    assert finding.status == "fault"
    assert f"numpy<1 (found {np.__version__}), not-a-package (found none)" in finding.text


def test_noise_alone_seldom_passes_for_a_fault_of_the_frames():
    rng, roles = np.random.default_rng(0), {"scene": 1, "wrist": 1}
    found = [best_transform(roles, roles, lambda view: rng.gamma(16, size=12), 0.25) for _ in range(200)]
    assert sum(view != FrameTransform() for view in found) <= 2


@pytest.mark.parametrize(
    ("size", "state"),
    [(8, ("eef_pos", "eef_axis_angle", "finger_pos")), (7, ("joint_pos",)), (9, ("joint_pos", "finger_pos")), (0, ())],
)
def test_a_draft_matches_cameras_by_name_and_the_state_by_size(size, state, tmp_path):
    inputs = Unstated(("images.left_wrist", "images.top", "images.side"), size)
    drafted = load_conventions(str(write_draft(tmp_path, guess(inputs, TABLETOP))))
    assert {role: each.key for role, each in drafted.cameras.items()} == {
        "wrist": "images.left_wrist",
        "scene": "images.top",
    }
    assert (drafted.state, drafted.action) == (state, TABLETOP.action)
    assert guess(inputs, replace(TABLETOP, simulator="libero")).cameras["scene"].mirror


def test_train_takes_the_folder_that_doctor_wrote_into(visible, tmp_path):
    assert not faults(tmp_path, *SHORT)
    vla_rl.train(*ARGUMENTS, *SHORT, f"run.dir={tmp_path}")
    assert not faults(tmp_path, "run.resume=true")
    assert (tmp_path / "doctor/findings.json").exists() and (tmp_path / "doctor-2/findings.json").exists()
    with pytest.raises(InputError, match="in use"):
        faults(tmp_path)


@pytest.mark.slow
def test_train_refuses_weights_that_are_not_finite_and_writes_nothing(tmp_path):
    path = faulty_checkpoint("a weight of NaN", tmp_path / "policy")
    with pytest.raises(InputError, match=r"not finite in head\.outputs\.bias"):
        vla_rl.train(*REACH, f"policy.path={path}", f"run.dir={tmp_path / 'run'}")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_train_reports_wrong_statistics_and_its_checks_change_no_result(tmp_path, monkeypatch):
    path = faulty_checkpoint("state in another order", tmp_path / "policy")

    def run(name):
        torch.manual_seed(0)
        folder = vla_rl.train(*REACH, "algo.critic_warmup=0", f"policy.path={path}", f"run.dir={tmp_path / name}").dir
        metrics = json.loads((folder / "metrics.jsonl").read_text())
        results = {key: value for key, value in metrics.items() if not key.endswith("_s")}, torch.rand(1).item()
        return results, " ".join(json.loads((folder / "summary.json").read_text())["caveats"])

    checked, told = run("checked")
    monkeypatch.setattr("vla_rl.training.backend.preflight", lambda *_: ())
    unchecked, untold = run("unchecked")
    assert checked == unchecked
    assert "The statistics normalise the live" in told and "statistics" not in untold

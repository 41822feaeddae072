"""A compact form of `benchmarks/doctor.py`."""

import json

import pytest
import torch

import vla_rl
from tests.data.published import Dataset
from tests.doctor.plants import CHECKPOINTS, DATASETS, as_foreign, faulty_checkpoint, faulty_dataset
from tests.serving.served import served
from vla_rl.cli.main import main
from vla_rl.commands.train import settings_and_folder
from vla_rl.sampling.deployment import deploy
from vla_rl_policies.mini.config import BASE

pytestmark = pytest.mark.slow

SCENE = ("sim.workers=0", "sim.slots=16", "sim.tasks=[0,3]")
SMALL = (*SCENE, "algo.episodes=1", "doctor.episodes=4", "doctor.moments=64", "device=cpu")


def examine(tmp_path, *arguments):
    return vla_rl.doctor(*SMALL, f"run.dir={tmp_path / 'run'}", *arguments)


def said(diagnosis, status):
    return {each.check: each for each in diagnosis.findings if each.status == status}


@pytest.fixture(scope="module")
def demonstrations(tmp_path_factory):
    return vla_rl.collect(*SCENE, f"data.path={tmp_path_factory.mktemp('data') / 'good'}", "data.episodes_per_task=2")


def test_a_healthy_policy_and_dataset_pass_every_check(demonstrations, tmp_path):
    diagnosis = examine(tmp_path, f"data.path={demonstrations}")
    assert diagnosis.ok and not said(diagnosis, "warning")
    fine = said(diagnosis, "ok")
    assert fine.keys() >= {
        "camera orientation",
        "gripper",
        "action scale",
        "data orientation",
        "likelihood gap",
        "time",
    }
    assert fine["replay"].text.startswith("4 of 4")
    assert {each.name for each in diagnosis.dir.iterdir()} == {"findings.json", "sees.png", "trial.mp4", "replay.mp4"}


@pytest.mark.parametrize(
    "fault",
    ["BGR", "another robot's statistics", "actions 4 times too small", "absolute for delta", "a missing tensor"],
)
def test_a_faulty_checkpoint_is_named_with_its_fix(fault, tmp_path):
    diagnosis = examine(tmp_path, f"policy.path={faulty_checkpoint(fault, tmp_path / 'policy')}")
    assert said(diagnosis, "fault").keys() == CHECKPOINTS[fault][1]
    assert not diagnosis.ok and all(each.fix for each in diagnosis.faults)


@pytest.mark.parametrize("fault", ["swapped, rotated and inverted", "state in another order"])
def test_the_corrected_manifest_is_the_one_from_before_the_fault(fault, tmp_path):
    diagnosis = examine(tmp_path, f"policy.path={faulty_checkpoint(fault, tmp_path / 'policy')}")
    assert said(diagnosis, "fault").keys() == CHECKPOINTS[fault][1]
    assert f"Copy {diagnosis.dir / 'vla_rl.json'} over" in diagnosis.faults[0].fix
    ours, shipped = (json.loads((each / "vla_rl.json").read_text()) for each in (diagnosis.dir, BASE / "mini"))
    assert json.dumps(ours) == json.dumps(shipped)  # the cameras' order counts


def test_without_demonstrations_it_says_what_it_cannot_know(tmp_path):
    rotated = faulty_checkpoint("rotated frames", tmp_path / "policy")
    diagnosis = examine(tmp_path, f"policy.path={rotated}", "doctor.expert=false")
    assert diagnosis.ok
    assert "cannot be known without demonstrations" in said(diagnosis, "unknown")["camera orientation"].text


def test_actions_in_metres_need_no_demonstration_and_end_in_status_1(tmp_path, capsys):
    path = faulty_checkpoint("actions in metres", tmp_path / "policy")
    assert main(["doctor", *SMALL, f"policy.path={path}", "doctor.expert=false", f"run.dir={tmp_path / 'run'}"]) == 1
    assert "Faults: action scale." in capsys.readouterr().out
    assert json.loads((tmp_path / "run/doctor/findings.json").read_text())["ok"] is False


@pytest.mark.parametrize("fault", ["mirrored frames", "inverted gripper", "actions in metres"])
def test_a_faulty_dataset_is_named_and_the_policy_is_not_blamed(fault, demonstrations, tmp_path):
    foreign = as_foreign(faulty_dataset(fault, demonstrations, tmp_path / "own"), tmp_path / "foreign")
    diagnosis = examine(tmp_path, *foreign, "doctor.expert=false")
    assert said(diagnosis, "fault").keys() == {DATASETS[fault][1]}
    assert "replay" in said(diagnosis, "unknown")
    assert "Mend those of data.path" in said(diagnosis, "unknown")["camera roles"].fix


def test_demonstrations_that_outlast_the_step_limit_fail_their_replay(demonstrations, tmp_path):
    faults = said(examine(tmp_path, f"data.path={demonstrations}", "sim.max_steps=8"), "fault")
    assert "sim.max_steps=" in faults["step limit"].fix
    assert faults["replay"].text.startswith("0 of 4")


def test_a_robots_policy_is_held_against_recordings_without_opening_the_robot(demonstrations, tmp_path, monkeypatch):
    arguments = ("robot=virtual", "doctor.moments=64", f"run.dir={tmp_path / 'run'}")
    robot = settings_and_folder(arguments[::2], "doctor")[0].robot
    monkeypatch.setattr(type(robot), "open", lambda self: pytest.fail("it was opened"))
    path = faulty_checkpoint("rotated frames", tmp_path / "my policy é")
    diagnosis = vla_rl.doctor(*arguments, f"policy.path={path}", f"data.path={demonstrations}")
    assert said(diagnosis, "fault").keys() == {"camera orientation"}


def test_a_served_policy_is_not_told_to_take_conventions_that_the_client_refuses(tmp_path):
    path = faulty_checkpoint("rotated frames", tmp_path / "policy")
    local = settings_and_folder([*SCENE, f"policy.path={path}"], "doctor")[0]
    spec = local.place.spec()
    with served(deploy(local.policy.load(spec, torch.device("cpu")), local.sampler), spec) as url:
        diagnosis = examine(tmp_path, "policy=remote", f"policy.url={url}", "algo=residual")
    (fault,) = diagnosis.faults
    assert fault.check == "camera orientation" and "on its checkpoint" in fault.fix
    assert "checkpoint" in said(diagnosis, "unknown")


def test_a_gymnasium_task_raises_no_alarm(tmp_path):
    task = ("sim=gymnasium", "sim.suite=tests.sims.gymnasium.user_envs:UserReach-v0", "sim.instruction=reach")
    small = ("sim.workers=0", "sim.slots=4", "algo.episodes=4", "device=cpu", f"run.dir={tmp_path}")
    diagnosis = vla_rl.doctor(*task, "policy=mini_blind", *small)
    assert diagnosis.ok and not said(diagnosis, "warning") and diagnosis.findings[-1].check == "time"
    assert "camera roles" not in said(diagnosis, "unknown")


def test_another_robots_data_is_still_checked_against_itself(tmp_path):
    dataset = Dataset(tmp_path)
    dataset.each_row(lambda row: {"observation.state": row["action"] - 1})
    (file := tmp_path / "conventions.yaml").write_text(dataset.conventions.replace("absolute", "delta"))
    given = (f"data.path={dataset.write().root}", f"data.conventions={file}", "doctor.expert=false")
    diagnosis = examine(tmp_path, *given, "doctor.episodes=2")
    faults = said(diagnosis, "fault")
    assert faults.keys() == {"data", "data action mode"} and "absolute, not delta" in faults["data action mode"].text
    assert "data range" in said(diagnosis, "warning") and "replay" in said(diagnosis, "unknown")


def test_a_gripper_that_is_declared_as_it_is_stored_is_no_fault(demonstrations, tmp_path):
    stored = faulty_dataset("gripper from 0 to 1", demonstrations, tmp_path / "own")
    path, _ = as_foreign(stored, tmp_path / "foreign")
    values = json.loads((file := tmp_path / "foreign/meta/conventions.json").read_text())
    values["action"]["gripper_open"] = 0.0
    file.write_text(json.dumps(values))
    diagnosis = examine(tmp_path, path)
    assert diagnosis.ok and said(diagnosis, "ok").keys() >= {"data gripper", "data action scale", "gripper"}

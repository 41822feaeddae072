"""Whole commands over ROS 1, with a part killed while the arm moves. `benchmarks/robot_faults.py` times them."""

import json

import numpy as np
import pytest

from tests.robot.lab import MOVING, SWEEP, Lab, until
from vla_rl.data.config import DataConfig
from vla_rl.data.reading import read_demonstrations

pytestmark = [pytest.mark.ros1, pytest.mark.slow]
PATIENT = [f"robot.safety.{name}_timeout=3" for name in ("state", "frame", "policy", "tick")]


def finished(lab):
    return [each.success for each in read_demonstrations(DataConfig(str(lab.run_dir), split="all")).episodes]


def comes_to_rest(lab, said):
    until(lambda: said in lab.log("command"))
    until(lambda: lab.speeds(0.7)[1].max() < MOVING, 20)


def check_the_report(lab):
    assert lab.interrupt() == 1 and "Traceback" not in lab.log("command")
    summary = json.loads((lab.run_dir / "summary.json").read_text())
    assert (summary["eval"]["episodes"], summary["eval"]["success"], finished(lab)) == (2, 1, [True, True])
    assert "Only 2 of the 10 planned episodes ran." in (lab.run_dir / "report.html").read_text()


def test_a_killed_server_stops_the_arm_and_what_was_finished_is_reported(tmp_path):
    with Lab(tmp_path) as lab:
        lab.begin("deploy", *lab.serve(), *PATIENT)
        lab.server.kill()
        comes_to_rest(lab, "is lost")
        lab.command.wait(120)
        check_the_report(lab)


def test_frozen_cameras_void_an_episode_and_ctrl_c_reports_those_that_were_finished(tmp_path):
    with Lab(tmp_path) as lab:
        lab.begin("deploy", SWEEP, *PATIENT)
        lab.cameras.suspend()
        comes_to_rest(lab, "The frame of the camera")
        lab.cameras.resume()
        lab.get_going()
        lab.interrupt()
        comes_to_rest(lab, "Interrupted")
        check_the_report(lab)


def test_the_bridge_holds_the_arm_while_the_command_is_frozen_and_leaves_at_most_the_lead_if_it_is_killed(tmp_path):
    with Lab(tmp_path) as lab:
        lab.begin("deploy", SWEEP, *PATIENT, "robot.safety.translation_lead=0.03")
        lab.command.suspend()
        lab.arm.ask("say", "stop")
        lab.track(3.5)  # had the stop gone unheard, the policy's silence would be the cause by now
        assert lab.speeds(0.5)[1].max() < MOVING
        lab.command.resume()
        until(lambda: "Stopped by the operator" in lab.log("command"), 20)

        lab.get_going()
        lab.child("bridge").kill()
        places = lab.track(2.0)[1]
        assert np.linalg.norm(places - places[0], axis=1).max() <= 0.03
        assert lab.command.wait(120) == 1 and "The bridge ended with status -9" in lab.log("command")
        assert finished(lab) == [True, True, False]


def test_a_killed_learner_stops_the_arm_and_the_run_resumes(tmp_path):
    with Lab(tmp_path) as lab:
        settings = *lab.serve(), *PATIENT, "eval.episodes=1", "algo.episodes=2", "algo.learner_timeout_s=30"
        lab.begin("train", *settings)
        lab.child("learner").kill()
        assert lab.command.wait(120) == 1 and "run.resume=true" in lab.log("command")
        assert lab.speeds(0.5)[1].max() < MOVING and finished(lab) == [True, True]
        stored = {path: path.read_bytes() for path in (lab.run_dir / "replay" / "episodes").iterdir()}
        assert len(stored) == 1  # the other was the evaluation's

        lab.command = lab.start(
            "command", *lab.command.args[:2], "run.resume=true", f"run.dir={lab.run_dir}", "algo.iterations=1"
        )
        while lab.command.poll() is None:
            lab.arm.ask("say", "success") if lab.speeds(0.3)[1].min() > MOVING else lab.proceed()
        assert lab.command.returncode == 0, lab.log("command")
        assert finished(lab) == [True] * 4 and all(path.read_bytes() == data for path, data in stored.items())

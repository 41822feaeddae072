import socket
import struct
import sys
import threading
from pathlib import Path

import pytest

from tests.robot.direct.rig import HOST, direct_config
from tests.robot.lockstep import robot_config
from vla_rl.contracts import InputError


def test_the_host_has_no_default():
    with pytest.raises(InputError, match=r"robot\.host is None"):
        robot_config("robot=franka_direct")


def test_the_defaults_enforce_real_time_and_an_fr3s_limits():
    config = robot_config("robot=franka_direct", f"robot.host={HOST}")
    assert not config.waive_realtime and config.safety.arm == "fr3"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("virtual=true", "no virtual arm"),
        ("unattended=true", "a person must arm"),
        ("stiffness.translation=5000", "robot.stiffness.translation"),
        ("stiffness.rotation=0", "robot.stiffness.rotation"),
        ("stiffness.joints=[100,100]", "robot.stiffness.joints"),
        ("compliance.task.translation=[100,100,4000]", "at most 3000 with robot=franka_direct"),
        ("reflex.force=0", "robot.reflex.force"),
        ("capture.fps=0", "robot.capture.fps"),
    ],
)
def test_a_bad_setting_is_refused(setting, message):
    with pytest.raises(InputError, match=message):
        direct_config(f"robot.{setting}")


def test_without_franky_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "franky", None)
    with pytest.raises(InputError, match="needs the 'robot' extra"):
        direct_config().connect(print)


@pytest.mark.franky
def test_an_arm_that_does_not_answer_is_an_input_error():
    with pytest.raises(InputError, match=f"No connection to the arm at {HOST}.*activate FCI"):
        direct_config().open()


@pytest.mark.franky
def test_an_arm_of_another_system_version_is_told_which_build_it_needs():
    def refuse_as_a_panda():
        with server.accept()[0] as client:
            command, number = struct.unpack("<II", client.recv(64)[:8])
            client.sendall(struct.pack("<IIIBH", command, number, 15, 1, 5))  # a header, "incompatible", version 5
            client.recv(1)

    with socket.create_server((HOST, 1337)) as server:
        threading.Thread(target=refuse_as_a_panda, daemon=True).start()
        with pytest.raises(InputError, match=r"(?s)server version: 5.*Install the build of franky-control"):
            direct_config().open()


@pytest.mark.franky
def test_a_kernel_without_real_time_is_refused_unless_that_is_waived(connect):
    if Path("/sys/kernel/realtime").exists():
        pytest.skip("this kernel is a real-time one")
    with pytest.raises(InputError, match=r"PREEMPT_RT.*robot\.waive_realtime=true"):
        connect("robot.waive_realtime=false")


@pytest.mark.franky
def test_an_fr3_is_refused_under_a_panda_s_limits(connect):
    with pytest.raises(InputError, match=r"the arm is 'fr3'.*Set robot\.safety\.arm=fr3"):
        connect("robot.safety.arm=panda")

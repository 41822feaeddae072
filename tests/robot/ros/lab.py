"""The real environment and bridge, with a peer script where the arm would be. All of it stays on loopback."""

import io
import json
import os
import subprocess
import time
import uuid
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from tests.conftest import ROOT
from tests.robot.lockstep import robot_config
from vla_rl_robot.safety import Mode

ROS2 = ROOT / ".venv-ros2"
PYTHONS = {1: "/usr/bin/python3", 2: str(ROS2 / "bin" / "python")}
FRANKA_MSGS = {  # as sourcing its workspace would
    "PYTHONPATH": str(ROS2 / "franka" / "lib" / "python3.12" / "site-packages"),
    "LD_LIBRARY_PATH": str(ROS2 / "franka" / "lib"),
}
PATIENT = ("robot.connect_s=60", *(f"robot.safety.{each}_timeout=5" for each in ("state", "frame", "policy", "tick")))

XYZ = [0.45, -0.1, 0.3]
TURN = Rotation.from_rotvec([0.1, 0.25, -0.4]) * Rotation.from_quat([1, 0, 0, 0])  # no two components are alike
JOINTS = [0.1, -0.2, 0.3, -2.0, 0.05, 1.9, 0.7]
FORCE, TORQUE = np.array([1.0, -2.0, 3.0]), np.array([0.3, 0.1, -0.2])  # on the tool, on the base's axes
PICTURE = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
COLOUR = (200, 120, 30)
_PADDED = np.pad(PICTURE[..., ::-1].reshape(16, 48), ((0, 0), (0, 4)))
RAW = {"height": 16, "width": 16, "step": 52, "encoding": "bgr8", "data": _PADDED.tobytes().hex()}


def until(condition, nudge=lambda: None):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came about"
        nudge()
        time.sleep(0.03)
    return result


def warned(capfd, text):
    seen = []
    return until(lambda: seen.append(capfd.readouterr().err) or text in "".join(seen))


def only(version):
    return pytest.mark.parametrize("version", [pytest.param(version, marks=getattr(pytest.mark, f"ros{version}"))])


class Lab(ExitStack):
    def __init__(self, version, monkeypatch):
        super().__init__()
        self.version, self._monkeypatch = version, monkeypatch
        self._chosen = f"robot=franka_ros{version}", f"robot.python={PYTHONS[version]}"
        self._defaults = robot_config(*self._chosen, *PATIENT)
        for name, value in self.enter_context(self._defaults.isolated()).items():
            monkeypatch.setenv(name, value)
        # These tests arm a driver that is not virtual, and an arm on this machine may be in the domain that was drawn.
        self.prefix = f"/test_{uuid.uuid4().hex}" if version == 2 else ""
        self.words = []

    def start(self, parts=("controller", "gripper", "recovery"), controller="cartesian_impedance_controller"):
        matrix, jpeg = np.eye(4), io.BytesIO()
        matrix[:3, :3], matrix[:3, 3] = TURN.as_matrix(), XYZ
        Image.new("RGB", (32, 32), COLOUR).save(jpeg, "JPEG", quality=95)
        world = {"matrix": matrix.tolist(), "xyz": XYZ, "wxyz": TURN.as_quat(scalar_first=True).tolist()}
        world |= {"joints": JOINTS, "raw": RAW, "jpeg": jpeg.getvalue().hex(), "prefix": self.prefix}
        # libfranka gives what the arm exerts.
        world["tool_wrench"] = (-TURN.inv().apply([FORCE, TORQUE])).ravel().tolist()
        world["base_wrench"] = (-np.r_[FORCE, TORQUE + np.cross(XYZ, FORCE)]).tolist()
        world["controller_name"] = controller
        variables = FRANKA_MSGS if self.version == 2 else {"PYTHONPATH": f"{ROOT}:{ROOT / 'real_robot'}"}
        script = Path(__file__).with_name(f"peer_ros{self.version}.py")
        self._peer = subprocess.Popen(
            [PYTHONS[self.version], "-B", script, json.dumps(world)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, **variables},
        )
        self.enter_context(self._peer)
        if self.version == 1:  # rospy is slow to shut down. A killed ROS 2 node would leave its shared memory behind.
            self.callback(self._peer.kill)
        for part in parts:
            self.peer("start", part=part)
        return self

    def peer(self, order="set", /, **arguments):
        """Returns all that the peer has heard."""
        print(json.dumps([order, arguments]), file=self._peer.stdin, flush=True)
        return json.loads(self._peer.stdout.readline())

    def config(self, *settings, franka_msgs=True):
        names = {f"{each}_topic": f"/vla_rl/{each}" for each in ("stop", "operator", "twist")}
        names |= {"joy_topic": "/joy", "cameras.scene": "/scene/image_raw"}
        names |= {"cameras.wrist": "/wrist/image_raw/compressed"}
        usual = [f"robot.{key}={self.prefix}{name}" for key, name in names.items()]
        usual += [f"robot.namespace={self.prefix or 'null'}", "robot.safety.tool_offset=null"]
        usual += ["robot.safety.box_low=[0.25,-0.35,0.05]", "robot.safety.box_high=[0.7,0.35,0.6]"]
        usual += [*PATIENT, "robot.instruction=lift", "robot.image_size=16", "robot.reset.wait=false"]
        usual += ["robot.reset.gripper=keep", "robot.gripper.interval_s=0"]
        chosen = {each.partition("=")[0]: each for each in (*usual, *settings)}
        for name, value in FRANKA_MSGS.items() if franka_msgs and self.version == 2 else ():
            self._monkeypatch.setenv(name, value)
        return robot_config(*self._chosen, *chosen.values())

    def open(self, *settings, franka_msgs=True, topics=("stop", "word", "twist", "joy")):
        self.env = self.enter_context(closing(self.config(*settings, franka_msgs=franka_msgs).open()))
        until(lambda: self.peer("connected", topics=topics)["result"])
        return self.env

    def tell(self, *message):
        self.env.client.bridge.tell(*message)

    def status(self):
        report = self.env.client.status(frames=True)
        self.words += report.words
        return report

    def wait(self, condition, nudge=lambda: None):
        return until(lambda: report if condition(report := self.status()) else None, nudge)

    def arm(self):
        """Returns the epoch."""
        return self.wait(lambda report: report.mode is Mode.RUNNING, lambda: self.peer("word", text="arm")).epoch

    def refusal(self, text):
        """Ask to arm until that is refused with this text."""
        return self.wait(lambda report: text in str(report.fault), lambda: self.tell("say", "arm"))

    def settle(self):
        """Until all that the peer said so far has come, and the bridge has ticked since."""
        self.words.clear()
        self.wait(lambda _: "go" in self.words, lambda: self.peer("word", text="go"))
        return self.a_moment_later()

    def a_moment_later(self):
        began = self.status().time
        return self.wait(lambda report: report.time > began + 0.3)

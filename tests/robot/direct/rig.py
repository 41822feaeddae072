"""A simulated FR3 that speaks libfranka's protocol on the loopback interface, and an operator for it."""

import json
import os
import subprocess
import time
from pathlib import Path

import numpy as np

from tests.robot.lockstep import robot_config
from vla_rl.contracts import Episode
from vla_rl_robot.safety import Mode

ROOT = Path(__file__).parents[3]
PYTHON = ROOT / ".venv-franky" / "bin" / "python"
# libfranka's ports are fixed, so each test process has an address of its own.
HOST = f"127.{64 + (os.getpid() >> 16)}.{os.getpid() >> 8 & 255}.{os.getpid() & 255}"
PATIENCE_S = 90
JOINT_VELOCITIES = ("robot.action.space=joint", "robot.action.mode=velocity", "robot.action.rate_hz=15")


def direct_config(*arguments):
    timeouts = (f"robot.safety.{each}_timeout=30" for each in ("state", "frame", "policy", "tick"))
    usual = (f"robot.host={HOST}", f"robot.python={PYTHON}", "robot.waive_realtime=true", "robot.reset.wait=false")
    box = "robot.safety.box_low=[0.2,-0.4,0.05]", "robot.safety.box_high=[0.75,0.4,0.75]"
    given = (
        *usual,
        *timeouts,
        *box,
        "robot.safety.tool_offset=[0,0,0]",
        *arguments,
    )  # the simulator's tool is the flange
    chosen = {each.partition("=")[0]: each for each in given}
    return robot_config("robot=franka_direct", "robot.instruction=test", *chosen.values())


def eventually(get, meanwhile=lambda: time.sleep(0.03)):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := get()):
        assert time.monotonic() < deadline, "it never happened"
        meanwhile()
    return value


def script(name, *arguments):
    """What a script of this folder prints under the franky environment."""
    path = os.pathsep.join(map(str, (ROOT, ROOT / "real_robot")))
    command = [PYTHON, Path(__file__).with_name(name), *map(str, arguments)]
    options = {"env": {**os.environ, "PYTHONPATH": path}, "timeout": PATIENCE_S, "text": True}
    return json.loads(subprocess.check_output(command, **options))


class Simulator:
    def __init__(self):
        command = [PYTHON, Path(__file__).with_name("simulator.py"), HOST]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.start = self.ask()

    def ask(self, *request):
        print(*request or ["look"], file=self.process.stdin, flush=True)
        return {name: np.array(value) for name, value in json.loads(self.process.stdout.readline()).items()}

    def run_for(self, torques):
        """Wait for so many milliseconds of control, however long the machine takes over them."""
        end = self.ask()["torques"] + torques
        eventually(lambda: self.ask()["torques"] >= end)
        return self.ask()

    def close(self):
        self.process.kill()
        self.process.communicate()


class Operator:
    def __init__(self, env):
        self.env, self.status = env, env.client.status

    def say(self, word):
        self.env.client.bridge.tell("say", word)

    def sees(self, mode):
        eventually(lambda: self.status().mode is mode)
        return self.status()

    def begin(self):
        self.say("arm")
        self.sees(Mode.RUNNING)
        return self.env.reset([0], [Episode(self.env.spec.suite, 0, "train", 0)])

    def step(self, *arm, gripper=-1.0):
        action = np.zeros(self.env.spec.action.size, np.float32)
        action[: len(arm)], action[-1] = arm, gripper
        return self.env.step([0], action[None, None])

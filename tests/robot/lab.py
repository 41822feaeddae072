"""A lab on loopback in which each part is a process that can be killed: arm, cameras, server and command.

The command is given `robot=franka_ros1`, so it does not know that its arm is virtual.
"""

import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import psutil

from tests.robot.lockstep import robot_config
from vla_rl_robot.env import start_virtual_franka

ROOT = Path(__file__).parents[2]
ROS_PYTHON = "/usr/bin/python3"
ROBOT = (
    *("robot=franka_ros1", "robot.instruction=circle", "robot.image_size=64", "robot.reset.wait=false"),
    *("robot.cameras.scene=/scene", "robot.cameras.wrist=/wrist", "robot.max_steps=2000"),
    *("robot.safety.box_low=[0.3,-0.3,0.05]", "robot.safety.box_high=[0.7,0.3,0.6]"),
    "robot.operator_topic=/vla_rl/operator",
    "robot.pace.mode=clock",  # the tool then moves steadily, and no wait for it hides a late action
)
SWEEP = "policy._target_=tests.robot.sweep.SweepConfig"  # a policy that drives in circles
MOVING = 0.01  # m/s: a tenth of the default limit
CAMERAS = """
import sys, rospy
from sensor_msgs.msg import Image
rospy.init_node("cameras")
height, width = map(int, sys.argv[1:])
publishers, rate = [rospy.Publisher(name, Image, queue_size=1) for name in ("/scene", "/wrist")], rospy.Rate(30)
frame = Image(height=height, width=width, step=3 * width, encoding="bgr8", data=bytes(3 * height * width))
while not rospy.is_shutdown():
    frame.header.stamp = rospy.Time.now()
    for each in publishers:
        each.publish(frame)
    rate.sleep()
"""


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


class Cable:
    """Carries connections to a port, until it is pulled: then nothing arrives, not even the news of it."""

    def __init__(self, port):
        self._listener, self._far, self.pulled = socket.create_server(("127.0.0.1", 0)), port, False
        self.port, self._sockets = self._listener.getsockname()[1], []
        self.asked = []  # when something was sent towards the port
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        for each in (self._listener, *self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                ends = [self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._far))]
                self._sockets += ends
                for source, sink in (ends, ends[::-1]):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=(source, sink), daemon=True).start()

    def _carry(self, source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                if sink in self._sockets[1::2]:
                    self.asked.append(time.monotonic())
                if not self.pulled:
                    sink.sendall(data)
        with suppress(OSError):  # a reset is passed on too
            sink.shutdown(socket.SHUT_WR)


class Lab(ExitStack):
    def __init__(self, folder, frame=(64, 64)):
        super().__init__()
        signal.signal(signal.SIGINT, signal.default_int_handler)  # or the children of a background job ignore it
        self.folder, self.run_dir = folder, folder / "run"
        folder.mkdir(parents=True, exist_ok=True)
        earlier = set(psutil.Process().children())
        self.arm, variables, _ = start_virtual_franka(robot_config("robot=virtual_ros1", "robot.cameras={}"), self)
        self.node = _running(set(psutil.Process().children()) - earlier, "virtual_franka.relay")
        self.variables = variables | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
        self.cameras = self.start("cameras", ROS_PYTHON, "-c", CAMERAS, *map(str, frame))

    def start(self, name, *command):
        with (self.folder / f"{name}.log").open("w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = psutil.Popen(command, env=os.environ | self.variables, start_new_session=True, **streams)
        self.callback(_end, process)
        return process

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def serve(self, *arguments):
        """The arguments that reach the circling policy, by way of `cable`."""
        self.server = self.start("server", *_command("serve"), SWEEP, "serve.port=0", *arguments)
        self.cable = Cable(int(until(lambda: re.search(r"at ws://.*:(\d+)", self.log("server")))[1]))
        self.callback(self.cable.close)
        return "policy=remote", f"policy.url=ws://127.0.0.1:{self.cable.port}"

    def begin(self, name, *arguments):
        """Start a command, and play its operator until two episodes have succeeded and the arm moves in a third."""
        self.command = self.start("command", *_command(name), *ROBOT, f"run.dir={self.run_dir}", *arguments)
        until(lambda: "To arm" in self.log("command") or self.command.poll() is not None)
        assert self.command.poll() is None, self.log("command")
        for finished in range(3):
            self.get_going()
            if finished < 2:
                self.arm.ask("say", "success")
                until(lambda: self.recorded() > finished)  # noqa: B023 - called at once
        until(lambda: self.speeds(0.5)[1].min() > 3 * MOVING)

    def get_going(self):
        until(lambda: self.proceed() or self.speeds(0.3)[1].min() > MOVING)

    def proceed(self):
        """Say whichever the command is waiting for."""
        for word in ("arm", "go"):
            self.arm.ask("say", word)

    def child(self, word):
        return _running(self.command.children(), word)

    def recorded(self):
        return sum(log.read_text().count("\n") for log in self.run_dir.glob("recorded*/meta/vla_rl_episodes.jsonl"))

    def track(self, seconds):
        """Times `[N]` and the tool's true positions `[N, 3]`."""
        end, samples = time.monotonic() + seconds, []
        while len(samples) < 5 or time.monotonic() < end:
            samples.append((time.monotonic(), *self.arm.ask("tool")))
            time.sleep(0.01)
        return np.array(samples)[:, 0], np.array(samples)[:, 1:]

    def speeds(self, seconds):
        """Each over about 40 ms, with the time at which that began."""
        times, places = self.track(seconds)
        return times[:-4], np.linalg.norm(places[4:] - places[:-4], axis=1) / (times[4:] - times[:-4])

    def interrupt(self):
        """Ctrl-C, unless the command has ended. Returns its status, once none of its processes is left."""
        family = []
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            family = self.command.children()
            self.command.resume()
            os.killpg(self.command.pid, signal.SIGINT)
        status = self.command.wait(120)
        assert not psutil.wait_procs(family, 20)[1]
        return status


def _command(name):
    return sys.executable, str(ROOT / "scripts" / f"{name}.py")


def _running(processes, word):
    (found,) = [each for each in processes if word in " ".join(each.cmdline())]
    return found


def _end(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()

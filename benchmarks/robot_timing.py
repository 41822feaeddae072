"""What the bridge adds to a control step over ROS 1, and whether slow inference makes the arm wait.

python -m benchmarks.robot_timing runs/timing
"""

import argparse
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tests.robot.lab import ROBOT, ROS_PYTHON, Lab, until
from tests.robot.lockstep import robot_config
from vla_rl.contracts import Episode
from vla_rl.evaluation.evaluate import evaluate
from vla_rl_policies.remote import RemoteConfig
from vla_rl_robot.safety import Mode

_EPISODE, _STEPS, _ALLOWED_MS = Episode("real", 0, "test", 0), 100, 5.0
_LISTENER = """
import os, time, rospy
from geometry_msgs.msg import PoseStamped
rospy.init_node("listener")
heard = lambda message, name: os.write(1, f"{name} {time.monotonic()} {message.pose.position.x}\\n".encode())
rospy.Subscriber("/cartesian_impedance_controller/equilibrium_pose", PoseStamped, heard, "target", tcp_nodelay=True)
rospy.Subscriber("/bare", PoseStamped, heard, "bare", tcp_nodelay=True)
rospy.spin()
"""
_BARE = """
import time, rospy
from geometry_msgs.msg import PoseStamped
rospy.init_node("bare")
publisher, message = rospy.Publisher("/bare", PoseStamped, queue_size=1, tcp_nodelay=True), PoseStamped()
while not rospy.is_shutdown():
    time.sleep(0.21)
    message.pose.position.x = time.monotonic()
    publisher.publish(message)
"""


def _armed(lab: Lab, *arguments: str) -> Any:
    os.environ.update(lab.variables)
    robot = lab.enter_context(robot_config(*ROBOT, *arguments).open())
    client = robot.client  # armed now, so that the reset does not ask
    until(lambda: client.status().mode is Mode.RUNNING or client.bridge.tell("say", "arm"))
    return robot


def latency(folder: Path, frame: tuple[int, int], size: int) -> tuple[np.ndarray, float]:
    """The ms from each observation's due time until its action's first command is heard, and rospy's own median."""
    with Lab(folder, frame) as lab:
        lab.start("listener", ROS_PYTHON, "-c", _LISTENER)
        lab.start("bare", ROS_PYTHON, "-c", _BARE)
        # The rate divides neither the cameras' nor the bridge's, so that steps meet them in every phase.
        absolute = "robot.action={mode: absolute, rate_hz: 4.1, metres_per_unit: 1, radians_per_unit: 1}"
        robot = _armed(lab, absolute, f"robot.image_size={size}")
        robot.reset([0], [_EPISODE])
        until(lambda: "target" in lab.log("listener") and "bare" in lab.log("listener"))
        action, due = robot.expert_actions([0], 0.0)[:, None], []
        for number in range(_STEPS):  # 1 mm to and fro, so that the command is at rest before each
            action[..., 0] += 0.001 * (-1) ** number
            robot.step([0], action)
            due.append(robot._executor._due)
        lines = [line.split() for line in lab.log("listener").splitlines()[:-1]]
    target, bare = (np.array([line[1:] for line in lines if line[0] == name], float) for name in ("target", "bare"))
    changes = target[1:, 0][np.diff(target[:, 1]) != 0]
    delays = [changes[changes > each][0] - each for each in due[2:-1]]
    return 1000 * np.array(delays), 1000 * float(np.median(bare[:, 0] - bare[:, 1]))


def pauses(folder: Path, chunk: int, ahead: bool) -> tuple[int, float]:
    """With inference that takes 60% of a chunk's duration: the pauses, and the actions a second."""
    with Lab(folder) as lab:
        url = lab.serve(f"policy.chunk={chunk}", f"policy.thinking_s={0.06 * chunk}")[1].partition("=")[2]
        robot = _armed(lab, f"robot.max_steps={_STEPS}", "robot.safety.policy_timeout=1")
        agent = RemoteConfig(url=url).load(robot.spec, torch.device("cpu"))
        agent, began = robot.pace(agent) if ahead else agent, time.monotonic()
        (outcome,) = evaluate(robot, [_EPISODE], agent, seed=0)
        return robot.facts()["robot"]["pauses"], outcome.steps / (time.monotonic() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, met = parser.parse_args().folder, True
    print(
        "| Two cameras of | Resized to | rospy alone, ms | Added: median, ms | 90th percentile, ms |\n"
        + "|---" * 5
        + "|"
    )
    for frame, size in (((64, 64), 64), ((224, 224), 224), ((480, 640), 224)):
        ours, bare = latency(folder / f"latency-{frame[1]}", frame, size)
        median, most = np.percentile(ours - bare, (50, 90))
        met &= median <= _ALLOWED_MS
        print(f"| {frame[1]} × {frame[0]} | {size} | {bare:.1f} | {median:.1f} | {most:.1f} |", flush=True)
    print(
        "\n| Chunk | Inference, ms | Pauses | Actions a second | Taking turns: pauses | Actions a second |\n"
        + "|---" * 6
        + "|"
    )
    for chunk in (2, 10):
        (ours, rate), (turns, slower) = (
            pauses(folder / f"pauses-{chunk}-{ahead}", chunk, ahead) for ahead in (True, False)
        )
        met &= ours == 0
        print(f"| {chunk} | {60 * chunk} | {ours} | {rate:.1f} | {turns} | {slower:.1f} |", flush=True)
    sys.exit(not met)


if __name__ == "__main__":
    main()

"""The virtual Franka behind ROS, and what keeps it apart from a real one."""

import os
import socket
import subprocess
import sys
from contextlib import closing
from urllib.parse import urlparse

import numpy as np
import psutil
import pytest

from tests.conftest import OLDEST_PYTHON, ROOT
from tests.robot.lockstep import robot_config
from tests.robot.ros.lab import FRANKA_MSGS, PATIENT, PYTHONS, until
from vla_rl.contracts import Episode, InputError
from vla_rl_robot.safety import Mode

ros1, ros2 = pytest.mark.ros1, pytest.mark.ros2


@pytest.mark.parametrize(
    ("number", "franka_msgs"),
    [pytest.param(1, True, marks=ros1), pytest.param(2, False, marks=ros2), pytest.param(2, True, marks=ros2)],
)
def test_a_short_episode_moves_the_virtual_arm(number, franka_msgs, monkeypatch):
    settings = [f"robot=virtual_ros{number}", f"robot.python={PYTHONS[number]}", *PATIENT]
    if number == 2 and franka_msgs:
        settings.append("robot.gripper_topic=null")
        for name, value in FRANKA_MSGS.items():
            monkeypatch.setenv(name, value)
    with closing(robot_config(*settings).open()) as env:
        first = env.reset([0], [Episode(env.spec.suite, 0, "train", 0)])
        assert all(frames.std() > 5 for frames in first.images.values())
        seen, actions = first, np.tile([0, 0.3, 0, 0, 0, 0, 1.0], (1, 5, 1))
        while seen.state["gripper_pos"][0, 0] < 0.9 or (seen.state["eef_pos"] - first.state["eef_pos"])[0, 1] < 0.02:
            env.submit([0], actions)
            seen = env.wait().observation
            assert env.client.status().mode is Mode.RUNNING and not env._running[0].verdict
        np.testing.assert_allclose(seen.state["eef_pos"][0, ::2], first.state["eef_pos"][0, ::2], atol=0.02)
        if franka_msgs:
            env.scene.ask("fail", "reflex")
            until(lambda: env.client.status().mode is Mode.REFLEX)
            env.client.arm()


@ros1
def test_a_rehearsal_s_master_is_on_loopback_and_ends_when_its_parent_is_killed(tmp_path):
    script = (
        "from vla_rl_robot.ros1 import FrankaRos1Config\n"
        "with FrankaRos1Config().isolated() as variables: print(variables['ROS_MASTER_URI'], flush=True); input()"
    )
    theirs = {"ROS_HOSTNAME": "127.0.0.2", "ROS_IP": "127.0.0.3", "TMPDIR": str(tmp_path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], env=os.environ | theirs, **pipes) as parent:
        address = urlparse(parent.stdout.readline().strip())
        (master,) = psutil.Process(parent.pid).children()
        assert address.hostname == "127.0.0.1"
        assert [tuple(each.laddr) for each in master.net_connections()] == [("127.0.0.1", address.port)]
        parent.kill()

    def ended():
        try:
            return master.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    until(ended)


def test_a_ros2_rehearsal_leaves_the_user_s_domain_and_peers(monkeypatch):
    monkeypatch.setenv("ROS_DOMAIN_ID", "07")
    monkeypatch.setenv("ROS_STATIC_PEERS", "127.0.0.2")
    monkeypatch.setenv("ROS_DISCOVERY_SERVER", "127.0.0.2:11811")
    config, domains = robot_config("robot=virtual_ros2"), set()
    for _ in range(1000):
        with config.isolated() as variables:
            domains.add(int(variables["ROS_DOMAIN_ID"]))
    assert len(domains) > 50 and not domains & {0, 7}
    assert variables["ROS_STATIC_PEERS"] == variables["ROS_DISCOVERY_SERVER"] == ""
    assert (variables["ROS_LOCALHOST_ONLY"], variables["ROS_AUTOMATIC_DISCOVERY_RANGE"]) == ("1", "LOCALHOST")


@ros1
@pytest.mark.parametrize("mute", [False, True], ids=["refusing", "mute"])
def test_a_missing_master_is_refused(mute, monkeypatch):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        if mute:
            ours.listen()
        monkeypatch.setenv("ROS_MASTER_URI", f"http://127.0.0.1:{ours.getsockname()[1]}")
        with pytest.raises(InputError, match=r"No ROS master answers.*ROS_MASTER_URI"):
            robot_config("robot=franka_ros1", "robot.instruction=lift", "robot.connect_s=0.5").open()


@pytest.mark.oldest
@pytest.mark.parametrize("name", ["franka_ros1", "franka_ros2", "virtual_ros1"])
def test_a_python_3_8_without_ros_gets_as_far_as_saying_so(name, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    instruction = ["robot.instruction=lift"] * name.startswith("franka")
    with pytest.raises(InputError, match=r"cannot import ROS.*setup.bash"):
        robot_config(f"robot={name}", f"robot.python={OLDEST_PYTHON}", *instruction).open()


@pytest.mark.oldest
def test_every_module_imports_under_python_3_8():
    package = ROOT / "real_robot" / "vla_rl_robot"
    modules = [f"{path.parent.name}.{path.stem}" for path in package.glob("ros*/[a-z]*.py")]
    ros = "actionlib actionlib_msgs.msg action_msgs.msg genpy.dynamic geometry_msgs.msg sensor_msgs.msg std_msgs.msg"
    ros += " rosgraph rospy rclpy.action rclpy.duration rclpy.exceptions rclpy.executors rclpy.qos rclpy.signals"
    ros += " rclpy.time rclpy.validate_full_topic_name"
    script = (
        "import sys, unittest.mock\n"
        f"for name in {ros.split()}: sys.modules[name] = sys.modules[name.split('.')[0]] = unittest.mock.Mock()\n"
        f"for name in {['bridge', 'virtual_franka.relay', *modules]}: __import__('vla_rl_robot.' + name)"
    )
    subprocess.run([OLDEST_PYTHON, "-B", "-c", script], env={"PYTHONPATH": f"{ROOT}:{package.parent}"}, check=True)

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
DRY = "robot.safety.dry_run=true"


def rehearsal(number, *settings, franka_msgs=True):
    settings = [f"robot=virtual_ros{number}", f"robot.python={PYTHONS[number]}", *PATIENT, *settings]
    with pytest.MonkeyPatch.context() as patch:
        if number == 2 and franka_msgs:
            settings.append("robot.gripper_topic=null")
            for name, value in FRANKA_MSGS.items():
                patch.setenv(name, value)
        return closing(robot_config(*settings).open())


def begin(env):
    return env.reset([0], [Episode(env.spec.suite, 0, "train", 0)])


def at_rest(env):
    """The state, once the arm has had a second of its own ticks, however long a busy machine takes over them."""
    stamps = set()
    until(lambda: stamps.add(env.client.status().state.stamp) or len(stamps) > 30)
    return env.client.status().state


def check_a_short_episode(env):
    first = begin(env)
    assert all(frames.std() > 5 for frames in first.images.values())
    seen, actions = first, np.tile([0, 0.3, 0, 0, 0, 0, 1.0], (1, 2, 1))
    while seen.state["gripper_pos"][0, 0] < 0.9 or (seen.state["eef_pos"] - first.state["eef_pos"])[0, 1] < 0.02:
        step = env.step([0], actions)
        seen = step.observation
        assert env.client.status().mode is Mode.RUNNING and not (step.terminated[0] or step.truncated[0])
    np.testing.assert_allclose(seen.state["eef_pos"][0, ::2], first.state["eef_pos"][0, ::2], atol=0.02)
    env.client.bridge.tell("rest")


def check_recovery(env, reports_guiding):
    env.client.arm()
    env.scene.ask("fail", "reflex")
    until(lambda: env.client.status().mode is Mode.REFLEX)
    env.scene.ask("guide", [0, 0.03, 0.03])
    guided = env.scene.ask("tool")
    if reports_guiding:  # no hand moves the arm and says "recover" between two states
        until(lambda: np.allclose(env.client.status().state.pose[:3], guided, atol=0.002))
    env.client.arm()
    at_rest(env)
    np.testing.assert_allclose(env.scene.ask("tool"), guided, atol=0.003)


@pytest.mark.slow
class TestThroughEachDriver:
    """They share a rehearsal, which takes seconds to start."""

    @pytest.fixture(scope="class", params=[pytest.param(1, marks=ros1), pytest.param(2, marks=ros2)])
    @staticmethod
    def number(request):
        return request.param

    @pytest.fixture(scope="class")
    @staticmethod
    def env(number):
        stiffness = {1: "1000", 2: "[300,1000,300]"}[number]  # the laws' own are 2000 and 400 N/m
        with rehearsal(number, f"robot.compliance.task.translation={stiffness}") as opened:
            yield opened

    def test_a_push_is_measured_and_the_virtual_arm_yields_by_the_stiffness_that_was_set(self, env):
        begin(env)
        before = at_rest(env)
        env.scene.ask("push", [0, 9, 0])  # more than the joints' friction can hold
        pushed = at_rest(env)
        env.scene.ask("push", [0, 0, 0])
        np.testing.assert_allclose(pushed.force - before.force, [0, 9, 0], atol=1)
        assert pushed.pose[1] - before.pose[1] == pytest.approx(9 / 1000, abs=0.003)

    def test_a_short_episode_moves_the_virtual_arm(self, env):
        check_a_short_episode(env)

    def test_after_a_reflex_the_virtual_arm_stays_where_it_was_guided(self, env, number):
        check_recovery(env, reports_guiding=number == 1)


@ros2
@pytest.mark.slow
def test_a_short_episode_needs_no_franka_msgs():
    with rehearsal(2, franka_msgs=False) as env:
        check_a_short_episode(env)


@ros2
@pytest.mark.slow
def test_after_a_reflex_that_freezes_the_state_the_virtual_arm_stays_where_it_was_guided():
    with rehearsal(2, "robot.scene.reflex_report=frozen") as env:
        check_recovery(env, reports_guiding=False)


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
            robot_config("robot=franka_ros1", "robot.instruction=lift", "robot.connect_s=0.5", DRY).open()


@pytest.mark.oldest
@pytest.mark.parametrize("name", ["franka_ros1", "franka_ros2", "virtual_ros1"])
def test_a_python_3_8_without_ros_gets_as_far_as_saying_so(name, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    instruction = ["robot.instruction=lift", DRY] * name.startswith("franka")
    with pytest.raises(InputError, match=r"cannot import ROS.*setup.bash"):
        robot_config(f"robot={name}", f"robot.python={OLDEST_PYTHON}", *instruction).open()


@pytest.mark.oldest
def test_every_module_imports_under_python_3_8():
    package = ROOT / "real_robot" / "vla_rl_robot"
    modules = [f"{path.parent.name}.{path.stem}" for path in package.glob("ros*/[a-z]*.py")]
    modules += ["virtual_franka.relay", "virtual_franka.ros_nodes", "direct", "virtual"]
    ros = "actionlib actionlib_msgs.msg action_msgs.msg genpy.dynamic geometry_msgs.msg sensor_msgs.msg std_msgs.msg"
    ros += " rosgraph rospy rclpy.action rclpy.duration rclpy.exceptions rclpy.executors rclpy.qos rclpy.signals"
    ros += " rclpy.callback_groups rclpy.serialization rclpy.task rclpy.time rclpy.validate_full_topic_name"
    script = (
        "import sys, unittest.mock\n"
        f"for name in {ros.split()}: sys.modules[name] = sys.modules[name.split('.')[0]] = unittest.mock.Mock()\n"
        f"for name in {['bridge', *modules]}: __import__('vla_rl_robot.' + name)"
    )
    subprocess.run([OLDEST_PYTHON, "-B", "-c", script], env={"PYTHONPATH": f"{ROOT}:{package.parent}"}, check=True)

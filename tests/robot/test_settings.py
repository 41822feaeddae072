import re
from dataclasses import asdict, fields
from pathlib import Path

import pytest
import yaml

import vla_rl
from tests.robot.lockstep import robot_config
from vla_rl.commands.deploy import DeploySettings
from vla_rl.config.recipes import options
from vla_rl.config.settings import load_settings, to_values
from vla_rl.contracts import InputError
from vla_rl_robot.config import FrankaConfig

REAL = "robot=franka_ros1", "robot.instruction=put the red cube on the yellow mat", "robot.image_size=64"
CAMERAS = "robot.cameras.scene=/a", "robot.cameras.wrist=/b"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["robot.safety.max_forse=3"], "Did you mean 'robot.safety.max_force'"),
        (["robot.safety=3"], "robot.safety.NAME=VALUE"),
        (["robot.safety.box_low=0.3"], "a list such as"),
        (["robot.safety.box_low=[0.3,a,0]"], r"box_low\[1\] is 'a'"),
        (["robot.safety.box_low=[0.3,0]"], "three finite numbers"),
        (["robot.safety.translation_speed=2"], "at most 1.7"),
        (["robot.safety.dry_run=maybe"], "true or false"),
        (["robot.action.mode=velocity"], "for cartesian actions"),
        (["robot.slowdown=4"], "policy_timeout.*at least 1.5 actions"),
        (["robot.gripper.force=100"], "at most 70"),
        (["robot.image_size=[64]"], "height,width"),
        (["robot.cameras.scene.upsidedown=true"], "Did you mean 'robot.cameras.scene.upside_down'"),
        (["robot.cameras.top.mirrored=true"], "names no source"),
        (["robot.reset.path=[0.9,0,0.2]"], "inside the box"),
        (["robot.reset.path=[0.5,0,0.2,0,0,0,1]"], "max_rotation"),
        (["robot.reset.path=home"], "a unit quaternion"),
        (["robot.scene.shift=vison"], "robot.scene.shift.*Did you mean 'vision'"),
        (["robot.scene.randomise=[colors]"], "robot.scene.randomise.*Did you mean 'colours'"),
        (["robot.anchor=plan"], "robot.anchor"),
        (["robot.gain=2"], "robot.anchor=step robot.pace.mode=clock"),
        (["robot.pace.mode=arm"], "robot.pace.mode"),
        (["robot=virtual_ros1", "robot.virtual=false", "robot.unattended=false"], "must not drive a real arm"),
        ([*REAL, "robot.unattended=true"], "a person must arm"),
        ([*REAL, "robot.scene.delay_s=0.1"], "robot.virtual=true"),
        ([*REAL, "robot.action.space=joint"], "franka_ros2 or franka_direct"),
        (["robot=franka_ros1"], "robot.instruction"),
    ],
)
def test_a_bad_setting_is_refused_by_name(arguments, message):
    with pytest.raises(InputError, match=message):
        robot_config(*arguments).spec()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*CAMERAS, "robot.action.rate_hz=15"], "action rate_hz is 10.0 for the policy and 15.0 for the robot"),
        ([*CAMERAS, "robot.action.metres_per_unit=0.01"], "action metres_per_unit"),  # a full step would be clipped
        ([*CAMERAS, "robot.action.mode=absolute"], "action mode is delta"),
        (CAMERAS[:1], "needs the camera 'wrist' and the robot has scene"),
        ([*CAMERAS, "robot.image_size=224"], "robot.image_size=64"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_before_the_robot_is_reached(
    arguments, message, tmp_path, monkeypatch
):
    monkeypatch.setattr(FrankaConfig, "open", lambda self: pytest.fail("opened"))
    with pytest.raises(InputError, match=message):
        vla_rl.deploy(*REAL, *arguments, f"run.dir={tmp_path / 'run'}")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("command", "arguments", "message"),
    [
        ("deploy", [], "Choose a robot: robot=franka_direct"),
        ("train", ["robot.gain=2"], "Choose a robot"),
        ("train", ["robot=virtual", "algo=ogpo", "robot.anchor=chunk"], "explores without robot.anchor=chunk"),
        ("train", ["robot=virtual", "algo=ppo"], "algo=residual, ogpo, dsrl or rlpd"),
        ("train", ["robot=virtual", "sim.suite=stack"], "Unknown key 'sim'"),
        ("train", ["robot=virtual", "robot.action.mode=absolute"], "delta or velocity"),
        ("collect", ["robot=virtual", "policy=mini", "data.path=x"], "`vla-rl deploy` records"),
        ("deploy", ["robot=virtual", "robot.python=/nowhere"], "neither a program"),
    ],
)
def test_a_command_that_cannot_work_on_a_robot_is_refused(command, arguments, message):
    with pytest.raises(InputError, match=message):
        getattr(vla_rl, command)(*arguments)


def test_a_recipe_and_the_command_line_each_change_one_limit_and_keep_the_rest(tmp_path):
    recipe = tmp_path / "my lab.yaml"
    recipe.write_text("defaults: [robot: virtual]\nrobot:\n  safety: {max_force: 1e1, joint_speed: 0.2}\n")
    safety = load_settings(DeploySettings, [f"recipe={recipe}", "robot.safety.joint_speed=0.3"]).robot.safety
    assert (safety.max_force, safety.joint_speed, safety.max_rotation) == (10, 0.3, 1.5)
    assert robot_config_of(recipe, "robot.safety={joint_speed: 0.3}").safety == safety


def robot_config_of(recipe, *arguments):
    return load_settings(DeploySettings, [f"recipe={recipe}", *arguments]).robot


def test_choosing_another_robot_never_drops_a_recipes_limits(tmp_path):
    recipe = tmp_path / "config.yaml"
    recipe.write_text("robot: {_target_: vla_rl_robot.ros1.FrankaRos1Config, safety: {max_force: 10}}")
    with pytest.raises(InputError, match=r"robot\.safety\.max_force would be dropped"):
        robot_config_of(recipe, "robot=franka_ros2")
    assert robot_config_of(recipe, "robot._target_=vla_rl_robot.ros2.FrankaRos2Config").safety.max_force == 10


def test_a_labs_recipe_can_be_rehearsed_as_it_is(tmp_path):
    recipe = tmp_path / "lab.yaml"
    recipe.write_text("defaults: [robot: franka_ros1]\nrobot: {instruction: wave, safety: {max_force: 10}}")
    config = robot_config_of(recipe, "robot.virtual=true")
    assert config.safety.max_force == 10 and "robot.instruction is not used" in config.spec().caveats[1]


@pytest.mark.parametrize("name", options("robot"))
def test_a_runs_stored_settings_give_the_same_robot(name, tmp_path):
    host = ["robot.host=127.0.0.1"] * (name == "franka_direct")
    settings = load_settings(DeploySettings, [f"robot={name}", "robot.reset.path=[0.5,0,0.3]", *host])
    (stored := tmp_path / "config.yaml").write_text(yaml.safe_dump(to_values(settings)))
    assert yaml.safe_dump(to_values(load_settings(DeploySettings, [f"recipe={stored}"]))) == stored.read_text()


def test_a_real_arm_is_slow_and_attended_by_default():
    config = robot_config("robot=franka_ros2")
    assert (config.safety.translation_speed, config.unattended, config.virtual) == (0.1, False, False)


def flattened(values, prefix=""):
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def test_the_manual_gives_every_shared_key_with_its_default():
    documented = {}
    for page, prefix in (("robot", "robot."), ("safety", "robot."), ("virtual_franka", "")):
        text = (Path(__file__).parents[2] / "docs" / f"{page}.md").read_text("utf-8").partition("## Keys")[2]
        rows = re.findall(rf"^\| `{prefix}([\w.]+)` \| `([^`]*)`", text.partition("\n## ")[0], re.M)
        documented |= {key if prefix else f"scene.{key}": yaml.safe_load(value) for key, value in rows}
    values = asdict(robot_config("robot=franka_ros1"))
    shared = dict(flattened({each.name: values[each.name] for each in fields(FrankaConfig)}))
    assert documented == yaml.safe_load(yaml.safe_dump(shared | {"python": None}))  # ROS 1 has its own

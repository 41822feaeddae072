import sys

import pytest

from tests.robot.lockstep import robot_config
from vla_rl.contracts import InputError
from vla_rl_robot.settings import TeleopConfig
from vla_rl_robot.teleop.inputs import open_inputs


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("device=joystick", "Choose from: spacemouse, gamepad"),
        ("axes=[0,1,2]", "six axes"),
        ("axes=[0,1,2,3,4,6]", "from 0 to 5"),
        ("scales=[1,1,1,1,1,-2]", "from -1 to 1"),
        ("dead_zone=1", "from 0 to 0.5"),
        ("buttons.stpo=a", "Did you mean 'stop'"),
        ("buttons.stop=3", "a button's name"),
    ],
)
def test_a_bad_value_is_refused_by_its_key(argument, message):
    with pytest.raises(InputError, match=rf"robot\.teleop\..*{message}"):
        robot_config("robot.teleop.device=gamepad", f"robot.teleop.{argument}")


@pytest.mark.parametrize("argument", ["axes=[1,0,2,null,null,5]", "dead_zone=0.2", "buttons.stop=a"])
def test_a_mapping_needs_a_device(argument):
    assert robot_config("robot.teleop.device=gamepad", f"robot.teleop.{argument}").teleop != TeleopConfig("gamepad")
    with pytest.raises(InputError, match="would have no effect"):
        robot_config(f"robot.teleop.{argument}")


@pytest.mark.parametrize(("device", "library"), [("gamepad", "pygame"), ("spacemouse", "pyspacemouse")])
def test_a_missing_library_names_the_extra(monkeypatch, device, library):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(InputError, match="'robot' extra"), open_inputs(TeleopConfig(device), pytest.fail, pytest.fail):
        pass

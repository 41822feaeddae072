"""Settings are refused by name."""

import math
from dataclasses import fields

import pytest

from vla_rl.contracts import InputError
from vla_rl_robot.safety import SafetyConfig


@pytest.mark.parametrize("name", [field.name for field in fields(SafetyConfig)])
def test_every_setting_refuses_nonsense(name):
    null = () if name in ("box_low", "box_high", "tool_offset", "tare") else (None,)
    for value in (math.nan, math.inf, -1.0, 0, *null, "false", (1.0, 2.0), (math.nan,) * 3):
        with pytest.raises(InputError, match=rf"robot\.safety\.{name}\b"):
            SafetyConfig(**{name: value})


@pytest.mark.parametrize(
    ("arm", "name", "most"),
    [
        ("panda", "translation_speed", 1.7),
        ("panda", "translation_acceleration", 13.0),
        ("panda", "rotation_jerk", 12500.0),
        ("panda", "joint_speed", 2.175),
        ("panda", "joint_acceleration", 7.5),
        ("fr3", "translation_acceleration", 9.0),
        ("fr3", "translation_jerk", 4500.0),
        ("fr3", "rotation_speed", 2.5),
        ("fr3", "rotation_acceleration", 17.0),
        ("fr3", "joint_speed", 2.62),
    ],
)
def test_a_limit_may_reach_the_arms_own_but_not_pass_it(arm, name, most):
    SafetyConfig(arm=arm, **{name: most})
    with pytest.raises(InputError, match=rf"robot\.safety\.{name} is .* at most {most}, the limit of the {arm}"):
        SafetyConfig(arm=arm, **{name: most * 1.001})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"box_low": (0.3, 0.4, 0.0)}, r"box_high .* on every axis"),
        ({"reference": (3.14, 0.0, 0.0, 0.0)}, "unit quaternion"),
        ({"max_rotation": 45}, "at most 3.0"),
        ({"translation_lead": 40}, "at most 0.2"),
        ({"translation_acceleration": 0.01}, "within a second"),
        ({"max_force": math.inf}, "waive_force_limit=true"),
        ({"arm": "fr4"}, "Did you mean 'fr3'"),
    ],
)
def test_a_refusal_says_what_is_expected(settings, message):
    with pytest.raises(InputError, match=message):
        SafetyConfig(**settings)

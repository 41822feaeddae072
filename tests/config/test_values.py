from dataclasses import dataclass, field
from typing import Any

import pytest

from vla_rl.config.text import RawValue
from vla_rl.config.values import build
from vla_rl.contracts import InputError


@dataclass
class Settings:
    kwargs: dict[str, Any] = field(default_factory=dict)
    state: dict[str, str] | None = None
    size: int = 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("3", 3),
        ("-3", -3),
        ("3.0", 3.0),
        ("1e-4", 1e-4),
        ("True", True),
        ("false", False),
        ("null", None),
        ("'3'", "3"),
        ("pose[3:7]:wxyz", "pose[3:7]:wxyz"),
        ("[1, 2e-3]", [1, 0.002]),
        ("{a: b}", {"a": "b"}),
    ],
)
def test_an_entry_of_a_table_is_read_by_its_look(text, expected):
    found = build(Settings, {"kwargs.x": RawValue(text)}, "sim.").kwargs["x"]
    assert (found, type(found)) == (expected, type(expected))


def test_entries_go_on_top_of_a_recipes_table_and_leave_the_recipe_as_it_was():
    recipe = {"physics": {"rate": 20, "gap": RawValue("1e-3")}, "robot": "panda"}
    values = {"kwargs.physics.rate": RawValue("10"), "kwargs": recipe, "state.a": RawValue("b")}
    assert build(Settings, values, "sim.") == Settings(
        {"physics": {"rate": 10, "gap": 0.001}, "robot": "panda"}, {"a": "b"}
    )
    assert recipe["physics"]["rate"] == 20


def test_null_empties_a_table_unless_it_may_be_null():
    assert build(Settings, {"kwargs": RawValue("null"), "state": RawValue("null")}, "sim.") == Settings({}, None)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("kwargs", "size=3", r"Set sim\.kwargs\.NAME=VALUE"),
        ("kwargs", "[a]", "must hold names and values"),
        ("kwargs", "{size:3}", "'size:3' without a value"),
        ("state", "{a: b[0:3]}", "not a valid table"),
        ("size.x", "3", r"Unknown key 'sim\.size\.x'"),
        ("kwargs.", "3", "Unknown key"),
    ],
)
def test_a_bad_table_is_named(name, text, message):
    with pytest.raises(InputError, match=message):
        build(Settings, {name: RawValue(text)}, "sim.")

import inspect
import math
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import vla_rl
from tests.toy_sims import LineConfig
from tests.toys import ToyConfig
from vla_rl import InputError
from vla_rl.commands import deploy, train
from vla_rl.commands.conform import ConformSettings
from vla_rl.commands.keywords import to_arguments
from vla_rl.config.settings import load_settings

TEXTS = [
    *("1.10", "010", "1e5", "null", "None", "true", "no", "~", ".inf", "???", "[a,b]", "{a: b}", "a=b", "a, b # c"),
    *("it's", '"quoted"', "'quoted'", " padded ", "two\nlines", "back\\slash\\", "größe 日本", "$HOME/x"),
    *("${seed}", "a/${oc.env:HOME}/'b'", "\\${seed}", "${"),
]


@dataclass
class AnyConfig(LineConfig):
    text: str | None = None
    texts: list[str] = field(default_factory=list)
    pair: tuple[int, float] = (0, 0.0)
    table: dict[str, Any] = field(default_factory=dict)


def sim(**keys):
    return load_settings(ConformSettings, to_arguments((), {"sim": (AnyConfig, keys)})).sim


@pytest.mark.parametrize("text", TEXTS)
def test_text_stays_exactly_that_text(text):
    found = sim(text=text, texts=[text], table={"key": text, "inner": {"list": [text]}}, **{"table.entry": text})
    assert (found.text, found.texts) == (text, [text])
    assert found.table == {"key": text, "inner": {"list": [text]}, "entry": text}
    assert sim(text=Path(text)).text == str(Path(text))


def test_numbers_keep_their_type_and_value_where_no_field_declares_one():
    table = {"int": 2**60 + 1, "float": 3.0, "small": 1e-30, "bool": True, "none": None, "inf": -math.inf, "text": ""}
    assert repr(sim(table=table).table) == repr(table)
    found = sim(table={"n": np.int64(3), "x": np.float32(0.5), "b": np.True_, "a": np.eye(1)}, pair=(1, np.float64(2)))
    assert repr(found.table) == repr({"n": 3, "x": 0.5, "b": True, "a": [[1.0]]}) and found.pair == (1, 2.0)
    assert sim(text=None).text is None and sim(tasks=range(1, 2)).spec().tasks[0].name == "again"


def test_keywords_mean_what_the_command_line_does_and_win_over_it(tmp_path):
    recipe = tmp_path / "it's mine.yaml"
    recipe.write_text("val: {every: 7}")
    keywords = {"recipe": recipe, "seed": 1, "algo": ("grpo", {"episodes": 64}), "sim": {"suite": "reach"}}
    typed = [f"recipe={recipe}", "seed=1", "algo=grpo", "algo.episodes=64", "sim.suite=reach"]
    values = train.load(to_arguments(["seed=5"], keywords | {"robot": None}))[1]
    assert values == train.load(typed)[1] and values["val"]["every"] == 7


def test_one_safety_limit_leaves_the_others_as_they_were():
    given = to_arguments((), {"robot": ("virtual", {"safety": {"dry_run": True}})})
    assert deploy.load(given)[1] == deploy.load(["robot=virtual", "robot.safety.dry_run=true"])[1]


def test_a_run_is_started_and_resumed_in_an_awkward_folder(tmp_path):
    folder = tmp_path / "a 'b', ${seed}"
    settings = {"sim": LineConfig, "policy": {"_target_": ToyConfig}, "eval": {"episodes": 2, "videos": 0}}
    first = vla_rl.eval(**settings, device="cpu", run={"dir": folder})
    assert first.dir == folder and vla_rl.eval(run={"dir": folder, "resume": True}).eval == first.eval


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        ((1,), {}, "not a key=value string"),
        ((), {"sed": 1}, "Did you mean 'seed'"),
        ((), {"sim": LineConfig()}, "not an instance"),
        ((), {"sim": type("Local", (LineConfig,), {})}, "top level"),
        ((), {"sim": {"suite": object()}}, "sim.suite holds <object"),
        ((), {"seed": math.nan}, "seed holds nan"),
    ],
)
def test_what_cannot_be_a_setting_is_refused(arguments, settings, message):
    with pytest.raises(InputError, match=message):
        vla_rl.eval(*arguments, **settings)


@pytest.mark.parametrize("command", vla_rl.COMMANDS)
def test_every_command_takes_keywords(command):
    function = getattr(vla_rl, command)
    assert list(inspect.signature(function).parameters) == ["arguments", "settings"] and function.__doc__


SCRIPT = """
from dataclasses import dataclass
import pytest, vla_rl
from tests.toy_sims import LineConfig
from tests.toys import ToyConfig

@dataclass
class MyLine(LineConfig):
    workers: int | None = None

@dataclass
class MyPolicy(ToyConfig):
    mean: float = 5.0

settings = {"policy": MyPolicy, "eval": {"episodes": 2, "videos": 0}, "device": "cpu"}
assert vla_rl.eval(sim=MyLine, run={"dir": "run"}, **settings).eval.success == 1
with pytest.raises(vla_rl.InputError, match="module of its own"):
    vla_rl.eval(sim=(MyLine, {"workers": 1}), **settings)
"""


@pytest.mark.slow
def test_a_script_without_a_main_guard_uses_its_own_classes(tmp_path):
    root = Path(__file__).parents[2]
    (tmp_path / "script.py").write_text(f"import sys; sys.path.insert(0, {str(root)!r})\n{SCRIPT}")
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True)

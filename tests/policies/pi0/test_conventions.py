"""`policy.conventions=`."""

import json
import re
from pathlib import Path

import pytest

from vla_rl.contracts import InputError
from vla_rl.policy.conventions import LIBERO, load_conventions


def test_the_manuals_example_is_the_libero_preset(tmp_path):
    manual = (Path(__file__).parents[3] / "docs" / "conventions.md").read_text(encoding="utf-8")
    (tmp_path / "robot.yaml").write_text(re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1])
    assert load_conventions(str(tmp_path / "robot.yaml")) == load_conventions("libero")


def test_a_json_file_is_read(tmp_path):
    (tmp_path / "robot.json").write_text(json.dumps(LIBERO.to_dict(), indent="\t"))
    assert load_conventions(str(tmp_path / "robot.json")) == LIBERO


def test_an_unknown_name_lists_the_presets():
    with pytest.raises(InputError, match=r"'libro'.*preset \(libero, droid\)"):
        load_conventions("libro")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cameras: [", "not valid YAML"),
        ("", "must hold keys and values"),
        ("{action: {hertz: 5}, cameras: {}}", "hertz"),
        ("{action: {}, cameras: {scene: {key: a, mirror: maybe}}}", "true or false"),
    ],
)
def test_a_wrong_file_is_refused(tmp_path, text, message):
    (tmp_path / "robot.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_conventions(str(tmp_path / "robot.yaml"))

import re
from dataclasses import asdict
from pathlib import Path

import pytest
import yaml

from vla_rl.commands.collect import CollectSettings
from vla_rl.commands.eval import EvalSettings
from vla_rl.commands.serve import ServeSettings
from vla_rl.commands.sft import SFTSettings
from vla_rl.config.recipes import options
from vla_rl.config.settings import load_settings, to_values
from vla_rl.training.settings import TrainSettings

DOCS = Path(__file__).parents[2] / "docs"
PAGE = "".join((DOCS / name).read_text(encoding="utf-8") for name in ("configuration.md", "cluster.md"))
DOCUMENTED = dict(re.findall(r"^\| `([\w.]+)` \| `([^`]*)` \|", PAGE, re.MULTILINE))
IN_WORDS = {
    "algo=grpo": "algo.normalise_length",
    "sampler=diffusion": "sampler.noise",
    "sampler=gaussian": "sampler.noise",
}


@pytest.mark.parametrize(
    ("command", "argument"),
    [
        *((TrainSettings, f"sampler={name}") for name in options("sampler")),
        (TrainSettings, "algo=grpo"),
        (TrainSettings, "runtime=ray"),
        (EvalSettings, "seed=0"),
        (ServeSettings, "seed=0"),
        (CollectSettings, "data.path=x"),
        (SFTSettings, "data.path=x"),
    ],
)
def test_the_manual_gives_every_key_with_its_default(command, argument):
    for section, values in to_values(load_settings(command, [argument])).items():
        keys = {f"{section}.{key}": v for key, v in values.items()} if isinstance(values, dict) else {section: values}
        for key in keys.keys() - {f"{section}._target_", "data.path", IN_WORDS.get(argument)}:
            assert yaml.safe_load(DOCUMENTED[key]) == keys[key], key


@pytest.mark.parametrize(("column", "algo"), list(enumerate(["residual", "dsrl", "rlpd", "ogpo"])))
def test_the_off_policy_table_gives_every_key_with_its_default(column, algo):
    """A dash says that the algorithm lacks the key."""
    documented = {}
    for key, cells in re.findall(r"^\| `algo\.(\w+)` \|(.*)", (DOCS / "off_policy.md").read_text("utf-8"), re.M):
        cell = cells.split("|")[column].strip(" `")
        documented |= {} if cell == "–" else {key: yaml.safe_load(cell)}
    assert documented == asdict(load_settings(TrainSettings, [f"algo={algo}"]).algo)

"""The environment that a saved policy was trained in, so that it can be opened again without naming one."""

from dataclasses import asdict
from pathlib import Path

from vla_rl.contracts import EnvSpec
from vla_rl.storage import damaged, read_json, write_json

TRAINED_IN = "vla_rl_env.json"


def write_trained_in(folder: Path, spec: EnvSpec) -> None:
    write_json(folder / TRAINED_IN, asdict(spec))


def read_trained_in(folder: Path) -> EnvSpec | None:
    if not (folder / TRAINED_IN).exists():
        return None
    try:
        return EnvSpec.from_dict(read_json(folder / TRAINED_IN))
    except (KeyError, TypeError, AttributeError) as error:
        raise damaged(folder / TRAINED_IN, error) from error

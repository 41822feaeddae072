"""The environment that a saved policy was trained in, and the start states that it has met."""

from dataclasses import asdict
from pathlib import Path

from vla_rl.contracts import EnvSpec, InputError
from vla_rl.policy.config import PolicyConfig
from vla_rl.policy.exposure import UNKNOWN, Exposure
from vla_rl.policy.folder import find_folder
from vla_rl.storage import damaged, read_json, write_json

TRAINED_IN = "vla_rl_env.json"

_EXPOSURE = "start_states"


def write_trained_in(folder: Path, spec: EnvSpec, exposure: Exposure = UNKNOWN) -> None:
    write_json(folder / TRAINED_IN, asdict(spec) | {_EXPOSURE: asdict(exposure)})


def read_trained_in(folder: Path) -> EnvSpec | None:
    """With it, a policy can be opened again without naming an environment."""
    if not (folder / TRAINED_IN).exists():
        return None
    values = read_json(folder / TRAINED_IN)
    try:
        return EnvSpec.from_dict({key: value for key, value in values.items() if key != _EXPOSURE})
    except (KeyError, TypeError, AttributeError) as error:
        raise damaged(folder / TRAINED_IN, error) from error


def read_exposure(config: PolicyConfig) -> Exposure:
    """Of a policy that has been loaded. Only our own checkpoints and random weights can say."""
    if config.path is None:
        return config._default_exposure()
    try:
        file = find_folder(config.path, files=[TRAINED_IN]) / TRAINED_IN
    except InputError:  # a user's own class may take any text as its path
        return UNKNOWN
    stored = read_json(file).get(_EXPOSURE) if file.exists() else None
    try:
        return UNKNOWN if stored is None else Exposure.from_dict(stored)
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(file, error) from error

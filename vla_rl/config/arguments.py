"""Parse a command's `key=value` arguments, and expand a sweep such as `-m seed=0,1,2` into jobs."""

import math
import re
from collections.abc import Sequence
from itertools import islice, product
from typing import Any

from vla_rl.config.text import RawValue
from vla_rl.contracts import InputError, unknown

GROUPS = ("algo", "sampler", "sim", "policy", "robot", "reward", "logger", "runtime")
TARGET = "_target_"
MAX_JOBS = 1000

_FUNCTION = re.compile(r"(range|choice)\(.*\)")
_TOKEN = re.compile(r"""(?<!\w)'[^']*'|(?<!\w)"[^"]*"|.""", re.DOTALL)


def by_key(arguments: Sequence[str]) -> dict[str, str]:
    """Return the text after `=` for each key. As in Hydra, a key that is typed again replaces its earlier value."""
    texts: dict[str, str] = {}
    for argument in arguments:
        key, equals, text = argument.lstrip("+").partition("=")
        if not equals or key.startswith("-"):
            name = key.lstrip("-")
            example = f"{name}={text or 'VALUE'}" if key.startswith("--") and name else "seed=1"
            raise InputError(
                f"'{argument}' is not of the form key=value, such as {example}. "
                "Put quotes around an argument that has spaces. See --help."
            )
        if key == "recipe" and texts.get(key, text) != text:
            raise InputError(f"recipe is given twice, as {texts[key]} and {text}. A command takes one.")
        if "." in key and (entry := next((other for other in texts if other.startswith(f"{key}.")), None)):
            raise InputError(f"{key} comes after {entry}, which it might replace. Put {key} first.")
        texts[key] = text
    return texts


def split_arguments(arguments: Sequence[str], sections: Sequence[str]) -> tuple[dict[str, str], dict[str, Any]]:
    """Return the choices by group, such as {"sim": "libero"}, and the other arguments' raw values by section."""
    choices: dict[str, str] = {}
    typed: dict[str, Any] = {}
    for key, text in by_key(arguments).items():
        section, _, name = key.partition(".")
        if section not in (*sections, "recipe") or (section == "recipe" and name):
            raise unknown("key", section if name else key, [*sections, "recipe"])
        if key in (*GROUPS, "recipe"):
            choices[key] = RawValue(text).content
        elif not name:
            typed[key] = RawValue(text)
        elif isinstance(typed.setdefault(section, {}), dict):
            typed[section][name] = RawValue(text).content if name == TARGET else RawValue(text)
    return choices, typed


def as_argument(key: str, text: object) -> str:
    """Return the argument that sets `key` to exactly this text, such as a path."""
    return f"{key}='{escaped(str(text))}'"


def escaped(text: str) -> str:
    """Return `text` escaped so that OmegaConf finds no interpolation in it."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def sweep(arguments: Sequence[str]) -> tuple[list[str], list[list[str]]]:
    """Return the arguments that all jobs share, and those of each job. The last key varies fastest."""
    choices = {key: _sweep_values(key, text) for key, text in by_key(arguments).items()}
    if math.prod(map(len, choices.values())) > MAX_JOBS:
        raise InputError(f"This sweep has more than {MAX_JOBS:,} jobs. Give fewer values.")
    shared = [f"{key}={texts[0]}" for key, texts in choices.items() if len(texts) == 1]
    varied = [[f"{key}={text}" for text in texts] for key, texts in choices.items() if len(texts) > 1]
    return shared, [list(job) for job in product(*varied)]


def _sweep_values(key: str, text: str) -> list[str]:
    if not _FUNCTION.fullmatch(text):
        return _split_at_commas(text)
    # Hydra is slow to import, and a mistyped key should be refused at once.
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    try:
        override = OverridesParser.create().parse_override(f"key={text}")
        found = list(islice(override.sweep_string_iterator(), MAX_JOBS + 1))
    except (HydraException, ValueError, RecursionError) as error:
        raise InputError(f"{key}={text} is not a sweep. Write it as {key}=a,b or {key}=range(0,3).") from error
    if not found:
        raise InputError(f"{key}={text} has no values.")
    return found


def _split_at_commas(text: str) -> list[str]:
    """Split outside brackets and quotes. Hydra's parser would change `010`, and refuses many paths."""
    parts, depth = [""], 0
    for token in _TOKEN.findall(text):
        if token in ("[", "{", "]", "}"):
            depth += 1 if token in "[{" else -1
        if token == "," and not depth:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts] if len(parts) > 1 else parts

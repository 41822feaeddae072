"""`-m seed=0,1,2 algo=ppo,grpo`: the arguments of one job for each combination."""

import math
import re
from collections.abc import Sequence
from itertools import islice, product

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from vla_rl.config.arguments import by_key
from vla_rl.contracts import InputError

MAX_JOBS = 1000

_FUNCTION = re.compile(r"(range|choice)\(.*\)")
_TOKEN = re.compile(r"""(?<!\w)'[^']*'|(?<!\w)"[^"]*"|.""", re.DOTALL)


def sweep(arguments: Sequence[str]) -> tuple[list[str], list[list[str]]]:
    """The arguments that all jobs share, and those of each job. The last key varies fastest."""
    choices = {key: _choices(key, text) for key, text in by_key(arguments).items()}
    if math.prod(map(len, choices.values())) > MAX_JOBS:
        raise InputError(f"This sweep has more than {MAX_JOBS:,} jobs. Give fewer values.")
    shared = [f"{key}={texts[0]}" for key, texts in choices.items() if len(texts) == 1]
    varied = [[f"{key}={text}" for text in texts] for key, texts in choices.items() if len(texts) > 1]
    return shared, [list(job) for job in product(*varied)]


def _choices(key: str, text: str) -> list[str]:
    if not _FUNCTION.fullmatch(text):
        return _split(text)
    try:
        override = OverridesParser.create().parse_override(f"key={text}")
        found = list(islice(override.sweep_string_iterator(), MAX_JOBS + 1))
    except (HydraException, ValueError, RecursionError) as error:
        raise InputError(f"{key}={text} is not a sweep. Write it as {key}=a,b or {key}=range(0,3).") from error
    if not found:
        raise InputError(f"{key}={text} has no values.")
    return found


def _split(text: str) -> list[str]:
    """At the commas outside brackets and quotes. Hydra's parser would retype `010`, and refuses many paths."""
    parts, depth = [""], 0
    for token in _TOKEN.findall(text):
        if token in ("[", "{", "]", "}"):
            depth += 1 if token in "[{" else -1
        if token == "," and not depth:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts] if len(parts) > 1 else parts

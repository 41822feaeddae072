"""What a command returns."""

from dataclasses import dataclass
from pathlib import Path

from vla_rl.evaluation.statistics import Score


@dataclass(frozen=True)
class Summary:
    """The main entries of `summary.json` in `dir`. A stage that the command does not have is None."""

    dir: Path
    wall_s: float
    env_steps: int = 0  # actions spent on learning, critic warm-up included
    before: Score | None = None
    after: Score | None = None
    eval: Score | None = None

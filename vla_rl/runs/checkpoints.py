"""State for resuming: one folder per iteration, of which the newest and the best are kept."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from vla_rl.contracts import InputError
from vla_rl.runs.member import Member
from vla_rl.storage import damaged, read_json, remove, replacing, write_json


@dataclass(frozen=True)
class Counters:
    base_hash: str  # of the policy that the run started from
    reward_hash: str | None = None  # of the classifier that rewards it
    iteration: int = 0  # how many are done
    env_steps: int = 0
    wall_s: float = 0.0
    start_val: float | None = None
    best_iteration: int = 0
    best_val: float | None = None
    exposure: dict[str, Any] | None = None  # the start states that the policy has met, in this run too
    before: dict[str, Any] | None = None  # the `hash`, `overlap` and `protocol` of the test before training


def saved_iterations(folder: Path) -> set[int]:
    return {int(path.name) for path in folder.glob("[0-9]*") if path.name.isdecimal()}


class Checkpoints:
    def __init__(self, folder: Path, member: Member) -> None:
        self._folder, self._member = folder, member

    def save(self, counters: Counters) -> None:
        """Older checkpoints go only once this one is whole."""
        with replacing(self._path(counters.iteration)) as aside:
            aside.mkdir()
            self._member.save(aside)
            write_json(aside / "counters.json", asdict(counters))
        for iteration in saved_iterations(self._folder) - {counters.iteration, counters.best_iteration}:
            remove(self._path(iteration))
        self._member.algorithm.checkpointed()

    def resume(self, start: Counters) -> Counters | None:
        """Load the newest checkpoint, if there is one. It must have had the same `start`."""
        if not (saved := saved_iterations(self._folder)):
            return None
        path = self._path(max(saved))
        try:
            counters = Counters(**read_json(path / "counters.json"))
        except TypeError as error:
            raise damaged(path / "counters.json", error) from error
        if counters.base_hash != start.base_hash:
            label = self._member.policy.label
            raise InputError(
                f"{path} was trained from other starting weights or conventions than {label} has now. "
                "Give policy.path= the checkpoint that the run started from."
            )
        if counters.reward_hash != start.reward_hash:
            raise InputError(f"{path} was trained with another reward. Give reward.path= as when the run started.")
        self.load_weights(counters.best_iteration)  # find damage now, not when the run ends
        self.load_weights(counters.iteration)
        self._member.load_state(path)
        return counters

    def load_weights(self, iteration: int) -> None:
        self._member.load_weights(self._path(iteration))

    def _path(self, iteration: int) -> Path:
        return self._folder / f"{iteration:06d}"

"""The start states that a policy was trained or validated on, and whether an evaluation repeats them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vla_rl.contracts import SPLITS, EnvSpec, Episode

Place = tuple[str, int, str]  # suite, task, split
TrainingOverlap = tuple[str, list[str]]  # the verdict (none, some or unknown), and caveats for the last two

_ON_TEST_STATES = "official test states"
_SOME = (
    "The policy has learnt from, or was chosen on, start states that are evaluated here ({}), so success is not "
    "a held-out score."
)
_UNRECORDED = (
    "Not all the start states that the policy has learnt from are on record, so some of those evaluated here may be "
    "among them."
)
UNSEEDED_STARTS = "Start states here do not follow from an episode's number, so some may repeat those of training."


@dataclass(frozen=True)
class SeenStartStates:
    """The lowest episode index seen of each task and split. That suffices, since evaluation starts at index 0."""

    met: tuple[tuple[str, int, str, int], ...] = ()  # suite, task, split, lowest index
    unrecorded: tuple[str, ...] = ()  # the splits in which it may have seen more than is recorded

    def __or__(self, other: "SeenStartStates") -> "SeenStartStates":
        lowest = {(suite, task, split): index for suite, task, split, index in sorted(self.met + other.met)[::-1]}
        unrecorded = tuple(split for split in SPLITS if split in self.unrecorded + other.unrecorded)
        return SeenStartStates(tuple(sorted((*place, index) for place, index in lowest.items())), unrecorded)

    @classmethod
    def of(cls, spec: EnvSpec, episodes: Iterable[Episode | None]) -> "SeenStartStates":
        """Return the start states of `episodes` played in `spec`. None stands for an episode of unknown start."""
        found = list(episodes)
        met = tuple(
            (*_place(spec, each), 0 if _trains_on_test_state(spec, each) else each.index) for each in found if each
        )
        return cls() | cls(met, SPLITS if None in found else ())

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "SeenStartStates":
        """The inverse of `dataclasses.asdict`, through JSON."""
        met = tuple((str(suite), int(task), str(split), int(index)) for suite, task, split, index in values["met"])
        return cls(met, tuple(values["unrecorded"]))

    def overlap(self, plans: Iterable[tuple[EnvSpec, Sequence[Episode]]]) -> TrainingOverlap:
        """Return whether the planned episodes repeat any of these, as far as their indices tell, with caveats."""
        lowest = {(suite, task, split): index for suite, task, split, index in self.met}
        shared: dict[tuple[str, str], bool] = {}
        doubts: list[str] = []
        for spec, episodes in plans:
            places = {_place(spec, each): each.index for each in sorted(episodes, key=lambda each: each.index)}
            shared |= {(place[0], place[2]): True for place, last in places.items() if lowest.get(place, 2**63) <= last}
            if any(split in self.unrecorded for _, _, split in places):
                doubts.append(_UNRECORDED)
            if spec.group == "robot" or "start_states" in spec.protocol:
                doubts.append(UNSEEDED_STARTS)
        if shared:
            return "some", [_SOME.format(", ".join(f"{split} of {suite}" for suite, split in shared))]
        return "unknown" if doubts else "none", list(dict.fromkeys(doubts))


UNKNOWN = SeenStartStates(unrecorded=SPLITS)


def _trains_on_test_state(spec: EnvSpec, episode: Episode) -> bool:
    return episode.split == "train" and spec.protocol.get("train_states") == _ON_TEST_STATES


def _place(spec: EnvSpec, episode: Episode) -> Place:
    return episode.suite, episode.task, "test" if _trains_on_test_state(spec, episode) else episode.split

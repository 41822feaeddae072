"""Who plays each train episode, and the return to the base when exploring does clearly worse than it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from statistics import median_low

import numpy as np
import torch
from torch import Tensor

from vla_rl.algorithms.off_policy.agent import ActorNetwork
from vla_rl.algorithms.off_policy.replay import Experience, Replay
from vla_rl.evaluation.statistics import wilson_interval

_FALLS = np.array([1 / 3, 1 / 20])  # that the test looks for, as factors on the odds of success
_ALARM = 200.0


class Role(IntEnum):
    BASE = 0  # alone, which measures it
    ACTOR = 1
    SEARCH = 2  # a residual's base, with an affine term that is drawn for the episode
    NOISE = 3  # a residual's base with noise in each step, from which the critics learn what a correction does


@dataclass(frozen=True)
class Assignment:
    """How one episode is played."""

    role: Role = Role.ACTOR
    noise: float = 1.0  # a factor on the noise of each step
    affine: tuple[float, ...] = ()  # a residual's


@dataclass(frozen=True)
class Directive:
    """What the guard tells the learner."""

    returns: int = 0  # to the base, so far. Each starts the actor afresh.
    holds_actor: bool = False
    bounds: tuple[float, ...] = ()  # a residual's


def has_fallen(base: Sequence[bool], explored: Sequence[bool], tolerated: float = 0.8) -> bool:
    """The Shiryaev-Roberts test that success has dropped, at some episode, clearly below the base's.

    That is below `tolerated` times the odds at the lower end of the base's interval. It may be asked after every
    episode: while the true rate is above that, a false alarm takes `_ALARM` episodes or more on average (Pollak, 1985).
    """
    lower = wilson_interval(float(np.mean(base)), len(base))[0] if base else 0.0
    if not lower:
        return False
    odds = tolerated * lower / (1 - lower)
    least, fallen = odds / (1 + odds), odds * _FALLS / (1 + odds * _FALLS)
    evidence = np.full(len(_FALLS), -np.inf)  # logarithms
    for success in explored:
        evidence = np.logaddexp(0, evidence) + np.log(fallen / least if success else (1 - fallen) / (1 - least))
    return bool(np.logaddexp.reduce(evidence) > np.log(_ALARM * len(_FALLS)))


class Guard:
    """Measures the base policy, and returns to it when the actor does clearly worse. It lives in the acting process.

    It compares wins. A win is a success without a person's help. Where rewards are dense and the base's first episodes
    hold no success, a win is instead an episode that earns more than their median.
    """

    def __init__(self, network: ActorNetwork, base_episodes: int) -> None:
        self._network, self._base_episodes = network, base_episodes
        self._roles: list[int] = []  # of every episode of the run, as is the next
        self._successes: list[bool] = []
        self._earned: list[float] = []  # empty if success is the only reward
        self._returns: list[int] = []  # how many episodes had been played at each

    @property
    def episodes(self) -> int:
        return len(self._roles)

    @property
    def returns(self) -> int:
        return len(self._returns)

    @property
    def has_searched(self) -> bool:
        return Role.SEARCH in self._roles

    def assign(self, rng: np.random.Generator) -> Assignment:
        """Return how the next episode is played."""
        return Assignment(Role.ACTOR if self._network.trained and not self._measuring else Role.BASE)

    def record(self, episode: Experience) -> None:
        """Note an episode. They must come in the order of their numbers."""
        self._roles.append(Role.ACTOR if episode.role is None else episode.role)
        self._successes.append(episode.unaided)
        if episode.rewards is not None:
            self._earned.append(-np.inf if episode.intervened.any() else episode.earned)

    def catch_up(self, replay: Replay, stop: int) -> Directive:
        """Record and review the stored episodes before number `stop`. Returns what the learner is to do."""
        if self.episodes < stop:
            for number in range(self.episodes, stop):
                self.record(Experience.read(replay.path(number)))
            self.review()
            self.deploy()
        return self.directive()

    def review(self) -> None:
        """Draw conclusions from what has been recorded."""
        if has_fallen(self._of_base(), self._since_return(Role.ACTOR)):
            self._returns.append(self.episodes)

    def deploy(self) -> None:
        """Write into the network how it acts when it is not exploring."""

    def describe_change(self) -> str | None:
        """What the network adds to the base, if a sentence can say it."""
        return None

    def directive(self) -> Directive:
        return Directive(self.returns, self._measuring)

    def metrics(self) -> dict[str, float]:
        base = [success for role, success in zip(self._roles, self._successes, strict=True) if role == Role.BASE]
        return {"base_success": float(np.mean(base)), "returns_to_base": self.returns} if base else {}

    def state_dict(self) -> dict[str, Tensor]:
        lists = {"roles": self._roles, "successes": self._successes, "returns": self._returns}
        state = {name: torch.tensor(values, dtype=torch.long) for name, values in lists.items()}
        if self._earned:
            state["earned"] = torch.tensor(self._earned, dtype=torch.float64)
        return state

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._roles, self._returns = state["roles"].tolist(), state["returns"].tolist()
        self._successes = state["successes"].bool().tolist()
        self._earned = state["earned"].tolist() if "earned" in state else []

    @property
    def _measuring(self) -> bool:
        """Whether the base is still to play alone, as it does at the start and after each return."""
        return len(self._since_return(Role.BASE)) < self._base_episodes

    def _wins(self) -> list[bool]:
        if not self._earned or any(self._successes[: self._base_episodes]):
            return self._successes
        median = median_low(self._earned[: self._base_episodes])
        return [earned > median for earned in self._earned]

    def _of_base(self) -> list[bool]:
        return [won for role, won in zip(self._roles, self._wins(), strict=True) if role == Role.BASE]

    def _since_return(self, *roles: Role) -> list[bool]:
        first = self._returns[-1] if self._returns else 0
        episodes = zip(self._roles[first:], self._wins()[first:], strict=True)
        return [won for role, won in episodes if role in roles]

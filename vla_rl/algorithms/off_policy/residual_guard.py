"""A residual's guard: measure the base, search for an affine term, try the actor, and deploy what beats the base."""

from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from vla_rl.algorithms.off_policy.agent import ActorNetwork
from vla_rl.algorithms.off_policy.config import ResidualConfig
from vla_rl.algorithms.off_policy.corrections import Corrections, bounds_for, squared_motion
from vla_rl.algorithms.off_policy.guard import Assignment, Directive, Guard, Role, has_fallen
from vla_rl.algorithms.off_policy.replay import Experience
from vla_rl.algorithms.off_policy.search import LIMIT, SuccessModel
from vla_rl.contracts import EnvSpec
from vla_rl.evaluation.statistics import LEVEL, chance_of_fall

# After its first episodes, the base plays as many again in each round, up to a share, and ever fewer once it has 36.
_CONTROL_ROUND, _CONTROL_SHARE, _CONTROL_EPISODES = 96, 1 / 6, 36
_NOISE_EPISODES = 32  # come between the search and the actor
_EXPLORING_CAUTION = 0.5  # standard deviations
# Success is sharply peaked in an offset, so it is soon found. Exploring it as widely for ever would cost episodes.
_WIDE_EPISODES, _LATER_OFFSETS = 96, 0.4
_FITTED_EPISODES = 1000  # the latest
_WINDOWS = (32, 128)  # of the actor's latest episodes: a large gain shows in the first, and a small one in the second
_EXPLORING_COST = 0.5  # the factor on the odds of success that random exploration may cost
_QUIETER, _QUIETEST = 0.6, 0.25  # factors on all exploration: for each time that it has cost more, and in all


class ResidualGuard(Guard):
    """If the run `validates`, `val` episodes judge the actor, so it need not beat the base in `train` episodes."""

    def __init__(
        self, network: ActorNetwork, config: ResidualConfig, spec: EnvSpec, corrections: Corrections, validates: bool
    ) -> None:
        super().__init__(network, config.base_episodes)
        self._config, self._spec, self._corrections, self._validates = config, spec, corrections, validates
        self._points: list[list[float]] = []  # each episode's affine term
        self._motion, self._steps = np.zeros(spec.action.size), 0  # sums over the base's first episodes
        self._quietings = 0
        self._conclude()

    def assign(self, rng: np.random.Generator) -> Assignment:
        none, noise = (0.0,) * self._corrections.size, max(_QUIETER**self._quietings, _QUIETEST)
        share = min(self._base_episodes / _CONTROL_ROUND, _CONTROL_SHARE)
        control = share * min(_CONTROL_EPISODES / max(len(self._of_base()), 1), 1.0)
        if self._measuring or rng.random() < control:
            return Assignment(Role.BASE, 0.0, none)
        # The search keeps half of the episodes while the actor is behind it.
        if not self._searching and (not self._config.search_episodes or self._actor_leads() or rng.random() < 0.5):
            return Assignment(Role.ACTOR if self._network.trained else Role.NOISE, noise, none)
        spread = noise * self._model.spread()
        if self._roles.count(Role.SEARCH) >= _WIDE_EPISODES:
            spread[: self._corrections.offsets] *= _LATER_OFFSETS
        if not self._config.search_gains:
            spread[self._corrections.offsets :] = 0
        point = self._centre + spread * rng.standard_normal(len(spread))
        return Assignment(Role.SEARCH, 0.0, tuple(point.clip(-LIMIT, LIMIT).tolist()))

    def record(self, episode: Experience) -> None:
        # The bounds are the units of the affine term and of the critics' input, so they are measured only once.
        if self.episodes < self._base_episodes:
            squares = squared_motion(self._spec.action, episode.seen.base.double().numpy())
            self._motion, self._steps = self._motion + squares.sum(axis=0), self._steps + len(squares)
        super().record(episode)
        given = episode.affine
        self._points.append([0.0] * self._corrections.size if given is None else given.tolist())

    def review(self) -> None:
        super().review()
        if has_fallen(self._of_base(), self._since_return(Role.SEARCH, Role.NOISE), _EXPLORING_COST):
            self._returns.append(self.episodes)
            self._quietings += 1
        self._conclude()

    def deploy(self) -> None:
        network, worthy = self._network, self._actor_leads() and self._actor_beats_base()
        if self._validates:
            worthy = self._actor_leads() or not self._proven.any()
        enabled = worthy and bool(network.trained) and not self._holding
        network.get_buffer("enabled").fill_(enabled)
        network.get_buffer("affine").copy_(torch.from_numpy(np.zeros_like(self._proven) if enabled else self._proven))
        network.get_buffer("bounds").copy_(torch.tensor(self._bounds))

    def describe_change(self) -> str | None:
        affine, bounds = self._network.get_buffer("affine"), self._network.get_buffer("bounds")
        if not affine.any():
            return None
        offsets, gains, dampings = (each[0].cpu().numpy() for each in self._corrections.terms(affine[None]))
        terms = {"an offset": offsets * bounds.cpu().numpy() * self._spec.action.scale[1]}
        if gains.any() or dampings.any():
            terms |= {"a gain": 1 + gains, "a damping": dampings}
        listed = [f"{name} of {(values.astype(float).round(3) + 0.0).tolist()}" for name, values in terms.items()]
        return f"The policy is the base with no network added. Each action, in its own units, gets {', '.join(listed)}."

    def directive(self) -> Directive:
        return Directive(self.returns, self._holding, tuple(self._bounds))

    def metrics(self) -> dict[str, float]:
        offsets, gains, dampings = self._corrections.terms(self._network.get_buffer("affine")[None])
        return super().metrics() | {
            "bound": max(self._bounds),
            "affine_offset": offsets.abs().max().item(),
            "affine_gain": 1 + gains[0, gains.abs().argmax()].item(),
            "affine_damping": dampings[0, dampings.abs().argmax()].item(),
            "actor_deployed": self._network.get_buffer("enabled").float().item(),
        }

    def state(self) -> dict[str, Tensor]:
        points = np.array(self._points).reshape(self.episodes, self._corrections.size)
        own = {"points": points, "motion": self._motion, "steps": self._steps, "quietings": self._quietings}
        return super().state() | {name: torch.tensor(values) for name, values in own.items()}

    def load_state(self, state: dict[str, Tensor]) -> None:
        super().load_state(state)
        self._points, self._steps = state["points"].tolist(), int(state["steps"])
        self._motion, self._quietings = state["motion"].numpy().copy(), int(state["quietings"])
        self._conclude()

    @property
    def _searching(self) -> bool:
        return self._measuring or len(self._since_return(Role.SEARCH)) < self._config.search_episodes

    @property
    def _holding(self) -> bool:
        return self._searching or len(self._since_return(Role.NOISE, Role.ACTOR)) < _NOISE_EPISODES

    def _conclude(self) -> None:
        self._bounds = bounds_for(self._config, self._spec, self._motion / self._steps if self._steps else None)
        chosen = np.flatnonzero(np.isin(self._roles, (Role.BASE, Role.SEARCH)))[-_FITTED_EPISODES:]
        points = np.array(self._points).reshape(self.episodes, self._corrections.size)[chosen]
        self._model = SuccessModel.fit(points, np.array(self._successes, float)[chosen])
        self._centre, self._proven = self._model.best(_EXPLORING_CAUTION), self._model.proven(self._config.search_proof)

    def _actor_leads(self) -> bool:
        """Whether its latest episodes are at least as good as the proven affine term, or the base if there is none."""
        latest = self._since_return(Role.ACTOR)[-_WINDOWS[0] :]
        return not latest or fmean(latest) >= self._model.success(self._proven)

    def _actor_beats_base(self) -> bool:
        base, played = self._of_base(), self._since_return(Role.ACTOR)
        windows = [played[-size:] for size in _WINDOWS] if played else []
        chances = (chance_of_fall(fmean(each), len(each), fmean(base), len(base)) for each in windows)
        return any(chance < LEVEL / len(_WINDOWS) for chance in chances)

"""A residual's guard: measure the base, search for an affine term, try the actor, and deploy what beats the base."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from vla_rl.algorithms.off_policy.agent import ActorNetwork
from vla_rl.algorithms.off_policy.guard import Assignment, Directive, Guard, Role, has_fallen
from vla_rl.algorithms.off_policy.replay import Experience
from vla_rl.contracts import ActionPart, ActionSpec, EnvSpec, require
from vla_rl.evaluation.statistics import LEVEL, chance_of_fall

if TYPE_CHECKING:
    from vla_rl.algorithms.off_policy.residual import Corrections, ResidualConfig

LIMIT = 4.0  # on each number of an affine term
_GRID = np.linspace(-LIMIT, LIMIT, 81)
_SWEEPS, _NEWTON_STEPS = 3, 12
# With fewer episodes than this, a proof takes more deviations, as in O'Brien and Fleming's boundary: a gain that
# seems certain so early is a large one, and so is the step that chance would have led to.
_EARLY_EPISODES = 80
_SPREADS = (0.5, 1.5)
# Priors. The curvature's says that a large change is likelier to do harm than good.
_LEVEL_STD, _SLOPE_STD = 2.5, 1.0
_CURVATURE, _CURVATURE_STD, _LEAST_CURVATURE = 0.2, 0.2, 0.05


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


_WIDEST, _WIDEST_ROTATION = 0.3, 0.1  # of the bounds that are measured


_NARROWEST = 0.02  # as a share of the widest, for a coordinate that the base never moves


_TARGET_STEPS = 3.0  # an offset to a target does not add up, so it may be as large as several steps of the base


@dataclass(frozen=True)
class SuccessModel:
    """A Bayesian search for a few numbers that hold for a whole episode, from whether each episode succeeded.

        logit P(success) = a + Σ_i (w_i·x_i − h_i·x_i²)

    The numbers x are in units of the deviation with which they are first explored, and x = 0 is the base policy. The
    posterior is Laplace's approximation (Bishop, 2006, section 4.5).
    """

    mean: np.ndarray  # [1 + 2P]: a, w and h
    covariance: np.ndarray
    episodes: int

    @classmethod
    def fit(cls, points: np.ndarray, successes: np.ndarray) -> SuccessModel:
        """Fit it to N episodes, which were played at `points` `[N, P]`."""
        size, features = points.shape[1], _features(points)
        prior = np.array([0.0] * (1 + size) + [_CURVATURE] * size)
        precision = np.diag(np.array([_LEVEL_STD] + [_SLOPE_STD] * size + [_CURVATURE_STD] * size) ** -2.0)

        def cost(weights: np.ndarray) -> float:
            logits, change = features @ weights, weights - prior
            return float((np.logaddexp(0, logits) - successes * logits).sum() + change @ precision @ change / 2)

        mean = prior
        for _ in range(_NEWTON_STEPS):
            chances = _sigmoid(features @ mean)
            hessian = precision + features.T @ (features * (chances * (1 - chances))[:, None])
            step = np.linalg.solve(hessian, features.T @ (successes - chances) - precision @ (mean - prior))
            mean = min((mean + step / 2**halvings for halvings in range(6)), key=cost)
        mean[1 + size :] = mean[1 + size :].clip(min=_LEAST_CURVATURE)
        return cls(mean, np.linalg.inv(hessian), len(points))

    def best(self, caution: float) -> np.ndarray:
        """The point `[P]` with the most gain over the base, less `caution` deviations of it. Zero if none has any."""
        point = np.zeros(len(self.mean) // 2)
        for index in list(range(len(point))) * _SWEEPS:
            candidates = np.tile(point, (len(_GRID), 1))
            candidates[:, index] = _GRID
            gains, spreads = self._gains(candidates)
            point = candidates[np.argmax(gains - caution * spreads)]
        return point

    def proven(self, deviations: float) -> np.ndarray:
        """A good point whose gain over the base exceeds so many `deviations` of it, or else zero."""
        proof = deviations * np.sqrt(max(_EARLY_EPISODES / max(self.episodes, 1), 1.0))
        for caution in (1.0, proof):
            gain, spread = self._gains((point := self.best(caution))[None])
            if gain[0] > proof * spread[0]:
                return point
        return np.zeros_like(point)

    def spread(self) -> np.ndarray:
        """`[P]`: deviations to explore with, which cost about the same success along each number."""
        return np.sqrt(_CURVATURE / self.mean[1 + len(self.mean) // 2 :]).clip(*_SPREADS)

    def success(self, point: np.ndarray) -> float:
        """Return the success rate that it expects at `point`."""
        return float(_sigmoid(_features(point[None]) @ self.mean)[0])

    def _gains(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the deviation `[N]` of each point's logit, less the base's."""
        changes = _features(points)[:, 1:]
        return changes @ self.mean[1:], np.sqrt(((changes @ self.covariance[1:, 1:]) * changes).sum(axis=1))


def _features(points: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(points)), points, -(points**2)])


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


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

    def state_dict(self) -> dict[str, Tensor]:
        points = np.array(self._points).reshape(self.episodes, self._corrections.size)
        own = {"points": points, "motion": self._motion, "steps": self._steps, "quietings": self._quietings}
        return super().state_dict() | {name: torch.tensor(values) for name, values in own.items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        super().load_state_dict(state)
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
        self._model = SuccessModel.fit(points, np.array(self._wins(), float)[chosen])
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


def _given_bounds(config: ResidualConfig, spec: EnvSpec) -> list[float | None]:
    """Return the bound that the settings give each coordinate, or None where it is to be measured."""
    action = spec.action
    if config.bounds is not None:
        require(len(config.bounds) == action.size, "algo.bounds", config.bounds, f"{action.size} numbers: one for each")
        return [float(each) for each in config.bounds]
    by_kind = {"rotation": config.rotation_bound, "gripper": config.gripper_bound}
    # Joints with the default `gripper_*` keys may end in a joint, for which a gripper's bound is too wide.
    unstated = (action.gripper_close, action.gripper_open) == (ActionSpec.gripper_close, ActionSpec.gripper_open)
    if unstated and action.space == "joint" and not {"finger_pos", "gripper_pos"} & spec.state.keys():
        del by_kind["gripper"]
    return [by_kind.get(part.kind, config.bound) for part in action.coordinates]


def bounds_for(config: ResidualConfig, spec: EnvSpec, motion: np.ndarray | None = None) -> list[float]:
    """Return each coordinate's bound, given the mean `[D]` of `squared_motion`, or else the widest it can become."""
    bounds, parts = [], spec.action.coordinates
    for index, (part, given) in enumerate(zip(parts, _given_bounds(config, spec), strict=True)):
        widest = _WIDEST_ROTATION if part.kind == "rotation" else _WIDEST
        if given is not None or motion is None:
            bounds.append(widest if given is None else given)
            continue
        # An error of position may lie in any direction, also in one in which the task needs little motion.
        shared = [place for place, each in enumerate(parts) if each is part] if part.kind == "position" else [index]
        reach = config.motion_bound * np.sqrt(motion[shared].mean()) * (_TARGET_STEPS if is_target(part) else 1.0)
        bounds.append(float(np.clip(reach, _NARROWEST * widest, widest)))
    return bounds


def is_target(part: ActionPart) -> bool:
    return part.mode == "absolute"


def squared_motion(action: ActionSpec, proposed: np.ndarray) -> np.ndarray:
    """Return `[T, D]`: how far the base's T + 1 actions lie from rest or, for a target, from the one before."""
    targets = [is_target(part) for part in action.coordinates]
    return np.where(targets, np.diff(proposed, axis=0), proposed[:-1] - rest_action(action)) ** 2


def rest_action(action: ActionSpec) -> np.ndarray:
    middle, half = action.scale
    return -middle / half

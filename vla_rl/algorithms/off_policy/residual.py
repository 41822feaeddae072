"""Residual RL (ResFiT; Ankile et al., 2025): TD3 on a bounded correction to each action of a frozen policy.

Actions here are normalised, so that each bounded range runs from -1 to 1.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl.algorithms.base import MAX_ACTIONS, Algorithm, Setup, StateDict
from vla_rl.algorithms.off_policy.agent import (
    DEPLOYED,
    ActorNetwork,
    AgentInput,
    AgentSpec,
    Circumstances,
    EncodedObservation,
    FrozenPolicy,
    OffPolicyAgent,
)
from vla_rl.algorithms.off_policy.algorithm import OffPolicy, load_base, new_agent
from vla_rl.algorithms.off_policy.config import MAX_SAMPLES, OffPolicyConfig
from vla_rl.algorithms.off_policy.guard import Directive
from vla_rl.algorithms.off_policy.learner import ActorCritic
from vla_rl.algorithms.off_policy.replay import Transitions
from vla_rl.algorithms.off_policy.residual_guard import LIMIT, ResidualGuard, bounds_for, rest_action
from vla_rl.contracts import ActionPart, ActionSpec, Conversion, Observation, bounded, require
from vla_rl.contracts.errors import MAX_EPISODES
from vla_rl.policy import Agent, Memory
from vla_rl.sampling.deployment import SampledPolicy

_LOG_GAIN, _DAMPING = 0.25, 0.2  # per unit of an affine term


_CHEAP_PARAMETERS = 5_000_000  # a larger base is too slow to encode before every action
_TARGET_NOISE_LIMIT = 2.5  # standard deviations
_GAIN_PACE = 5.0  # Adam moves each number alike, and a gain is one number where the head has thousands
_PENALTY_GROWTH = 3.0  # with each return to the base
_SKILL_EPISODES = 64  # the latest


@dataclass
class ResidualConfig(OffPolicyConfig):
    """`algo=residual`."""

    base_episodes: int = bounded(16, ge=0, le=MAX_EPISODES)  # that measure the base; 0: nothing is compared with it
    search_episodes: int = bounded(192, ge=0, le=MAX_ACTIONS)  # that look for an affine term before the actor learns
    search_gains: bool = True  # whether that term has gains and dampings besides its offsets
    # The deviations by which its gain must show. More than for a single test, since it was chosen for its gain.
    search_proof: float = bounded(2.3, ge=1, le=6)
    critic_skill: float | None = bounded(3.0, ge=0, le=6)  # the z-score that the actor waits for; null: it does not

    # On each coordinate of the correction, as a share of half its range. null: follows the base's motion.
    bound: float | None = bounded(None, gt=0)
    rotation_bound: float | None = bounded(None, ge=0)
    gripper_bound: float = bounded(0.0, ge=0)
    bounds: Any = None  # a list with one for each coordinate, in place of the three above
    motion_bound: float = bounded(1.0, gt=0)  # a bound that follows the base's motion, as a multiple of its RMS
    drift_steps: float | None = bounded(3.0, gt=0)  # the bounds that corrections may add up to; null: any number
    rotation_drift_steps: float | None = bounded(12.0, gt=0)
    gain_bound: float = bounded(0.0, ge=0)  # on a learnt multiple of the base's action, which is part of the correction
    noise: float = bounded(0.4, ge=0)  # the deviation while exploring, as a share of the bound
    target_noise: float = bounded(0.1, ge=0)  # the same in the critic's target
    penalty: float = bounded(0.03, ge=0)  # on the correction's mean squared share of its bound, without the gain

    # The base's chunks among which the critics choose. null: as 1, and the result holds no critics.
    best_of: int | None = bounded(1, ge=1, le=MAX_SAMPLES)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bounds is not None:
            numbers = isinstance(self.bounds, list) and all(isinstance(each, int | float) for each in self.bounds)
            valid = numbers and any(self.bounds) and all(0 <= each <= 2 for each in self.bounds)
            require(valid, "algo.bounds", self.bounds, "a list of numbers from 0 to 2, not all of them 0")

    @classmethod
    def migrate(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        return super().migrate(stored) | {
            "base_episodes": 0,
            "best_of": None,
            "critic_skill": None,
            "drift_steps": None,
            "rotation_drift_steps": None,
        }

    def unused_keys(self) -> dict[str, str]:
        unused = super().unused_keys()
        if self.bounds is not None:
            replaced = "bound", "rotation_bound", "gripper_bound", "motion_bound"
            unused |= dict.fromkeys(replaced, "algo.bounds sets every bound")
        elif self.bound is not None and self.rotation_bound is not None:
            unused["motion_bound"] = "algo.bound and algo.rotation_bound are given"
        searching = "search_gains", "search_proof"
        if not self.base_episodes:
            unused |= dict.fromkeys((*searching, "search_episodes", "motion_bound"), "algo.base_episodes is 0")
        elif not self.search_episodes:
            unused |= dict.fromkeys(searching, "algo.search_episodes is 0")
        return unused

    def start(self, setup: Setup) -> Algorithm:
        bounds, base = bounds_for(self, setup.spec), load_base(setup)
        cheap = (
            isinstance(base.agent, SampledPolicy) and sum(map(torch.numel, base.agent.parameters())) < _CHEAP_PARAMETERS
        )
        acting = {key: getattr(self, key) for key in ("gain_bound", "drift_steps", "rotation_drift_steps")}
        acting |= {"guarded": self.base_episodes > 0, "best_of": self.best_of or 1}
        agent = new_agent(ResidualAgent, self, setup, base, frozen=cheap, bounds=bounds, **acting)
        assert isinstance(agent, ResidualAgent)
        agent.noise, guard, remark = self.noise, None, f"Corrections stay within ±{bounds}"
        if self.base_episodes:
            guard = ResidualGuard(agent.network, self, setup.spec, agent.corrections, setup.validates)
            if self.bounds is None and None in (self.bound, self.rotation_bound):
                remark += f", and within the base's own motion in its first {self.base_episodes} episodes"
        algorithm = OffPolicy(
            agent, ResidualTD3(self, agent.network, setup.seed, setup.sparse_reward), setup, f"{remark}.", guard
        )
        algorithm.deploys_only_gains = guard is not None and not setup.validates
        return algorithm


def _adds_up(part: ActionPart) -> bool:
    return part.kind in ("position", "rotation", "joints") and part.mode in ("delta", "target_delta", "velocity")


class Corrections:
    """The affine term turns the base's action b into (1 + g)·(b + c) − k·a, where a is the action before.

    Its P numbers are an offset c for each coordinate, and then a gain g and a damping k for each part that is a motion.
    The damping takes off motion that a lagging arm has still to make, as a Smith predictor does. Rotations and
    grippers have none of these.

    The gain applies to c too, so that c alone says where the arm comes to rest. Otherwise a gain would weaken the
    offsets that the search tries, and would seem to be good for that.
    """

    def __init__(
        self, action: ActionSpec, widest: list[float], drift_steps: float | None, rotation_drift_steps: float | None
    ) -> None:
        parts = action.coordinates
        free = np.array([part.kind not in ("rotation", "gripper") for part in parts]) & (np.array(widest) > 0)
        gains = [free & [each is part for each in parts] for part in action.layout if _adds_up(part)]
        self._offsets = torch.eye(action.size)[free]
        self._gains = torch.tensor(np.array([each for each in gains if each.any()]).reshape(-1, action.size)).float()
        self.offsets = len(self._offsets)
        self.size = len(self._offsets) + 2 * len(self._gains)
        self.rest = torch.tensor(rest_action(action)).float()
        steps = [rotation_drift_steps if part.kind == "rotation" else drift_steps for part in parts]
        self._steps = torch.tensor(
            [each if each and _adds_up(part) else torch.inf for each, part in zip(steps, parts, strict=True)]
        )
        self._steered = torch.tensor([part.kind != "rotation" for part in parts])

    def terms(self, affine: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each coordinate's c, as a share of its bound, its g and its k. All are `[B, D]`."""
        offsets, gains, dampings = affine.split([len(self._offsets), len(self._gains), len(self._gains)], dim=1)
        parts = self._gains.to(affine)
        return (
            offsets @ self._offsets.to(affine) / LIMIT,
            (_LOG_GAIN * gains @ parts).expm1(),
            _DAMPING * dampings @ parts,
        )

    def affine_term(self, proposed: Tensor, previous: Tensor, affine: Tensor, bounds: Tensor) -> Tensor:
        (offsets, gains, dampings), rest = self.terms(affine), self.rest.to(proposed)
        return (1 + gains) * bounds * offsets + gains * (proposed - rest) - dampings * (previous - rest)

    def limited(self, correction: Tensor, proposed: Tensor, drift: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
        """Return what may be executed of `correction`, and the `drift` after it. All but `bounds` are `[B, D]`.

        The drift is the sum of an episode's corrections. A base that moves a position or a joint is steering it, and
        makes up for a correction as for any disturbance, so its motion is taken off the drift. Many policies hardly
        look at the tool's orientation, so nothing is taken off that of a rotation.
        """
        correction = correction.clamp(-bounds, bounds)
        steering = (proposed - self.rest.to(proposed)).abs() * self._steered.to(proposed)
        drift = drift.sign() * (drift.abs() - steering).clamp(min=0)
        most = (self._steps.to(bounds) * bounds).where(bounds > 0, 0.0)
        correction = correction.clamp((-most - drift).clamp(max=0), (most - drift).clamp(min=0))
        return correction, drift + correction


def gains(network: ActorNetwork) -> Tensor:
    """Return `[D]`: the learnt fraction by which each coordinate of the base's action is enlarged."""
    return network.get_buffer("gain_bound") * (_GAIN_PACE * network.head.get_parameter("gain")).tanh()


def shares(network: ActorNetwork, features: Tensor, base: Tensor) -> tuple[Tensor, Tensor]:
    """Return the correction `[B, D]` as a share of the bounds, and what it would be without the gains."""
    outputs, bounds = network.head(features), network.get_buffer("bounds")
    own = outputs.tanh()
    if not hasattr(network.head, "gain"):
        return own, own
    return (outputs + gains(network) * base / bounds.where(bounds > 0, torch.inf)).tanh(), own


def combine(network: ActorNetwork, base: Tensor, share: Tensor) -> Tensor:
    return (base + network.get_buffer("bounds") * share.clamp(-1, 1)).clamp(*network.get_buffer("limits"))


def as_share(network: ActorNetwork, action: Tensor, base: Tensor) -> Tensor:
    """Return an action as the critics take it: a share of the bounds, which makes a small correction a large input."""
    bounds = network.get_buffer("bounds")
    return (action - base) / bounds.where(bounds > 0, 1.0)


class _Queue(deque[np.ndarray]):
    """The base's actions that are still to come in an episode."""

    past: tuple[Tensor, Tensor] | None = None  # the last action, and what the corrections have added up to

    def copy(self) -> "_Queue":
        copied = _Queue(self)
        copied.past = self.past
        return copied


class ResidualAgent(OffPolicyAgent):
    """action = clip(base + bounds·share), where the network or an affine term gives the share in [-1, 1].

    Choices, bounds and the base's part of an observation are normalised, so that each bounded range runs from -1 to 1.
    """

    algorithm = "residual"
    queues_actions = True
    noise = 0.0  # while exploring

    def __init__(self, agent_spec: AgentSpec, base: FrozenPolicy) -> None:
        action = agent_spec.conventions.action
        super().__init__(agent_spec, base, choices=action.size, outputs=action.size, base_size=action.size)
        middle, half = action.scale
        self._to_env = Conversion(tuple(range(action.size)), tuple(half.tolist()), tuple(middle.tolist()))
        self._from_env = self._to_env.inverse
        buffers = {"bounds": agent_spec.acting["bounds"], "limits": self._from_env(np.stack(action.limits))}
        if gain_bound := agent_spec.acting.get("gain_bound"):
            # Enlarging a target would move it away from an arbitrary origin.
            targets = [part.mode == "absolute" and not action.rescaled for part in action.coordinates]
            buffers["gain_bound"] = np.where(targets, 0.0, gain_bound)
            self.network.head.register_parameter("gain", nn.Parameter(torch.zeros(action.size)))
        drift_steps = map(agent_spec.acting.get, ("drift_steps", "rotation_drift_steps"))
        self.corrections = Corrections(action, agent_spec.acting["bounds"], *drift_steps)
        self._guarded = bool(agent_spec.acting.get("guarded"))  # whether a guard decides these, and so they are stored
        decided = {"bounds": buffers.pop("bounds"), "affine": np.zeros(self.corrections.size)}
        for name, values in (buffers | decided).items():
            stored = self._guarded and name in decided
            self.network.register_buffer(name, torch.tensor(values).float(), persistent=stored)
        self.network.register_buffer("enabled", torch.tensor(not self._guarded), persistent=self._guarded)
        self.choose_among(agent_spec.acting.get("best_of", 1))
        self._ask = self.base.act  # a method, so that an agent which stands in for the base is no submodule

    @torch.no_grad()
    def observe(
        self, observation: Observation, memories: Sequence[Memory], known: Circumstances = DEPLOYED
    ) -> AgentInput:
        """Takes the next of the base's actions, which is asked for a chunk only when it has none left."""
        given = super().observe(observation, memories)
        queues = [each.kept.setdefault(self, _Queue()) for each in memories]
        if empty := [row for row, queue in enumerate(queues) if not queue]:
            theirs = [memories[row] for row in empty]
            if self.best_of > 1:
                chunks = self._best_chunks(given, observation, empty, theirs, known.by_actor)
            elif given.context is None:
                chunks = self._ask(observation.take(empty), theirs)
            else:
                chunks = self.open_base.act_on(given.context[torch.tensor(empty)], theirs)
            for row, chunk in zip(empty, chunks, strict=True):
                queues[row].extend(chunk)
        base = self._normalised(np.stack([queue.popleft() for queue in queues]))
        return replace(given, encoded=replace(given.encoded, base=base), queues=queues, affine=known.affine)

    def _normalised(self, actions: np.ndarray) -> Tensor:
        base = torch.from_numpy(self._from_env(actions.astype(np.float32))).to(self.device)
        # Clipping would hide an infinite action from the environment, which refuses it.
        return base.where(base.isinf(), base.clamp(*self.network.get_buffer("limits")))

    def _best_chunks(
        self,
        given: AgentInput,
        observation: Observation,
        rows: list[int],
        memories: Sequence[Memory],
        by_actor: Tensor | None,
    ) -> np.ndarray:
        """Return for each of `rows` the base's chunk whose first action, once corrected, the critics value most.

        Where the actor does not play, it is the first sample, so that the guard measures and keeps the plain base. All
        are drawn even then, so that a robot's first check of the speed holds for the whole run.
        """
        network, base, index = self.network, self.open_base, torch.tensor(rows)
        context = base.look(observation.take(rows)) if given.context is None else given.context[index]
        samples, values = [base.act_on(context, memories) for _ in range(self.best_of)], []
        for chunks in samples:
            encoded = replace(given.encoded[index], base=self._normalised(chunks[:, 0]))
            share = as_share(network, self.choose(encoded, None), encoded.base)
            values.append(network.critics(network.encoder(encoded), share).mean(dim=0))
        chooses = network.trained & (network.get_buffer("enabled") if by_actor is None else by_actor[index])
        best = torch.stack(values).argmax(dim=0).where(chooses, 0)
        return np.stack(samples)[best.cpu().numpy(), np.arange(len(rows))]

    def choose(self, encoded: EncodedObservation, noise: Tensor | None, by_actor: Tensor | None = None) -> Tensor:
        share, _ = shares(self.network, self.network.encoder(encoded), encoded.base)
        share = share.where(self.network.get_buffer("enabled") if by_actor is None else by_actor[:, None], 0.0)
        return combine(self.network, encoded.base, share if noise is None else share + self.noise * noise)

    def execute(self, given: AgentInput, choice: Tensor) -> np.ndarray:
        base, bounds = given.encoded.base, self.network.get_buffer("bounds")
        previous, drift = self._past(given.queues)
        if self._guarded:
            affine = self.network.get_buffer("affine")[None] if given.affine is None else given.affine
            choice = choice + self.corrections.affine_term(base, previous, affine, bounds)
            choice = choice.clamp(*self.network.get_buffer("limits"))
        correction, drift = self.corrections.limited(choice - base, base, drift, bounds)
        action = choice.where(correction == choice - base, base + correction)  # adding it back would round
        for row, queue in enumerate(given.queues):
            queue.past = action[row], drift[row]
        return self._to_env(action[:, None].cpu().numpy())

    def _past(self, queues: Sequence[_Queue]) -> tuple[Tensor, Tensor]:
        rest = self.corrections.rest.to(self.device)
        actions, drifts = zip(*(each.past or (rest, torch.zeros_like(rest)) for each in queues), strict=True)
        return torch.stack(actions), torch.stack(drifts)

    @property
    def changed(self) -> bool:
        return bool((super().changed and self.network.get_buffer("enabled")) or self.network.get_buffer("affine").any())

    def as_choice(self, choice: Tensor, executed: Tensor) -> Tensor:
        return self._from_env(executed[:, 0])

    @contextmanager
    def offline(self) -> Iterator[None]:
        live, self._ask = self._ask, self.base.act
        try:
            yield
        finally:
            self._ask = live

    def running_ahead(self, wrap: Callable[[Agent], Agent]) -> Agent:
        """Only the base runs ahead, since a correction answers the present observation."""
        if not self.agent_spec.inputs.frozen and self.best_of == 1:
            self._ask = wrap(self.base).act
        return self


class ResidualTD3(ActorCritic):
    """TD3 with a penalty on the correction. The actor waits until the critics can tell good episodes from bad."""

    config: ResidualConfig

    def __init__(self, config: ResidualConfig, network: ActorNetwork, seed: int, sparse_reward: bool = True) -> None:
        super().__init__(config, network, seed, sparse_reward)
        if config.best_of is not None:
            network.critics = self.targets
        self._free = network.get_buffer("bounds") > 0
        self._skill = torch.zeros((0, 2))  # of episodes: the mean value that the critics gave, and the reward earned

    def follow(self, directive: Directive) -> None:
        super().follow(directive)
        self.network.get_buffer("bounds").copy_(torch.tensor(directive.bounds))

    def restart_actor(self) -> None:
        super().restart_actor()
        self._skill = self._skill[:0]

    @torch.no_grad()
    def test_critics(self, newest: Callable[[], Transitions], earned: float) -> None:
        if self.network.trained or self.config.critic_skill is None:
            return
        batch = newest().to(self.device)
        values = self.critics(self.network.encoder(batch.encoded), self.critic_action(batch.choice, batch.encoded))
        self._skill = torch.cat([self._skill, torch.tensor([[values.mean().item(), earned]])])[-_SKILL_EPISODES:]

    @property
    def critic_skill(self) -> float:
        """The z-score with which the critics rate the better of new episodes above the worse."""
        if len(self._skill) < 2:
            return 0.0
        return torch.corrcoef(self._skill.T)[0, 1].nan_to_num().item() * math.sqrt(len(self._skill) - 1)

    @property
    def actor_learns(self) -> bool:
        return super().actor_learns and not self._awaits_skill

    @property
    def _awaits_skill(self) -> bool:
        if self.config.critic_skill is None or self.network.trained:
            return False
        if self.has_demonstrations and len(self._skill) and not self._skill[:, 1].any():
            return False  # there is no success to lose, and only the actor can find the first
        return self.critic_skill < self.config.critic_skill

    def update(self, batch: Transitions, generator: torch.Generator) -> dict[str, float]:
        metrics = super().update(batch, generator)
        tested = self.config.critic_skill is not None and not self.network.trained
        return metrics | {"critic_skill": self.critic_skill} if tested else metrics

    def state_dict(self) -> StateDict:
        return super().state_dict() | {"skill": {"episodes": self._skill}}

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        if "skill" in state:
            self._skill = state["skill"]["episodes"].clone()

    def critic_action(self, choice: Tensor, encoded: EncodedObservation) -> Tensor:
        return as_share(self.network, choice, encoded.base)

    def next_action(self, features: Tensor, encoded: EncodedObservation, generator: torch.Generator) -> Tensor:
        share, _ = shares(self.network, features, encoded.base)
        noise = self.normal(share.shape, generator).clamp(-_TARGET_NOISE_LIMIT, _TARGET_NOISE_LIMIT)
        action = combine(self.network, encoded.base, share + self.config.target_noise * noise)
        return self.critic_action(action, encoded)

    def actor_loss(
        self, features: Tensor, encoded: EncodedObservation, generator: torch.Generator
    ) -> tuple[Tensor, dict[str, float]]:
        share, own = shares(self.network, features, encoded.base)
        values = self.critics(features, self.critic_action(combine(self.network, encoded.base, share), encoded))
        metrics = {"correction": share[:, self._free].square().mean().sqrt().item()}
        if self.config.gain_bound:
            metrics["gain"] = gains(self.network)[self._free].mean().item()
        penalty = self.config.penalty * _PENALTY_GROWTH**self.returns
        return penalty * own[:, self._free].square().mean() - values.mean(), metrics

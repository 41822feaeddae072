"""OGPO (arXiv 2605.03065): PPO on denoising chains that are sampled at replayed states, and scored by critics.

An iteration plays a few episodes, and then:

1. samples a group of chains at each of many replayed states,
2. trains the critics on replay,
3. takes PPO's clipped steps on those chains, with A = (Q − the group's mean Q) / the deviation of all of those.

Only the first and the last call the policy. The critics' targets need its next action, and take that from a small
proxy network, which learns to predict the samples from the features. So they need no contexts.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from vla_rl.algorithms.base import MAX_ACTIONS, Algorithm, Collected, Setup, StateDict
from vla_rl.algorithms.losses import clipped_policy_loss, kl_estimate
from vla_rl.algorithms.memory import LARGEST_MICRO_BATCH, Machine, measure_footprint, plan_passes
from vla_rl.algorithms.off_policy.agent import (
    DEPLOYED,
    AgentInput,
    AgentSpec,
    Circumstances,
    EncodedObservation,
    FrozenPolicy,
    OffPolicyAgent,
    from_features,
)
from vla_rl.algorithms.off_policy.algorithm import OffPolicy, load_base, new_agent
from vla_rl.algorithms.off_policy.config import MAX_SAMPLES, OffPolicyConfig
from vla_rl.algorithms.off_policy.demonstrations import free_disk
from vla_rl.algorithms.off_policy.learner import ActorCritic
from vla_rl.algorithms.off_policy.replay import ReplayBuffers
from vla_rl.algorithms.off_policy.window import ContextWindow
from vla_rl.algorithms.optimizer import PolicyOptimizer, not_finite
from vla_rl.contracts import Env, InputError, Observation, RunError, bounded, derive_seed, require
from vla_rl.contracts.errors import MAX_BATCH, MAX_GIB
from vla_rl.policy import Batch, Memory, Overlaps, concatenate, probe_observation, upload
from vla_rl.policy.memory import GIB
from vla_rl.rollout.collector import chunks_per_episode
from vla_rl.rollout.play import OnFinish
from vla_rl.sampling.base import Rngs, micro_batches
from vla_rl.sampling.branches import Branches, BranchingSampler
from vla_rl.sampling.deployment import SampledPolicy
from vla_rl.sampling.gaussian import draw_normal

CRITICS = "critics"
"""The folder within the policy's checkpoint that holds what choosing among its chunks needs."""

_HOST = torch.device("cpu")
_DEPLOYED_TIME_LEFT = 0.5  # a server does not know the step limit, nor always when an episode began
_HOST_RESERVE = 2 * GIB
_DUAL_CLIP, _MAX_GRAD_NORM = 3.0, 1.0  # of the policy
_CRITIC_BATCH = 1024  # groups
_SMALLEST_SPREAD = 1e-6  # of values within a group: less is rounding, and must not be scaled up to an advantage
_SMALLEST_SCALE = 1e-3  # of a part of the action that hardly varied during the warm-up, as a share of half its range
_HUBER_THRESHOLD = 0.1  # small, so that between an open and a closed gripper the proxy takes one, and not their mean


@dataclass
class OGPOConfig(OffPolicyConfig):
    """`algo=ogpo`. A step is a chunk."""

    runs_on_ranks: ClassVar[bool] = True
    explores_in_chunks: ClassVar[bool] = True
    unused_sampler_keys: ClassVar[tuple[str, ...]] = "stochastic", "tuned_steps"
    learning_rate_key: ClassVar[str | None] = "learning_rate"

    max_actions: int | None = 100_000
    episodes: int = 24
    encoder: Literal["frozen", "trained"] | None = "frozen"
    lookahead: bool = True
    critic_only_updates: int = 500
    update_ratio: float = 0.2
    critic_subset: int = 1
    value_head: Literal["hl_gauss", "scalar"] | None = "scalar"
    batch_size: int = 256
    gamma: float | None = 0.98
    n_step: int = 2
    target_rate: float = 0.05
    critic_learning_rate: float = 2e-3
    actor_learning_rate: float = 2e-3  # the proxy's

    best_of: int = bounded(8, ge=1, le=MAX_SAMPLES)  # chunks that are sampled while exploring
    groups_per_step: float = bounded(6.0, gt=0, le=1000)  # replayed states at which the policy learns, per step played
    group_size: int = bounded(8, ge=2, le=MAX_SAMPLES)
    branching_steps: int = bounded(4, ge=1)  # the last so many denoising steps, at which groups branch in turn
    minibatch: int = bounded(128, ge=1, le=MAX_BATCH)  # groups per step of the policy
    micro_batch: int | None = bounded(None, ge=1, le=MAX_BATCH)  # groups per pass; null: as the memory allows
    clip: float = bounded(0.3, gt=0)
    learning_rate: float = bounded(1e-4, gt=0)
    anneal_actions: int = bounded(100_000, ge=1, le=MAX_ACTIONS)  # apart from `max_actions`, so that a run can go on
    final_learning_rate_scale: float = bounded(0.3, ge=0, le=1)
    window_gib: float = bounded(16.0, gt=0, le=MAX_GIB)  # of contexts, on all ranks together

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.encoder == "frozen", "algo.encoder", self.encoder, "frozen: the critics read the policy's features"
        )
        require(self.group_size % 2 == 0, "algo.group_size", self.group_size, "even, since branches come in pairs")

    def unused_keys(self) -> dict[str, str]:
        unused = {"replay_on_disk": "replay holds no frames", "learner_timeout_s": "OGPO learns between episodes"}
        return super().unused_keys() | unused

    def endless_discount(self) -> float | None:
        return None

    def window_bytes(self) -> int:
        return int(self.window_gib * GIB)

    @classmethod
    def foreign_keys(cls, other: type) -> tuple[str, ...]:
        """Only what suits the policy's own weights carries over, such as its learning rate."""
        if issubclass(other, OGPOConfig):
            return ()
        return tuple(each.name for each in fields(cls) if each.name not in ("learning_rate", "micro_batch", "patience"))

    def start(self, setup: Setup) -> Algorithm:
        base = load_base(setup)
        if not isinstance(base.agent, SampledPolicy) or not isinstance(base.agent.sampler, BranchingSampler):
            raise InputError(
                "algo=ogpo trains a flow policy under sampler=flow_sde, or a diffusion policy under sampler=diffusion, "
                f"and {base.agent.label} with its sampler is neither. algo=residual takes any policy."
            )
        agent = new_agent(OGPOAgent, self, setup, base, frozen=True)
        assert isinstance(agent, OGPOAgent)
        agent.choose_among(self.best_of)
        return OGPO(agent, ProxyLearner(self, agent, setup), base.agent.sampler, setup)


class OGPOAgent(OffPolicyAgent):
    """The policy, with critics that choose among its chunks. A choice is a chunk, flattened."""

    algorithm = "ogpo"
    sees_time_left = True  # otherwise a policy that hovers near its goal is valued as one that reaches it
    progress = 0.0  # of the annealing of the sampler's noise

    def __init__(self, agent_spec: AgentSpec, base: FrozenPolicy) -> None:
        action, chunk = agent_spec.conventions.action, base.agent.chunk
        super().__init__(agent_spec, base, choices=chunk * action.size, outputs=chunk * action.size)
        self.chunk, self.label = chunk, self.base.label
        self.network.register_buffer("choice_mean", torch.zeros(self.choices))
        self.network.register_buffer("choice_scale", torch.ones(self.choices))

    def act(self, observation: Observation, memories: Sequence[Memory]) -> np.ndarray:
        return self.plan(observation, memories)[:, : self.chunk]

    @torch.no_grad()
    def plan(
        self, observation: Observation, memories: Sequence[Memory], overlaps: Overlaps | None = None
    ) -> np.ndarray:
        given, sampler = self.observe(observation, memories), self.open_base.sampler
        assert given.context is not None
        samples = sampler.act(given.context, [each.rng for each in memories for _ in range(self._samples)])
        best = self._best(given, samples.unflatten(0, (len(memories), -1)))
        return self.conversion(best[:, sampler.policy.lead :].cpu().numpy())

    @torch.no_grad()
    def observe(
        self, observation: Observation, memories: Sequence[Memory], known: Circumstances = DEPLOYED
    ) -> AgentInput:
        policy = self.open_base.policy
        parts = [policy.encode(part) for _, part in micro_batches(self.open_base.sampler, observation)]
        encoded = parts[0] if len(parts) == 1 else concatenate(parts)
        context = policy.condition(encoded)
        features = policy.features(context)
        time_left = torch.full_like(features[:, 0], _DEPLOYED_TIME_LEFT) if known.time_left is None else known.time_left
        return AgentInput(from_features(torch.column_stack([features, time_left])), context, kept=encoded)

    def explore(self, given: AgentInput, rngs: Rngs, noise_scales: Sequence[float], by_actor: Tensor | None) -> Tensor:
        """The samples branch at the last denoising step, so they cost no more passes of the head than one."""
        sampler, policy = self.open_base.sampler, self.open_base.policy
        assert given.context is not None and isinstance(sampler, BranchingSampler)
        x = draw_normal(policy, rngs, sampler.solver_draws)
        shape = self._samples, self.chunk, self.conventions.action.size
        draws = upload(torch.from_numpy(np.stack([rng.standard_normal(shape, np.float32) for rng in rngs])), x.device)
        _, samples = sampler.branch(given.context, sampler.steps - 1, x, draws, self.progress)
        return self._best(given, samples)[:, policy.executed].flatten(1)  # unclipped, since the environment checks it

    def choose(self, encoded: EncodedObservation, noise: Tensor | None, by_actor: Tensor | None = None) -> Tensor:
        """Return the proxy's guess of the policy's chunk. It never acts."""
        mean, scale = self._statistics
        return mean + scale * self.network.head(self.network.encoder(encoded))

    def execute(self, given: AgentInput, choice: Tensor) -> np.ndarray:
        return choice.view(len(choice), self.chunk, -1).cpu().numpy()

    def as_choice(self, choice: Tensor, executed: Tensor) -> Tensor:
        return self.conventions.action.clip(executed).flatten(1)

    def to_env(self, actions: Tensor, context: Batch) -> Tensor:
        """Convert groups of the head's actions `[B, G, H, W]` to the environment's `[B, G, H, D]`."""
        return torch.stack([self.open_base.policy.to_env(each, context) for each in actions.unbind(1)], dim=1)

    def as_choices(self, actions: Tensor) -> Tensor:
        """Convert groups of the environment's actions `[B, G, H, D]` to `[B, G, choices]`."""
        return self.conventions.action.clip(actions[:, :, self.open_base.policy.executed]).flatten(2)

    def values(self, features: Tensor, choices: Tensor) -> Tensor:
        """Return the critics' mean value `[B, G]` of `choices` `[B, G, choices]`, at the policy's `features`."""
        states = self.network.encoder(from_features(features)).repeat_interleave(choices.shape[1], dim=0)
        return (
            self.network.critics(states, self.standardised(choices.flatten(0, 1))).mean(dim=0).view(choices.shape[:2])
        )

    def standardised(self, choice: Tensor) -> Tensor:
        mean, scale = self._statistics
        return (choice - mean) / scale

    @torch.no_grad()
    def fit_choices(self, choices: Tensor) -> None:
        """Give each part of the action one scale, so that a coordinate which hardly moves stays small beside others."""
        action, (mean, scale) = self.conventions.action, self._statistics
        parts, least = action.coordinates, _SMALLEST_SCALE * torch.tensor(action.scale[1]).float()
        variances = choices.view(-1, len(parts)).var(dim=0, correction=0)
        scales = [variances[[each is part for each in parts]].mean().sqrt() for part in parts]
        mean.copy_(choices.mean(dim=0))
        scale.copy_(torch.stack(scales).clamp(min=least).repeat(self.chunk))

    def save(self, folder: Path) -> None:
        self.base.save(folder)
        (folder / CRITICS).mkdir()
        self._save_network(folder / CRITICS)

    @property
    def _statistics(self) -> tuple[Tensor, Tensor]:
        return self.network.get_buffer("choice_mean"), self.network.get_buffer("choice_scale")

    @property
    def _samples(self) -> int:
        return self.best_of if self.network.trained else 1  # untrained critics choose nothing

    def _best(self, given: AgentInput, samples: Tensor) -> Tensor:
        """Return the environment's actions `[B, H, D]` for the best of each row's `samples` `[B, G, H, W]`."""
        assert given.context is not None
        actions = self.to_env(samples, given.context)
        if actions.shape[1] == 1:
            return actions[:, 0]
        values = self.values(given.encoded.vector, self.as_choices(actions))
        return actions[torch.arange(len(values), device=values.device), values.argmax(dim=1)]


class ProxyLearner(ActorCritic):
    """Trains the critics, and as their actor a proxy of the policy, on its latest `samples`."""

    config: OGPOConfig
    actor_metric = "proxy_loss"
    samples: tuple[Tensor, ...] = ()  # the policy's features [N, F], and a choice [N, choices] that it made at each

    def __init__(self, config: OGPOConfig, agent: OGPOAgent, setup: Setup) -> None:
        super().__init__(config, agent.network, setup.seed, setup.sparse_reward)
        self._agent, self.network.critics = agent, self.targets

    def fit(self, buffers: ReplayBuffers) -> None:
        super().fit(buffers)
        self._agent.fit_choices(buffers.numbers()[2])

    @property
    def actor_learns(self) -> bool:
        return bool(self.samples)

    def critic_action(self, choice: Tensor, encoded: EncodedObservation) -> Tensor:
        return self._agent.standardised(choice)

    def next_action(self, features: Tensor, encoded: EncodedObservation, generator: torch.Generator) -> Tensor:
        return self.network.head(features)

    def actor_loss(
        self, features: Tensor, encoded: EncodedObservation, generator: torch.Generator
    ) -> tuple[Tensor, dict[str, float]]:
        rows = torch.randint(len(self.samples[0]), (len(features),), generator=generator)
        states, choices = (upload(each[rows], self.device) for each in self.samples)
        guesses, choices = map(self._agent.standardised, (self._agent.choose(from_features(states), None), choices))
        return functional.smooth_l1_loss(guesses, choices, beta=_HUBER_THRESHOLD), {}


@dataclass(frozen=True)
class _Groups(Batch):
    """N groups of G chains, on the host."""

    number: Tensor  # [N]: among the iteration's groups on all ranks
    place: Tensor  # [N, 3]: of its state in the window
    features: Tensor  # [N, F]
    branches: Branches
    choices: Tensor  # [N, G, choices]: what the chains end in


class _Scoring(nn.Module):
    """All that is trained, behind the one `forward` that DDP and FSDP need."""

    def __init__(self, sampler: BranchingSampler) -> None:
        super().__init__()
        self.sampler, self.policy = sampler, sampler.policy

    def forward(self, encoded: Batch, branches: Branches, progress: float) -> tuple[Tensor]:
        return (self.sampler.score_branches(self.policy.condition(encoded), branches, progress),)


class OGPO(OffPolicy):
    """Its result is the policy itself, which is evaluated without choosing by the critics.

    Every rank trains the critics on the same batches, and the ranks share the groups.
    """

    config: OGPOConfig
    actor: OGPOAgent
    learner: ProxyLearner
    sharded_part: ClassVar[str | None] = "policy_optimizer"
    updates_while_acting = False  # a second process would need a second copy of the policy

    def __init__(self, agent: OGPOAgent, learner: ProxyLearner, sampler: BranchingSampler, setup: Setup) -> None:
        super().__init__(agent, learner, setup, "")
        self.sampler, self.policy, self.agent, self._ranks = sampler, sampler.policy, agent.base, setup.ranks
        with torch.no_grad():
            probe = sampler.policy.encode(probe_observation(setup.spec, 1, self.policy.history))
        self._context_bytes = max(probe.nbytes, 1)
        self._capacity = self.config.window_bytes() // self._context_bytes
        self.window = ContextWindow(self.buffers, probe.allocate(0), self._capacity, setup.ranks)
        example = partial(self._example_inputs, probe)
        self.optimizer = PolicyOptimizer(_Scoring(sampler), sampler.trainable(), setup.ranks, example, _MAX_GRAD_NORM)
        self.micro_batch = self.config.micro_batch or LARGEST_MICRO_BATCH  # until `prepare` has chosen one
        self._policy_steps = 0  # so far, with any that were skipped

    def prepare(self, env: Env) -> tuple[str, ...]:
        config, ranks, policy = self.config, self._ranks, self.sampler.policy
        size = measure_footprint(self.sampler, probe_observation(env.spec, 1, policy.history))
        if not policy.shares_contexts:
            size = replace(size, inference=max(config.best_of, config.group_size) * size.inference)
        size = replace(size, activations=max(size.activations, size.inference))  # sampling takes micro-batches too
        machine = Machine.of(policy.device).beside(env)
        machine = replace(machine, host=machine.host // ranks.on_node)
        self.sampler.acting_batch, self.micro_batch, learner = plan_passes(
            size, config.micro_batch, config.minibatch, env.slots, machine, ranks
        )
        return *super().prepare(env), self._require_room(machine.host - (0 if machine.gpu else learner))

    def chosen_sizes(self) -> dict[str, int]:
        return {"acting_batch": self.sampler.acting_batch or 0, "micro_batch": self.micro_batch}

    def collect(self, env: Env, iteration: int, on_finish: OnFinish) -> Collected:
        self.actor.progress = min(self._played / self.config.anneal_actions, 1.0)
        return super().collect(env, iteration, on_finish)

    def update(self, numbers: range, iteration: int) -> dict[str, float]:
        config, schedule = self.config, self.updater.schedule
        schedule.admit(numbers.stop)
        self.window.catch_up()
        due = math.ceil(config.groups_per_step * schedule.steps / config.minibatch) - self._policy_steps
        self._policy_steps, self.learner.samples = self._policy_steps + due, ()
        if len(set(self._ranks.all_gather(len(self.window)))) > 1:
            raise RunError(f"The learners read different episodes from {self._setup.replay}. Check its file system.")
        if not due or not len(self.window):
            return super().update(numbers, iteration)

        generator = torch.Generator().manual_seed(derive_seed("groups", self._setup.seed, iteration))
        own = self._sample(due * config.minibatch, generator)
        groups = concatenate([part for theirs in self._ranks.all_gather(own) for part in theirs])
        groups = groups[groups.number.argsort()]
        self.learner.samples = groups.features, groups.choices.mean(dim=1)
        metrics = super().update(numbers, iteration)
        advantages, spread = self._advantages(groups)
        metrics |= self._update_policy(groups, advantages)
        return metrics | {"advantage_spread": spread, "window_steps": len(self.window)}

    @torch.no_grad()
    def _sample(self, count: int, generator: torch.Generator) -> list[_Groups]:
        """Return this rank's share of `count` groups, and the chunks that their chains end in."""
        sampler, policy, window = self.sampler, self.sampler.policy, self.window
        places = window.draw(count, generator)
        noise = torch.randn(count, sampler.solver_draws, policy.horizon, policy.width, generator=generator)
        shape = self.config.group_size // 2, policy.chunk, policy.conventions.action.size
        draws = torch.randn(count, *shape, generator=generator)
        draws = torch.cat([draws, -draws], dim=1)  # opposite pairs cancel what is even in the noise
        own, parts = window.holds(places).nonzero()[:, 0], []
        steps = range(sampler.steps)[-self.config.branching_steps :]
        for turn, step in enumerate(steps):
            for rows in filter(len, own[own % len(steps) == turn].split(self.micro_batch)):
                context = policy.condition(window.contexts(places[rows]).to(policy.device))
                x, z = (upload(each[rows], policy.device) for each in (noise, draws))
                branches, ends = sampler.branch(context, step, x, z, self.actor.progress)
                choices = self.actor.as_choices(self.actor.to_env(ends, context))
                parts.append(_Groups(rows, places[rows], window.features(places[rows]), branches, choices).to(_HOST))
        return parts

    @torch.no_grad()
    def _advantages(self, groups: _Groups) -> tuple[Tensor, float]:
        """Return the advantages `[N, G]`, and the deviation of values within a group, by which they are divided."""
        parts = zip(groups.features.split(_CRITIC_BATCH), groups.choices.split(_CRITIC_BATCH), strict=True)
        values = torch.cat([self.actor.values(*(upload(x, self.actor.device) for x in part)) for part in parts]).cpu()
        advantages = values - values.mean(dim=1, keepdim=True)
        spread = float(advantages.std(correction=0))
        return advantages / (spread + _SMALLEST_SPREAD), spread

    def _update_policy(self, groups: _Groups, advantages: Tensor) -> dict[str, float]:
        """Take one clipped step for each `algo.minibatch` of the groups. Returns metrics."""
        config, optimizer, device = self.config, self.optimizer, self.policy.device
        rate = config.learning_rate * (1 - self.actor.progress * (1 - config.final_learning_rate_scale))
        clip = upload(torch.tensor(config.clip), device)
        minibatches = []
        for rows in groups.number.split(config.minibatch):
            own = rows[self.window.holds(groups.place[rows])]
            minibatches.append(own[groups.branches.step[own].argsort(stable=True)])

        def inputs(rows: Tensor) -> tuple[Batch, Branches, float]:
            return self.window.contexts(groups.place[rows]).to(device), groups.branches[rows], self.actor.progress

        def terms(rows: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            log_ratio = optimizer.forward(rows, inputs)[0] - upload(old_log_probs[rows], device)
            loss = clipped_policy_loss(log_ratio, upload(advantages[rows], device), clip, clip, _DUAL_CLIP)
            metrics = {"kl": kl_estimate(log_ratio), "clipped": log_ratio.expm1().abs() > clip}
            count = config.minibatch * config.group_size
            return loss.sum() / count, {name: each.sum() / count for name, each in metrics.items()}

        applied = []
        with optimizer.updating():
            # The learner's own scores are the old likelihoods, so the first ratio is 1 whatever rounding did.
            old_log_probs = torch.zeros_like(advantages)
            with torch.no_grad():
                for rows in optimizer.parallel.micro_batches(torch.cat(minibatches), self.micro_batch):
                    old_log_probs[rows] = optimizer.forward(rows, inputs)[0].cpu()
            for rows in minibatches:
                loss, metrics = optimizer.accumulate(rows, self.micro_batch, terms)
                if (norm := optimizer.step(loss, rate)) is not None:
                    applied.append(metrics | {"policy_loss": loss, "grad_norm": norm})
        if not applied:
            raise not_finite("policy")
        counts = {"policy_steps": len(applied), "skipped_steps": len(minibatches) - len(applied)}
        return {name: fmean(each[name] for each in applied) for name in applied[0]} | counts | {"learning_rate": rate}

    def warming_up(self, done: int) -> str | None:
        return None if self.actor.changed else "algo.warmup_actions"

    def weights(self) -> Mapping[str, Tensor]:
        """With the critics, so that the policy of any iteration is saved with its own."""
        return {**self.policy.learned(), **{f"{CRITICS}/{name}": each for name, each in self.actor.learned().items()}}

    def save_policy(self, folder: Path) -> None:
        self.actor.save(folder)

    def state_dict(self) -> StateDict:
        own = {"policy_optimizer": self.optimizer.state_dict(), "policy": {"steps": torch.tensor(self._policy_steps)}}
        return super().state_dict() | own

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        self.optimizer.load_state_dict(state["policy_optimizer"])
        self._policy_steps = int(state["policy"]["steps"])

    def on_checkpoint(self) -> None:
        super().on_checkpoint()
        self.window.prune()

    def _require_room(self, free_memory: float) -> str:
        """Refuse a window that is too small or too large. Returns a sentence on its size."""
        config, folder = self.config, self._setup.replay
        per_episode = chunks_per_episode(self._setup.spec, self.sampler.policy)
        least = 2 * per_episode
        expected = f"at least {least * self._context_bytes / GIB:.2g}, for the contexts of two episodes"
        require(self._capacity >= least, "algo.window_gib", config.window_gib, expected)
        steps = min(self._capacity, config.replay_steps, config.max_actions or MAX_ACTIONS)
        memory = steps * self._context_bytes
        disk = memory + 2 * config.episodes * per_episode * self._context_bytes  # the last two checkpoints' may differ
        rooms = {"memory": (memory, self._ranks.size * (free_memory - _HOST_RESERVE))}
        if not folder.exists():
            rooms["disk"] = disk, free_disk(folder)[1]
        for what, (needed, room) in rooms.items():
            if needed > room:
                raise InputError(
                    f"The window of contexts would take {needed / GIB:.1f} GiB of {what}, and about "
                    f"{max(room, 0) / GIB:.1f} GiB are left. Lower algo.window_gib."
                )
        return f"The contexts of up to {steps:,} recent states take {memory / 2**20:,.0f} MiB more of each."

    @torch.no_grad()
    def _example_inputs(self, encoded: Batch) -> tuple[Batch, Branches, float]:
        policy = self.sampler.policy
        x = torch.zeros(1, self.sampler.solver_draws, policy.horizon, policy.width, device=policy.device)
        draws = self.sampler.counted(x[:, :1]).expand(-1, self.config.group_size, -1, -1)
        return encoded, self.sampler.branch(policy.condition(encoded), 0, x, draws, 0.0)[0], 0.0

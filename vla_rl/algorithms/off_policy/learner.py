"""Learning from replay: one actor-critic update, and how many updates the episodes have earned."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from vla_rl.algorithms.base import StateDict
from vla_rl.algorithms.losses import HLGauss
from vla_rl.algorithms.off_policy.agent import ActorNetwork, EncodedObservation, seeded
from vla_rl.algorithms.off_policy.config import OffPolicyConfig
from vla_rl.algorithms.off_policy.critics import Critics
from vla_rl.algorithms.off_policy.guard import Directive, Guard
from vla_rl.algorithms.off_policy.replay import ReplayBuffers, Transitions, takeover_cost
from vla_rl.algorithms.optimizer import GuardedAdam, not_finite
from vla_rl.contracts import derive_seed


def random_shift(frames: Tensor, pixels: int, generator: torch.Generator) -> Tensor:
    """Each of `frames` `[B, cameras, H, W, 3]` moved by up to `pixels` each way, repeating its edges (DrQ)."""
    if not pixels or not frames.numel():
        return frames
    height, width = frames.shape[2:4]
    flat = frames.flatten(0, 1)
    down, right = torch.randint(-pixels, pixels + 1, (2, len(flat), 1), generator=generator).to(frames.device)
    rows = (torch.arange(height, device=frames.device) + down).clamp(0, height - 1)
    columns = (torch.arange(width, device=frames.device) + right).clamp(0, width - 1)
    rows = rows + height * torch.arange(len(flat), device=frames.device)[:, None]
    places = (width * rows[:, :, None] + columns[:, None, :]).flatten()
    return flat.reshape(-1, 3).index_select(0, places).view_as(frames)


class ActorCritic(ABC):
    """Trains the critics on n-step targets, and the actor on a subclass's loss."""

    has_demonstrations = False
    actor_metric = "policy_loss"

    def __init__(self, config: OffPolicyConfig, network: ActorNetwork, seed: int, sparse_reward: bool = True) -> None:
        config.resolve_value_head(sparse_reward)
        self.sparse_reward = sparse_reward
        self.largest_return = 0.0  # dense rewards are divided by it, so that values lie within about ±1
        self.config, self.network, self.device, self.updates = config, network, network.trained.device, 0
        histogram = HLGauss(0.0, 1.0) if config.value_head == "hl_gauss" else None
        inputs = network.encoder.size + network.choices
        lookahead = network.encoder.vector_size if config.lookahead else 0
        with seeded(derive_seed("critic", seed)):
            critics = Critics(config.critics, inputs, config.hidden, histogram, lookahead)
        self.critics = critics.to(self.device)
        self.targets = deepcopy(self.critics).requires_grad_(False)
        by_critic = dict(self.critics.named_parameters()) | dict(self.network.encoder.named_parameters("encoder"))
        self._critic_optimizer = GuardedAdam(by_critic, config.max_grad_norm)
        self._actor_optimizer = self._new_actor_optimizer()
        self.returns, self._held = 0, False
        self._actor_from = config.critic_only_updates  # the last update that leaves the actor alone

    def fit(self, buffers: ReplayBuffers) -> None:
        """Fix the inputs' normalisation, at the end of the warm-up."""
        vectors, bases, _ = buffers.numbers()
        self.network.encoder.fit(vectors, bases)

    def follow(self, directive: Directive) -> None:
        self._held = directive.holds_actor
        if directive.returns > self.returns:
            self.returns = directive.returns
            self.restart_actor()

    @torch.no_grad()
    def restart_actor(self) -> None:
        """Set the actor's outputs to zero again. It waits for the critics as it did at the start."""
        head = self.network.head
        for weight in (*head[-1].parameters(), *head.parameters(recurse=False)):
            weight.zero_()
        self.network.trained.fill_(False)
        self._actor_optimizer = self._new_actor_optimizer()
        self._actor_from = self.updates + self.config.critic_only_updates

    @torch.no_grad()
    def widen_scale(self, largest_return: float) -> None:
        """Divide rewards by `largest_return` if it is larger. The critics' values keep their meaning (PopArt)."""
        if largest_return <= self.largest_return:
            return
        if self.updates and self.largest_return:
            for critics in (self.critics, self.targets):
                for last in (critics.weights[-1], critics.biases[-1]):
                    last.mul_(self.largest_return / largest_return)
        self.largest_return = largest_return

    def test_critics(self, newest: Callable[[], Transitions], earned: float) -> None:  # noqa: B027 - optional
        """See an episode before any update has. `newest` gives it up to any takeover, and `earned` its reward."""

    @property
    def actor_learns(self) -> bool:
        return self.updates > self._actor_from and not self._held

    def critic_action(self, choice: Tensor, encoded: EncodedObservation) -> Tensor:
        """Return a stored choice as the critics take it."""
        return choice

    @abstractmethod
    def next_action(self, features: Tensor, encoded: EncodedObservation, generator: torch.Generator) -> Tensor:
        """Return the action that the target assumes of the actor, as the critics take it."""

    @abstractmethod
    def actor_loss(
        self, features: Tensor, encoded: EncodedObservation, generator: torch.Generator
    ) -> tuple[Tensor, dict[str, float]]:
        """Return the actor's scalar loss, and metrics."""

    def update(self, batch: Transitions, generator: torch.Generator) -> dict[str, float]:
        """Take one step of the critics and, if it is due, of the actor. A step that is not finite has no metrics."""
        config, batch = self.config, batch.to(self.device)
        metrics: dict[str, float] = {}
        targets = self.target(batch, generator)
        features = self._encode(batch.encoded, generator)
        changes = batch.change / self.network.encoder.scale[: batch.change.shape[1]] if config.lookahead else None
        loss = self.critics.loss(features, self.critic_action(batch.choice, batch.encoded), targets, changes).mean()
        loss.backward()
        if self._critic_optimizer.step(loss.item(), config.critic_learning_rate) is not None:
            metrics |= {"value_loss": loss.item(), "value": targets.mean().item()}
        with torch.no_grad():
            for slow, fast in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
                slow.lerp_(fast, config.target_rate)

        self.updates += 1
        if self.actor_learns and self.updates % config.actor_every == 0:
            loss, found = self.actor_loss(features.detach(), batch.encoded, generator)
            loss.backward(inputs=list(self.network.head.parameters()))
            if self._actor_optimizer.step(loss.item(), config.actor_learning_rate) is not None:
                metrics |= {self.actor_metric: loss.item(), **found}
                self.network.trained.fill_(True)
        return metrics

    @torch.no_grad()
    def target(self, batch: Transitions, generator: torch.Generator) -> Tensor:
        """Return the critics' targets `[B]`."""
        config, features = self.config, self._encode(batch.later, generator)
        members = None
        if config.critic_subset < config.critics:
            members = torch.randperm(config.critics, generator=generator)[: config.critic_subset].to(self.device)
        values = self.targets(features, self.next_action(features, batch.later, generator), members)
        if self.sparse_reward:  # with one reward of 1 at the end, no true value lies outside [0, 1]
            return batch.reward + batch.discount * values.amin(dim=0).clamp(0, 1)
        return batch.reward / (self.largest_return or 1.0) + batch.discount * values.amin(dim=0)

    def normal(self, shape: torch.Size, generator: torch.Generator) -> Tensor:
        return torch.randn(shape, generator=generator).to(self.device)

    def state_dict(self) -> StateDict:
        counts = {"updates": self.updates, "returns": self.returns, "held": self._held, "actor_from": self._actor_from}
        return {
            "critics": self.critics.state_dict(),
            "targets": self.targets.state_dict(),
            "critic_optimizer": self._critic_optimizer.state_dict(),
            "actor_optimizer": self._actor_optimizer.state_dict(),
            "learner": {name: torch.tensor(value) for name, value in counts.items()},
            "rewards": {}
            if self.sparse_reward
            else {"largest": torch.tensor(self.largest_return, dtype=torch.float64)},
        }

    def load_state_dict(self, state: StateDict) -> None:
        self.critics.load_state_dict(state["critics"])
        self.targets.load_state_dict(state["targets"])
        self._critic_optimizer.load_state_dict(state["critic_optimizer"])
        self._actor_optimizer.load_state_dict(state["actor_optimizer"])
        if not self.sparse_reward:
            self.largest_return = float(state["rewards"]["largest"])
        counts = state["learner"]
        self.updates, self.returns = int(counts["updates"]), int(counts.get("returns", 0))
        self._held, self._actor_from = bool(counts.get("held")), int(counts.get("actor_from", self._actor_from))

    def _new_actor_optimizer(self) -> GuardedAdam:
        return GuardedAdam(dict(self.network.head.named_parameters()), self.config.max_grad_norm)

    def _encode(self, encoded: EncodedObservation, generator: torch.Generator) -> Tensor:
        frames = random_shift(encoded.frames, self.config.random_shift, generator)
        return self.network.encoder(replace(encoded, frames=frames))


@dataclass
class UpdateMetrics:
    """The metrics of some updates."""

    updates: int = 0
    found: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def note(self, metrics: dict[str, float]) -> None:
        self.updates += 1
        for name, value in metrics.items():
            self.found[name].append(value)

    def merge(self, other: "UpdateMetrics") -> None:
        self.updates += other.updates
        for name, values in other.found.items():
            self.found[name] += values

    def means(self) -> dict[str, float]:
        if self.updates and "value_loss" not in self.found:
            raise not_finite("critic")
        return {name: fmean(values) for name, values in self.found.items()}


class UpdateSchedule:
    """Admits episodes to replay, and counts the updates that they make due, in whichever process learns."""

    def __init__(self, learner: ActorCritic, buffers: ReplayBuffers) -> None:
        self.learner, self.buffers, self._config = learner, buffers, learner.config
        self._actions = 0
        self.steps = 0  # since the warm-up

    def admit(self, stop: int) -> None:
        """Admit the episodes before number `stop`. If they end the warm-up, all of their steps earn updates."""
        replay, steps = self.buffers.online, 0
        self.learner.has_demonstrations = self.buffers.demonstrations is not None
        while replay.next < stop:
            episode = replay.admit()
            steps, self._actions = steps + len(episode), self._actions + episode.actions
            # A rescue counts as a failure. Beside a person who rescues every episode, there would be no other.
            if self.learner.updates and episode.unaided_steps:
                earned = episode.earned
                if episode.rewards is not None and episode.intervened.any():
                    earned += takeover_cost(episode.rewards, self._config.discount)
                self.learner.test_critics(partial(replay.newest, episode.unaided_steps), earned)
        for each in filter(None, (replay, self.buffers.demonstrations)):
            self.learner.widen_scale(each.largest_return)
        if self._actions >= self._config.warmup_actions:
            if not self.steps:
                self.learner.fit(self.buffers)
            self.steps += steps

    @property
    def due(self) -> int:
        config = self._config
        earned = config.critic_only_updates + math.floor(config.update_ratio * self.steps) if self.steps else 0
        return max(earned - self.learner.updates, 0)

    def update(self, generator: torch.Generator) -> dict[str, float]:
        return self.learner.update(self.buffers.draw(self._config.batch_size, generator), generator)

    def state_dict(self) -> StateDict:
        replay = self.buffers.online
        counts = {"actions": torch.tensor(self._actions), "steps": torch.tensor(self.steps)}
        held = {"episodes": torch.tensor([replay.oldest, replay.next])}
        return self.learner.state_dict() | {"counts": counts, "replay": held}

    def load_state_dict(self, state: StateDict) -> None:
        """Replay stays empty: `held_episodes` says what to restore."""
        self.learner.load_state_dict(state)
        self._actions, self.steps = int(state["counts"]["actions"]), int(state["counts"]["steps"])


def held_episodes(state: StateDict) -> tuple[int, int]:
    """The number of the oldest episode that replay held, and of the next."""
    oldest, following = state["replay"]["episodes"].tolist()
    return oldest, following


class Updater(ABC):
    """Makes the updates that a `schedule` finds due: between iterations, or in another process meanwhile."""

    def __init__(self, schedule: UpdateSchedule, guard: Guard | None, seed: int) -> None:
        self.schedule, self._guard, self._seed = schedule, guard, seed

    @abstractmethod
    def start(self) -> None:
        """Be ready to learn. It is called before each iteration, when the demonstrations are stored."""

    @abstractmethod
    def update(self, iteration: int, stop: int) -> dict[str, float]:
        """Learn from the episodes before number `stop`, which are all stored. Returns metrics."""

    @abstractmethod
    def state_dict(self) -> StateDict: ...

    @abstractmethod
    def load_state_dict(self, state: StateDict) -> None: ...

    @abstractmethod
    def prune_replay(self) -> None:
        """Delete the episodes that neither the latest checkpoint nor the one before holds."""

    def on_stored(self, stop: int) -> None:  # noqa: B027 - optional
        """More of the episodes before number `stop` may have been stored."""

    def on_episode_start(self) -> None:  # noqa: B027 - optional
        """The actor's weights may change now."""

    def finish(self) -> None:  # noqa: B027 - optional
        """Wait for the updates that are due, and give the actor their result."""

    def close(self) -> None:  # noqa: B027 - optional
        """End whatever runs in the background."""

    def _directive(self, stop: int) -> Directive | None:
        return None if self._guard is None else self._guard.catch_up(self.schedule.buffers.online, stop)


class LocalUpdater(Updater):
    """Acting and learning take turns, so a run repeats exactly."""

    def start(self) -> None:
        self.schedule.buffers.admit_demonstrations()

    def update(self, iteration: int, stop: int) -> dict[str, float]:
        schedule, metrics = self.schedule, UpdateMetrics()
        if (directive := self._directive(stop)) is not None:
            schedule.learner.follow(directive)
        schedule.admit(stop)
        generator = torch.Generator().manual_seed(derive_seed("updates", self._seed, iteration))
        for _ in range(schedule.due):
            metrics.note(schedule.update(generator))
        return metrics.means() | {"updates": schedule.learner.updates, "replay_steps": schedule.buffers.online.steps}

    def state_dict(self) -> StateDict:
        return self.schedule.state_dict()

    def load_state_dict(self, state: StateDict) -> None:
        self.schedule.load_state_dict(state)
        self.schedule.buffers.online.restore(*held_episodes(state))

    def prune_replay(self) -> None:
        self.schedule.buffers.online.prune()

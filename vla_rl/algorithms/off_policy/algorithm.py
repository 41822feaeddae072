"""An off-policy iteration: play a few episodes into replay, then update in proportion to their steps."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vla_rl.algorithms.base import Algorithm, Collected, Setup, StateDict
from vla_rl.algorithms.off_policy.agent import (
    CONTACT_SCALES,
    AgentSpec,
    Circumstances,
    EncodedObservation,
    FrozenPolicy,
    InputSpec,
    OffPolicyAgent,
    least_scales,
    own_conventions,
    seeded,
)
from vla_rl.algorithms.off_policy.config import OffPolicyConfig
from vla_rl.algorithms.off_policy.demonstrations import DemoLoader
from vla_rl.algorithms.off_policy.guard import Assignment, Guard, Role
from vla_rl.algorithms.off_policy.learner import (
    ActorCritic,
    LocalUpdater,
    Updater,
    UpdateSchedule,
    held_episodes,
)
from vla_rl.algorithms.off_policy.process import SubprocessUpdater
from vla_rl.algorithms.off_policy.replay import Experience, ReplayBuffers
from vla_rl.contracts import Env, EnvSpec, Observation, RunError, Step, derive_seed, require
from vla_rl.data.reading import read_demonstrations
from vla_rl.evaluation.plans import training_plan
from vla_rl.policy import Batch, Memory, concatenate
from vla_rl.rollout.play import EpisodeState, OnFinish, Outcome, Player, play
from vla_rl.sampling.deployment import SampledPolicy

_HOST = torch.device("cpu")
_RETURNED = (
    "Exploring fell clearly below the base policy, so the run returned to the base and began to learn anew. "
    "`returns_to_base` in metrics.jsonl counts how often."
)
_UNPROVEN = "its search for a change that beats the base policy"


class OffPolicy(Algorithm):
    """What the off-policy algorithms share. Each brings its `agent`, its `learner` and a `remark` on its settings."""

    updates_while_acting = True  # on a robot, in another process

    def __init__(
        self, agent: OffPolicyAgent, learner: ActorCritic, setup: Setup, remark: str, guard: Guard | None = None
    ) -> None:
        self.policy = self.agent = self.actor = agent
        self.learner, self.guard, self.config = learner, guard, learner.config
        self._setup, self._remark = setup, remark
        self.config.resolve_gamma(math.ceil(max(task.max_steps for task in setup.spec.tasks) / agent.chunk))
        self.buffers = ReplayBuffers(self.config, setup.replay, agent.learns_from_people)
        self._demonstrations = DemoLoader(self.config, agent, setup, self.buffers)
        schedule = UpdateSchedule(learner, self.buffers)
        self.updater: Updater
        if setup.halt is None or not self.updates_while_acting:
            self.updater = LocalUpdater(schedule, guard, setup.seed)
        else:  # a robot must not wait for an update
            self.updater = SubprocessUpdater(schedule, guard, setup.seed, setup.halt)
            agent.watchdog = self.updater.check
        self._played = 0  # the actions of the iterations that are complete

    def prepare(self, env: Env) -> tuple[str, ...]:
        inputs = "the policy's frozen features" if self.actor.agent_spec.inputs.frozen else "an encoder of its own"
        learning = f"It learns on {inputs}, with a discount of {self.config.discount:.4g} per step."
        return f"{learning} {self._remark}".strip(), *self._demonstrations.notes

    def collect(self, env: Env, iteration: int, on_finish: OnFinish) -> Collected:
        """Play the iteration's episodes, and store each as it ends. Those that an interrupted run stored count too.

        The episodes are dealt to the ranks in turn, which all store them in one folder.
        """
        replay, updater, seed, ranks = self.buffers.online, self.updater, self._setup.seed, self._setup.ranks
        numbers = range(iteration * self.config.episodes, (iteration + 1) * self.config.episodes)
        plan = dict(zip(numbers, training_plan(env.spec, seed, numbers), strict=True))
        own = [number for number in numbers if number % ranks.size == ranks.rank]
        replay.discard_damaged(own)
        missing = [number for number in own if not replay.path(number).exists()]

        def store(state: EpisodeState, episode: Experience) -> None:
            replay.store(missing[state.number], episode)
            updater.on_stored(numbers.stop)

        with ranks.shared_errors():
            if ranks.rank == 0:
                self._demonstrations.store()
        updater.start()
        updater.on_stored(numbers.stop)
        explorer = Explorer(
            self.actor, env.spec, store, updater.on_episode_start, self.guard, self._setup.sparse_reward
        )
        with ranks.shared_errors():
            fresh = play(env, [plan[number] for number in missing], explorer, seed, on_finish=on_finish)
        played = dict(pair for theirs in ranks.all_gather(list(zip(missing, fresh, strict=True))) for pair in theirs)

        outcomes, steps, guided, assisted = [], 0, 0, 0
        for number, episode in plan.items():
            stored = Experience.read(replay.path(number))
            outcome = played.get(number) or Outcome(episode, stored.unaided, stored.actions)
            outcomes.append(replace(outcome, reward=stored.earned))
            steps, guided = steps + len(stored), guided + int(stored.intervened.sum())
            assisted += stored.success and not stored.unaided
        self._played += sum(each.steps for each in outcomes)
        metrics = {"intervened": guided / steps, "assisted_success": assisted / len(outcomes)} if guided else {}
        return Collected(outcomes, numbers, explorer.inference_s, metrics)

    def update(self, numbers: range, iteration: int) -> dict[str, float]:
        """Learn from replay, to which `collect` has added the episodes with these `numbers`."""
        metrics = self.updater.update(iteration, numbers.stop)
        if self.guard is not None:
            self.guard.deploy()
            metrics |= self.guard.metrics()
        return metrics

    def caveats(self) -> tuple[str, ...]:
        return (_RETURNED,) if self.guard and self.guard.returns else ()

    def warming_up(self, done: int) -> str | None:
        if self.actor.changed:
            return None
        if self.guard and (self.guard.has_searched or self._played >= self.config.warmup_actions):
            return _UNPROVEN
        return "algo.warmup_actions"

    def describe_change(self) -> str | None:
        return self.guard.describe_change() if self.guard else None

    def state_dict(self) -> StateDict:
        state = self.updater.state_dict()
        counts = {"played": torch.tensor(self._played)}
        guard = {"guard": self.guard.state_dict()} if self.guard else {}
        return state | {"counts": state["counts"] | counts} | guard

    def load_state_dict(self, state: StateDict) -> None:
        self._played = int(state["counts"]["played"])
        if self.guard is not None:
            self.guard.load_state_dict(state.pop("guard"))
        self.updater.load_state_dict(state)

    def check_files(self, state: StateDict) -> tuple[list[str], int]:
        held = range(*held_episodes(state))
        return self.buffers.online.faults(held), len(held)

    def on_checkpoint(self) -> None:
        self.updater.prune_replay()

    def finish_updates(self) -> None:
        self.updater.finish()

    def close(self) -> None:
        self.updater.close()


@dataclass
class _Notes:
    """What an `Explorer` has recorded of one episode."""

    rng: np.random.Generator  # of exploration, apart from the base's noise
    assignment: Assignment
    observations: list[EncodedObservation] = field(default_factory=list)
    contexts: list[Batch] = field(default_factory=list)  # of an agent that keeps them
    steps: list[tuple[Tensor, ...]] = field(default_factory=list)  # choice, executed, intervened, own choice, reward


class Explorer(Player):
    """Plays with noise. It calls `on_start` as an episode begins, and hands it to `keep` as soon as it ends."""

    queues_actions = False  # its notes lie among the agents' in an episode's memory, and outlast a takeover

    def __init__(
        self,
        agent: OffPolicyAgent,
        spec: EnvSpec,
        keep: Callable[[EpisodeState, Experience], None],
        on_start: Callable[[], None],
        guard: Guard | None = None,
        sparse_reward: bool = True,
    ) -> None:
        self._spec, self._guard, self._sparse_reward = spec, guard, sparse_reward
        self._agent, self._keep, self._on_start, self.history = agent, keep, on_start, agent.history
        self.inference_s = 0.0

    @torch.no_grad()
    def act(self, observation: Observation, playing: Sequence[EpisodeState]) -> np.ndarray:
        agent, started = self._agent, time.perf_counter()
        agent.require_fit_to_act()
        for each in playing:
            if not each.chunks:
                self._on_start()
                rng = each.rng.spawn(1)[0]
                each.kept[self] = _Notes(rng, self._guard.assign(rng.spawn(1)[0]) if self._guard else Assignment())
        known, notes = self._circumstances(playing, [each.steps for each in playing]), [e.kept[self] for e in playing]
        given = agent.observe(observation, [Memory(each.rng, each.kept) for each in playing], known)
        rngs, scales = [each.rng for each in notes], [each.assignment.noise for each in notes]
        self._choice = agent.explore(given, rngs, scales, known.by_actor)
        self._chunk = chunk = agent.execute(given, self._choice)
        self._record(given.encoded, playing)
        if given.kept is not None:
            kept = given.kept.to(_HOST)
            for row, each_notes in enumerate(notes):
                each_notes.contexts.append(kept[row : row + 1].map(torch.clone))
        self.inference_s += time.perf_counter() - started
        return chunk

    def on_step(self, step: Step, playing: Sequence[EpisodeState]) -> None:
        rewards, executed = (torch.as_tensor(part).cpu() for part in (step.rewards, step.actions))
        earned = rewards.sum(dim=1).float()
        if self._sparse_reward and not torch.equal(earned, torch.as_tensor(step.success).cpu().float()):
            raise RunError(
                "This environment's `Step.rewards` are not 1 for a success and else 0. Give its own numbers as "
                "`Step.env_rewards`, and train with reward=env."
            )
        by_person = torch.zeros(rewards.shape, dtype=torch.bool) if step.intervened is None else step.intervened
        proposed = torch.as_tensor(self._chunk)
        # Zeros after an episode's last action would tell the critics that the chunk ends it.
        taken = torch.arange(proposed.shape[1]) < torch.as_tensor(step.steps).cpu()[:, None]
        whole = executed.where(taken[..., None], proposed.to(executed.dtype))
        choice, own = (self._agent.as_choice(self._choice.cpu(), each) for each in (whole, proposed))
        parts = choice, executed, torch.as_tensor(by_person).cpu().any(dim=1), own, earned
        for row, each in enumerate(playing):
            each.kept[self].steps.append(tuple(part[row].clone() for part in parts))

        if not (ended := [row for row in range(len(playing)) if step.terminated[row] or step.truncated[row]]):
            return
        # The base is asked now, while its queue is this episode's: the critics' targets need its next action.
        over = [playing[row] for row in ended]
        steps = [playing[row].steps + int(step.steps[row]) for row in ended]
        memories = [Memory(each.rng, each.kept) for each in over]
        last = self._agent.observe(step.observation.take(ended), memories, self._circumstances(over, steps))
        self._record(last.encoded, over)
        for row, each, actions in zip(ended, over, steps, strict=True):
            notes: _Notes = each.kept[self]
            choices, done, intervened, own, earned = (torch.stack(part) for part in zip(*notes.steps, strict=True))
            out_of_time = self._agent.sees_time_left and actions >= self._step_limit(each)
            facts = actions, bool(step.success[row]), bool(step.terminated[row]) or out_of_time
            episode = Experience(concatenate(notes.observations), choices, done, intervened, *facts)
            if not self._sparse_reward:
                episode = replace(episode, rewards=earned)
            if notes.contexts:
                episode = replace(episode, contexts=concatenate(notes.contexts))
            if intervened.any():
                episode = replace(episode, proposed=own)
            if self._guard is not None:
                assigned = notes.assignment
                affine = torch.tensor(assigned.affine) if assigned.affine else None
                episode = replace(episode, role=int(assigned.role), affine=affine)
            self._keep(each, episode)

    def _circumstances(self, playing: Sequence[EpisodeState], steps: Sequence[int]) -> Circumstances:
        assignments, limits = [each.kept[self].assignment for each in playing], map(self._step_limit, playing)
        columns = (
            [1 - done / limit for done, limit in zip(steps, limits, strict=True)],
            [each.role == Role.ACTOR for each in assignments],
            [each.affine for each in assignments],
        )
        return Circumstances(*(torch.tensor(column).to(self._agent.device) for column in columns))

    def _step_limit(self, each: EpisodeState) -> int:
        return self._spec.task_of(each.episode).max_steps

    def _record(self, encoded: EncodedObservation, playing: Sequence[EpisodeState]) -> None:
        encoded = encoded.to(_HOST)
        for row, each in enumerate(playing):
            each.kept[self].observations.append(encoded[row : row + 1].map(torch.clone))


def load_base(setup: Setup) -> FrozenPolicy:
    return FrozenPolicy.load(setup.policy, setup.sampler, setup.spec, setup.device)


def new_agent(
    kind: Any, config: OffPolicyConfig, setup: Setup, base: FrozenPolicy | None, frozen: bool, **acting: Any
) -> OffPolicyAgent:
    """Return an untrained agent of the class `kind`. `frozen` chooses the encoder if `algo.encoder` is null."""
    if config.encoder == "frozen" or (config.encoder is None and frozen):
        agent = base and base.agent
        require(
            isinstance(agent, SampledPolicy),
            "algo.encoder",
            "frozen",
            "trained, since frozen needs the base policy's features, which a black box does not expose",
        )
        assert isinstance(agent, SampledPolicy)
        conventions = replace(agent.conventions, action=setup.spec.action)  # the base converts its own to these
        inputs = InputSpec(True, agent.policy.feature_size + int(kind.sees_time_left))
    else:
        expected = "false with a trained encoder, whose features change as it learns. Or set algo.encoder=frozen"
        require(not config.lookahead, "algo.lookahead", True, expected)
        spec = _spec_for_encoder(config, setup)
        conventions = own_conventions(spec, config.task_state)
        inputs = InputSpec.own(spec, config.image_size, config.task_state)
    with seeded(derive_seed("actor", setup.seed)):
        fresh: OffPolicyAgent = kind(AgentSpec(conventions, inputs, config.hidden, acting), base)
    if not inputs.frozen:
        fresh.network.encoder.require_scales(least_scales(conventions, setup.spec))
    fresh.network.to(setup.device)
    return fresh


def _spec_for_encoder(config: OffPolicyConfig, setup: Setup) -> EnvSpec:
    """Resolve `algo.contact_state`. The run stores the result, since it may resume without its demonstrations."""
    spec, contact = setup.spec, CONTACT_SCALES.keys() & setup.spec.state.keys()
    if contact and config.task_state and config.contact_state is None:
        config.contact_state = setup.data is None or contact <= read_demonstrations(setup.data).spec.state.keys()
        if not config.contact_state:
            logging.getLogger("vla_rl").warning(
                "Note: The demonstrations lack some of %s, so the networks read none of them.",
                ", ".join(sorted(contact)),
            )
    if config.contact_state:
        return spec
    return replace(spec, state={name: size for name, size in spec.state.items() if name not in contact})

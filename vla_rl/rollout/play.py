"""The one loop that plays planned episodes, whoever acts."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from vla_rl.contracts import Env, Episode, EpisodeLost, Observation, Step, Video
from vla_rl.envs.schedule import SlotSchedule

_listener: ContextVar[Callable[[int], None] | None] = ContextVar("listener", default=None)


@dataclass
class EpisodeState:
    """An episode under way. `number` is its place in the plan."""

    number: int
    episode: Episode
    slot: int
    rng: np.random.Generator
    steps: int = 0
    chunks: int = 0  # 0 also where an episode that was lost begins again
    reward: float = 0.0  # the sum so far
    reward_size: float = 0.0  # the same of their absolute values
    env_return: float | None = None  # the same of the simulator's own rewards, if it gives any
    helped: bool = False  # by a person, which makes it no success of the player's
    kept: dict[Any, Any] = field(default_factory=dict)  # whatever the player remembers of it


@dataclass(frozen=True)
class Outcome:
    """How an episode ended."""

    episode: Episode
    success: bool
    steps: int
    video: Video | None = None
    diverged: bool = False  # the physics broke down, which counts as a failure
    reward: float = 0.0  # the sum of `Step.rewards`
    env_return: float | None = None  # the sum of `Step.env_rewards`, if they are finite and the physics held
    reward_size: float = 0.0  # the sum of `abs(Step.rewards)`, which bounds the rounding of `reward`


OnFinish = Callable[[Outcome], None]


def noop(outcome: Outcome) -> None:
    """An `OnFinish` that does nothing."""


class Player(ABC):
    """Whatever chooses the actions in `play`: a policy, an explorer or a scripted expert."""

    history = 1  # observations that `act` sees: the present one, and `Observation.earlier`
    frames = 1  # `on_step` finds at least so many of a chunk's last observations in `Step.trails`
    final_frames = True  # whether `on_step` reads an episode's last observation; if not, it need not be drawn
    overlaps = False  # whether it can act for other episodes between an `act` and its `on_step`

    @abstractmethod
    def act(self, observation: Observation, playing: Sequence[EpisodeState]) -> np.ndarray:
        """Return a chunk `[B, C, D]`, with a row for each episode that is `playing`."""

    def on_step(self, step: Step, playing: Sequence[EpisodeState]) -> None:  # noqa: B027 - optional
        """See what the last chunks of these episodes led to, before `playing` counts them."""


def play(
    env: Env,
    plan: Sequence[Episode],
    player: Player,
    seed: int,
    film: Collection[Episode] = (),
    on_finish: OnFinish = noop,
    finished: Mapping[Episode, int] | None = None,
) -> list[Outcome]:
    """Play each episode of `plan` once, refilling slots as they finish. Outcomes are in the plan's order.

    Episodes that are `finished` are not played, but hold their slot and their row of the player's batch for the
    given number of chunks. How a row rounds depends on the batch, so only then do the others go as they would have.
    """
    return _Loop(env, plan, player, seed, film, on_finish, finished or {}).run()


@dataclass
class _Group:
    """Slots that share a batch."""

    slots: range
    batch: list[EpisodeState] = field(default_factory=list)
    observations: list[Observation] = field(default_factory=list)  # of the batch's episodes that are really played
    starting: list[EpisodeState] = field(default_factory=list)
    first_observations: Callable[[], Observation] | None = None  # waits for those of `starting`


@dataclass
class _Loop:
    """Groups take turns in a fixed order, and the others' steps run during each turn.

    Nothing depends on which worker answers first, so the batches are the same in every run.
    """

    env: Env
    plan: Sequence[Episode]
    player: Player
    seed: int
    film: Collection[Episode]
    on_finish: OnFinish
    finished: Mapping[Episode, int]

    def run(self) -> list[Outcome]:
        count = min(self.env.slot_groups, self.env.slots) if self.player.overlaps else 1
        groups = [_Group(range(first, self.env.slots, count)) for first in range(count)]  # each on every worker
        self._waiting = SlotSchedule(self.plan, self.env.slots, self.env.spec)
        self._outcomes: dict[int, Outcome] = {}
        self._again: dict[int, int] = {}  # by slot, the places of episodes that were lost
        while self._waiting or self._again or any(group.batch or group.starting for group in groups):
            try:
                for group in groups:
                    self._finish_step(group)
                    # Alone, a group waits for its resets. Among others, they run with its step and join the next.
                    for move in (self._refill, self._admit) if count == 1 else (self._admit, self._refill):
                        move(group)
                    self._begin_step(group)
            except EpisodeLost:
                lost = [each for group in groups for each in group.batch + group.starting]
                self._again |= {each.slot: each.number for each in lost if each.number not in self._outcomes}
                groups = [_Group(group.slots) for group in groups]
        return [self._outcomes[number] for number in sorted(self._outcomes)]

    def _refill(self, group: _Group) -> None:
        busy = {each.slot for each in group.batch} | self._again.keys()
        assigned = [(slot, self._again.pop(slot)) for slot in group.slots if slot in self._again]
        for slot, number in assigned + self._waiting.assign([slot for slot in group.slots if slot not in busy]):
            episode = self.plan[number]
            group.starting.append(
                EpisodeState(number, episode, slot, np.random.default_rng(episode.noise_seed(self.seed)))
            )
        if fresh := self._real(group.starting):
            slots, filmed = [each.slot for each in fresh], [each.slot for each in fresh if each.episode in self.film]
            group.first_observations = self.env.begin_reset(slots, [each.episode for each in fresh], filmed)

    def _admit(self, group: _Group) -> None:
        if group.first_observations is not None:
            group.observations.append(begin_history(group.first_observations(), self.player.history))
        group.batch, group.starting, group.first_observations = group.batch + group.starting, [], None

    def _begin_step(self, group: _Group) -> None:
        if playing := self._real(group.batch):
            observation = (
                group.observations[0] if len(group.observations) == 1 else Observation.concat(group.observations)
            )
            chunks, group.observations = _act(self.player, observation, group.batch, playing), [observation]
            submit = self.env.submit if self.player.final_frames else self.env.submit_without_final_frames
            submit([each.slot for each in playing], chunks, max(self.player.history, self.player.frames))

    def _finish_step(self, group: _Group) -> None:
        if playing := self._real(group.batch):
            step = self.env.wait()
            count_actions(int(step.steps.sum()))
            step = replace(step, observation=extend_history(group.observations[0], step))
            self.player.on_step(step, playing)
            going = [row for row, each in enumerate(playing) if self._goes_on(each, step, row)]
            group.observations = [step.observation.take(going)] if going else []
        for each in group.batch:
            each.chunks += 1
        group.batch = [
            each
            for each in group.batch
            if each.number not in self._outcomes and each.chunks < self.finished.get(each.episode, math.inf)
        ]

    def _goes_on(self, each: EpisodeState, step: Step, row: int) -> bool:
        each.steps += int(step.steps[row])
        each.reward += float(step.rewards[row].sum())
        each.reward_size += float(abs(step.rewards[row]).sum())
        if step.env_rewards is not None:
            each.env_return = (each.env_return or 0.0) + float(step.env_rewards[row].sum())
        if step.intervened is not None and step.intervened[row].any():
            each.helped = True
            drop_plans(each.kept)
        if not (step.terminated[row] or step.truncated[row]):
            return True
        video = self.env.video(each.slot) if each.episode in self.film else None
        diverged = step.diverged is not None and bool(step.diverged[row])
        success = bool(step.success[row]) and not (each.helped or diverged)
        env_return = None if diverged or not math.isfinite(each.env_return or 0.0) else each.env_return
        self._outcomes[each.number] = Outcome(
            each.episode,
            success,
            each.steps,
            video,
            diverged,
            each.reward,
            env_return,
            each.reward_size,
        )
        self.on_finish(self._outcomes[each.number])
        return False

    def _real(self, batch: Sequence[EpisodeState]) -> list[EpisodeState]:
        return [each for each in batch if each.episode not in self.finished]


def _act(
    player: Player, observation: Observation, batch: Sequence[EpisodeState], playing: Sequence[EpisodeState]
) -> np.ndarray:
    """Return the chunks of `playing`, whose `observation` it is. The other rows of `batch` are shown its first row."""
    if len(batch) == len(playing):
        return player.act(observation, playing)
    rows = {each.number: row for row, each in enumerate(playing)}
    chunks = player.act(observation.take([rows.get(each.number, 0) for each in batch]), batch)
    return chunks[[place for place, each in enumerate(batch) if each.number in rows]]


def drop_plans(kept: dict[Any, Any]) -> None:
    """Forget an episode's queued actions after a takeover: they answer a scene that the person has changed."""
    for planner in [key for key in kept if getattr(key, "queues_actions", False)]:
        del kept[planner]


def begin_history(first: Observation, history: int) -> Observation:
    """Return an episode's `first` observation with the past of a policy that sees `history` of them: itself."""
    return replace(first, earlier=(first,) * (history - 1))


def extend_history(before: Observation, step: Step) -> Observation:
    """Return the observation of `step`, with as long a past as `before` has. The step's trails must be as long."""
    if not before.earlier:
        return step.observation
    past, rows = (*before.earlier, replace(before, earlier=())), []
    for row, trail in enumerate(step.trails):
        moments = [each.take([row]) for each in past] + [trail.take([time]) for time in range(len(trail))]
        rows.append(replace(moments[-1], earlier=tuple(moments[-len(past) : -1])))
    return Observation.concat(rows)


@contextmanager
def on_actions(listener: Callable[[int], None]) -> Iterator[None]:
    """Within it, `listener` gets the number of actions of each step that this thread plays."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def count_actions(count: int) -> None:
    if (listener := _listener.get()) is not None:
        listener(count)

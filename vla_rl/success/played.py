"""Labels from a simulator: every frame of some episodes, with the simulator's own verdict."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vla_rl.contracts import ActionSpec, Env, EnvSpec, Episode, Observation, Step
from vla_rl.contracts.episode import derive_seed
from vla_rl.rollout.play import Actor, OnFinish, Playing, play, unheeded
from vla_rl.success.inputs import Inputs
from vla_rl.success.labels import Labelled

_SLIPS, _SLIP_ACTIONS, _SLIP_SIZE = 4, (2, 6), (0.1, 0.8)  # per step limit; actions; of the action's range
_SLIP_OF_TARGET = 0.1
_WANTED_SUCCESSES = 0.75  # for each of a task's episodes: one has tens of failure frames, and at most one success


class _Slipping(Actor):
    """In a share of the episodes the hand slips: for a few actions it is pushed aside, and may work the gripper.

    That drops things in wrong places and leaves attempts unfinished, which an expert alone hardly ever shows.
    """

    def __init__(self, actor: Actor, env: Env, share: float, seed: int) -> None:
        self._actor, self._spec, self._share, self._seed = actor, env.spec, share, seed
        self.history = actor.history

    def act(self, observation: Observation, playing: Sequence[Playing]) -> np.ndarray:
        chunks = np.array(self._actor.act(observation, playing))
        for chunk, each in zip(chunks, playing, strict=True):
            rng = np.random.default_rng(derive_seed("slips", each.episode.noise_seed(self._seed)))
            if rng.random() < self._share:
                times = each.steps + np.arange(len(chunk))
                for start in rng.integers(self._spec.task(each.episode.task).max_steps, size=_SLIPS):
                    end = start + rng.integers(*_SLIP_ACTIONS)
                    _slip(chunk, (start <= times) & (times < end), rng, self._spec.action)
        return chunks


def _slip(chunk: np.ndarray, during: np.ndarray, rng: np.random.Generator, action: ActionSpec) -> None:
    if rng.random() < 0.5:
        for index, ends in action.grippers.items():
            chunk[during, index] = sum(ends) - chunk[during, index]
    push = rng.uniform(*_SLIP_SIZE) * rng.uniform(-1, 1, action.size) * action.scale[1]
    # A target lies anywhere in its range, so a share of that would be a leap.
    targets = np.array([part.mode == "absolute" for part in action.coordinates])
    chunk[during] = action.clip(chunk[during] + np.where(targets, _SLIP_OF_TARGET * push, push))


class _Labeller(Actor):
    """Keeps the first frame of an episode and the one after each action. Only a success's last shows success."""

    def __init__(self, actor: Actor, chunk: int, inputs: Inputs) -> None:
        self._actor, self._inputs = actor, inputs
        self.history, self.frames = actor.history, chunk
        self._seen: dict[int, list[Observation]] = {}
        self.finished: dict[int, Labelled] = {}

    def act(self, observation: Observation, playing: Sequence[Playing]) -> np.ndarray:
        for row, each in enumerate(playing):
            if not each.chunks:
                self._seen[each.number] = [self._inputs.kept(observation.take([row]))]
        return self._actor.act(observation, playing)

    def witness(self, step: Step, playing: Sequence[Playing]) -> None:
        for row, each in enumerate(playing):
            trail = step.trails[row] if step.trails else step.observation.take([row])
            self._seen[each.number].append(self._inputs.kept(trail))
            if step.terminated[row] or step.truncated[row]:
                frames = Observation.concat(self._seen.pop(each.number))
                success = (np.arange(len(frames)) == len(frames) - 1) & bool(step.success[row])
                name = f"task {each.episode.task}, start {each.episode.index}"
                self.finished[each.number] = Labelled(name, frames, success)


def play_labels(
    env: Env,
    actor: Actor,
    chunk: int,
    inputs: Inputs,
    plan: Sequence[Episode],
    disturbed: float,
    seed: int,
    on_finish: OnFinish = unheeded,
) -> list[Labelled]:
    """`actor` gives `chunk` actions at a time, and its hand slips in the share `disturbed` of the episodes."""
    labeller = _Labeller(_Slipping(actor, env, disturbed, seed), chunk, inputs)
    play(env, plan, labeller, seed, on_finish=on_finish)
    return [labeller.finished[number] for number in range(len(plan))]


def labelling_plan(spec: EnvSpec, episodes: int, seed: int) -> list[Episode]:
    """The tasks take turns, on start states that no evaluation uses."""
    turns = (divmod(number, len(spec.tasks)) for number in range(episodes))
    return [Episode(spec.suite, spec.tasks[task].index, "train", index, draw=seed) for index, task in turns]


def plan_for_scarce(plan: Sequence[Episode], labelled: Sequence[Labelled]) -> list[Episode]:
    """As many further episodes of each task as it lacks successes."""
    played = Counter(episode.task for episode in plan)
    solved = Counter(episode.task for episode, each in zip(plan, labelled, strict=True) if each.success.any())
    return [
        replace(plan[0], task=task, index=count + number)
        for task, count in played.items()
        for number in range(math.ceil(_WANTED_SUCCESSES * count) - solved[task])
    ]

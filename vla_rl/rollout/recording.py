"""Recording the episodes of whoever acts, with one observation before each action."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np

from vla_rl.contracts import Env, EnvSpec, Episode, Observation, Step
from vla_rl.data.lerobot.incremental import IncrementalWriter, SettingsMismatch
from vla_rl.data.lerobot.writer import plain_conventions
from vla_rl.rollout.play import EpisodeState, Outcome, Player, play

ATTEMPTS_PER_SUCCESS = 20

Keep = Callable[[Episode, Observation, np.ndarray, bool], None]
"""Takes an episode, its T observations, the actions `[T, D]` that followed them, and whether it succeeded."""


def journal_of(folder: Path, spec: EnvSpec) -> IncrementalWriter:
    """Return the dataset for a robot run's episodes. If `folder` has other settings, it lies beside that."""
    for number in count(1):
        with suppress(SettingsMismatch):
            root = folder.with_name(f"{folder.name}-{number}") if number > 1 else folder
            return IncrementalWriter(root, spec, plain_conventions(spec), video=False)
    raise AssertionError("a folder that does not exist takes any settings")


class Expert(Player):
    """Plays the environment's scripted expert, one action at a time."""

    def __init__(self, env: Env, imperfection: float) -> None:
        self._env, self._imperfection = env, imperfection

    def act(self, observation: Observation, playing: Sequence[EpisodeState]) -> np.ndarray:
        return self._env.expert_actions([each.slot for each in playing], self._imperfection)[:, None]


class _Recorder(Player):
    """Holds only the episodes that are under way."""

    def __init__(self, actor: Player, chunk: int, keep: Keep) -> None:
        self._actor, self._keep = actor, keep
        self.history, self.frames = actor.history, chunk
        self._seen: dict[Episode, list[Observation]] = {}
        self._done: dict[Episode, list[np.ndarray]] = {}

    def act(self, observation: Observation, playing: Sequence[EpisodeState]) -> np.ndarray:
        present = Observation(observation.images, observation.state, observation.instructions).on_host()
        for row, each in enumerate(playing):
            if not each.chunks:
                self._seen[each.episode], self._done[each.episode] = [], []
            self._seen[each.episode].append(present.take([row]))
        return self._actor.act(observation, playing)

    def on_step(self, step: Step, playing: Sequence[EpisodeState]) -> None:
        for row, each in enumerate(playing):
            steps = int(step.steps[row])
            self._done[each.episode].append(step.actions[row, :steps].copy())
            if steps > 1:  # the trail's last is the next chunk's first, or comes after the last action
                self._seen[each.episode].append(step.trails[row].take(range(-steps, -1)).on_host())
            if step.terminated[row] or step.truncated[row]:
                seen, done = self._seen.pop(each.episode), self._done.pop(each.episode)
                self._keep(each.episode, Observation.concat(seen), np.concatenate(done), bool(step.success[row]))


def record(
    env: Env,
    actor: Player,
    chunk: int,
    per_task: int,
    seed: int,
    keep: Keep,
    on_finish: Callable[[Outcome], None],
    failures: bool = False,
    earlier: Mapping[Episode, bool] | None = None,
) -> dict[int, int]:
    """Play each task on the `train` split until it has `per_task` successes, as far as the attempts allow.

    `actor` gives `chunk` actions at a time, and `seed` varies its noise. `keep` gets every attempt. With `failures`,
    each counts whatever its outcome. `earlier` ones are not played again. Returns how many count, by task.
    """
    spec, recorder, limit = env.spec, _Recorder(actor, chunk, keep), ATTEMPTS_PER_SUCCESS * per_task
    counted = {task.index: 0 for task in spec.tasks}
    tried, outcomes = dict(counted), dict(earlier or {})
    while plan := [
        (task, Episode(spec.suite, task, "train", index, draw=seed))
        for task in counted
        for index in range(tried[task], min(tried[task] + per_task - counted[task], limit))
    ]:
        left = [episode for _, episode in plan if episode not in outcomes]
        outcomes |= {each.episode: each.success for each in play(env, left, recorder, seed, on_finish=on_finish)}
        for task, episode in plan:
            tried[task] += 1
            counted[task] += failures or outcomes[episode]
    return counted

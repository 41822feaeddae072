"""Recording a simulator's scripted expert."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from vla_rl.contracts import Env, Episode, Observation, RunError, Step
from vla_rl.data.demonstrations import Demonstration
from vla_rl.rollout.play import Actor, Outcome, Playing, play

_ATTEMPTS_PER_SUCCESS = 20


class _Recorder(Actor):
    def __init__(self, env: Env, imperfection: float) -> None:
        self._env, self._imperfection = env, imperfection
        self.seen: dict[int, list[Observation]] = defaultdict(list)
        self.done: dict[int, list[np.ndarray]] = defaultdict(list)

    def act(self, observation: Observation, playing: Sequence[Playing]) -> np.ndarray:
        for row, each in enumerate(playing):
            self.seen[each.number].append(observation.take([row]))
        return self._env.expert_actions([each.slot for each in playing], self._imperfection)[:, None]

    def witness(self, step: Step, playing: Sequence[Playing]) -> None:
        for row, each in enumerate(playing):
            self.done[each.number].append(step.actions[row, 0])


def record_expert(
    env: Env, per_task: int, imperfection: float, seed: int, on_finish: Callable[[Outcome], None]
) -> list[Demonstration]:
    """The first `per_task` successes of each task on the `train` split. `seed` varies the expert's errors."""
    spec = env.spec
    kept: dict[int, list[Demonstration]] = {task.index: [] for task in spec.tasks}
    tried = dict.fromkeys(kept, 0)
    while plan := [
        Episode(spec.suite, task, "train", tried[task] + n, draw=seed)
        for task in kept
        for n in range(per_task - len(kept[task]))
    ]:
        if stuck := [episode.task for episode in plan if episode.index >= _ATTEMPTS_PER_SUCCESS * per_task]:
            raise RunError(
                f"The expert solved '{spec.task(stuck[0]).name}' {len(kept[stuck[0]])} times in "
                f"{tried[stuck[0]]} attempts. Lower expert.imperfection, or raise sim.max_steps."
            )
        recorder = _Recorder(env, imperfection)
        for number, outcome in enumerate(play(env, plan, recorder, seed, on_finish=on_finish)):
            tried[outcome.episode.task] += 1
            if outcome.success:
                observation, actions = (
                    Observation.concat(recorder.seen[number]),
                    np.stack(recorder.done[number]),
                )
                kept[outcome.episode.task].append(Demonstration(outcome.episode, observation, actions))
    return [each for demonstrations in kept.values() for each in demonstrations]

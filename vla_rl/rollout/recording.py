"""Recording the episodes of whoever acts, around the environment, with an observation before and after each action."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from vla_rl.contracts import Array, Env, Episode, Observation, RunError, Step, to_numpy
from vla_rl.data.demonstration import Actor, Demonstration
from vla_rl.envs.wrapper import EnvWrapper
from vla_rl.rollout.play import EpisodeState, Outcome, Player, play

ATTEMPTS_PER_SUCCESS = 20

Keep = Callable[[Demonstration], object]
"""Takes each episode as it ends, before its last step is reported."""


@dataclass
class _Running:
    """What has been recorded of an episode under way."""

    episode: Episode
    version: int | None
    seen: list[Observation]
    chunks: list[dict[str, np.ndarray]] = field(default_factory=list)  # by the field of a `Demonstration`
    steps: int = 0


class Recorder(EnvWrapper):
    """Hands each finished episode of `env` to `keep`, and holds only those under way. Its caller sees no difference.

    Success is the environment's own verdict. With `trusts_detector`, an episode that a detector ends is a success too,
    and otherwise it was cut short.
    """

    def __init__(self, env: Env, keep: Keep, actor: Actor, trusts_detector: bool = False) -> None:
        super().__init__(env)
        self._keep, self._actor, self._trusts_detector = keep, actor, trusts_detector
        self.version: int | None = None  # of the policy, for the episodes that begin from now on
        self._running: dict[int, _Running] = {}  # by slot
        self._asked: deque[tuple[np.ndarray, int]] = deque()  # each submission's actions and `frames`

    def submit(self, slots: Sequence[int], actions: Array, frames: int = 1) -> None:
        if not self._submitted:  # an environment that loses episodes drops all submissions
            self._asked.clear()
        proposed = to_numpy(actions).astype(np.float32)
        super().submit(slots, actions, max(frames, *proposed.shape[1:2]))
        self._asked.append((proposed, frames))

    def on_reset(self, slots: list[int], episodes: Sequence[Episode], first: Observation) -> None:
        first = first.on_host()
        for row, (slot, episode) in enumerate(zip(slots, episodes, strict=True)):
            self._running[slot] = _Running(episode, self.version, [first.take([row])])

    def on_step(self, slots: list[int], step: Step) -> Step:
        (proposed, frames), trails = self._asked.popleft(), []
        for row, slot in enumerate(slots):
            running, trail = self._running[slot], self._trail(step, row)
            if frames > 1:
                trails.append(self._as_asked(trail, running, bool(step.terminated[row]), proposed.shape[1], frames))
            self._note(running, step, row, proposed[row], trail)
            if step.terminated[row] or step.truncated[row]:
                self._keep(self._finished(self._running.pop(slot), step, row))
        return replace(step, trails=tuple(trails))

    def _trail(self, step: Step, row: int) -> Observation:
        """Return the observation after each of the row's actions."""
        steps, trail = int(step.steps[row]), step.trails[row] if step.trails else step.observation.take([row])
        if len(trail) < steps:
            raise RunError(
                f"{self.spec.choice} returned {len(trail)} observations for {steps} actions, so its episodes cannot be "
                "recorded. Its `Step.trails` must hold the observation after each of a chunk's last `frames` actions."
            )
        return trail.take(range(len(trail) - steps, len(trail)))

    def _as_asked(
        self, trail: Observation, running: _Running, terminated: bool, chunk: int, frames: int
    ) -> Observation:
        """Return the part of `trail` that the caller would have got. A simulator cannot foresee an ending."""
        planned = len(trail)
        if terminated and self.spec.group != "robot":
            planned = min(chunk, self.spec.task_of(running.episode).max_steps - running.steps)
        return trail.take(range(min(max(planned - frames, 0), len(trail) - 1), len(trail)))

    def _note(self, running: _Running, step: Step, row: int, proposed: np.ndarray, trail: Observation) -> None:
        steps = len(trail)
        given = {name: getattr(step, name) for name in ("actions", "rewards", "env_rewards", "intervened")}
        chunk = {name: to_numpy(values[row])[:steps].copy() for name, values in given.items() if values is not None}
        chunk.setdefault("intervened", np.zeros(steps, bool))
        running.chunks.append(chunk | {"proposed": proposed[:steps].copy(), "chunk_starts": np.arange(steps) == 0})
        running.seen.append(trail.on_host())
        running.steps += steps

    def _finished(self, running: _Running, step: Step, row: int) -> Demonstration:
        names = set.intersection(*map(set, running.chunks))
        by_step = {name: np.concatenate([chunk[name] for chunk in running.chunks]) for name in names}
        detected = bool(step.success[row])
        own = detected if step.env_success is None else bool(step.env_success[row])
        diverged = step.diverged is not None and bool(step.diverged[row])
        success = (own or (detected and self._trusts_detector)) and not diverged
        episode = running.episode
        return Demonstration.in_memory(
            f"task {episode.task}, start {episode.index}",
            Observation.concat(running.seen),
            episode=episode,
            actor=self._actor,
            version=running.version,
            success=success,
            terminated=success or diverged or (bool(step.terminated[row]) and not detected),
            diverged=diverged,
            **by_step,
        )


class Expert(Player):
    """Plays the environment's scripted expert, one action at a time."""

    def __init__(self, env: Env, imperfection: float) -> None:
        self._env, self._imperfection = env, imperfection

    def act(self, observation: Observation, playing: Sequence[EpisodeState]) -> np.ndarray:
        return self._env.expert_actions([each.slot for each in playing], self._imperfection)[:, None]


def play_until_solved(
    env: Recorder,
    player: Player,
    per_task: int,
    seed: int,
    on_finish: Callable[[Outcome], None],
    failures: bool = False,
    earlier: Mapping[Episode, bool] | None = None,
) -> dict[int, int]:
    """Play each task on the `train` split until it has `per_task` successes, as far as the attempts allow.

    `seed` varies the player's noise. With `failures`, each attempt counts whatever its outcome. `earlier` ones are not
    played again. Returns how many count, by task.
    """
    spec, limit = env.spec, ATTEMPTS_PER_SUCCESS * per_task
    counted = {task.index: 0 for task in spec.tasks}
    tried, outcomes = dict(counted), dict(earlier or {})
    while plan := [
        (task, Episode(spec.suite, task, "train", index, draw=seed))
        for task in counted
        for index in range(tried[task], min(tried[task] + per_task - counted[task], limit))
    ]:
        left = [episode for _, episode in plan if episode not in outcomes]
        outcomes |= {each.episode: each.success for each in play(env, left, player, seed, on_finish=on_finish)}
        for task, episode in plan:
            tried[task] += 1
            counted[task] += failures or outcomes[episode]
    return counted

"""Success detectors and reward models, and the wrappers that give an environment their verdicts and rewards.

A detector decides success, and so ends episodes. A reward model changes only what learning maximises.
"""

from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from vla_rl.contracts import Array, Env, EnvSpec, Episode, InputError, Observation, Robot, RunError, Step, to_numpy
from vla_rl.contracts.errors import require_spelling
from vla_rl.data.demonstration import Demonstration
from vla_rl.envs.wrapper import EnvWrapper

Discount = Callable[[], float | None]
"""Returns `AlgorithmConfig.endless_discount`, which may be known only once the algorithm has started."""

_RECENT = 50
_WAITING_PAID = 2  # how many times a success earns what waiting beside the goal would have
_COUNTS = "reward_true_positives", "reward_false_positives", "reward_false_negatives"


class SuccessDetector(ABC):
    """Judges the observation after each chunk. An episode ends, with a reward of 1, at the first that it accepts."""

    @abstractmethod
    def verdicts(self, observation: Observation) -> np.ndarray:
        """Return bool `[B]`: whether each row shows the success of its instruction."""


class RewardModel:
    """Override either method, or both. A chunk earns `rewards(step) + progress(after) - progress(before)`."""

    def progress(self, observation: Observation) -> Array:
        """Return `[B]`: how far each episode has come. Only its changes are rewarded, so stalling earns nothing."""
        return np.zeros(len(observation))

    def rewards(self, step: Step) -> Array:
        """Return `[B]`: each chunk's reward apart from progress. By default that is 1 for a success."""
        return step.success

    def label(self, step: Step, before: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each chunk's whole reward `[B]` and the progress after it, given the progress `before` it.

        A chunk whose physics diverged earns nothing, since its last observation means nothing.
        """
        diverged = _diverged(step)
        after = self._checked("progress", self.progress(step.observation), diverged)
        after = np.where(diverged, before, after)
        return self._checked("rewards", self.rewards(step), diverged) + after - before, after

    def checked_progress(self, observation: Observation) -> np.ndarray:
        return self._checked("progress", self.progress(observation), np.zeros(len(observation), bool))

    def _checked(self, method: str, returned: Array, ignored: np.ndarray) -> np.ndarray:
        values, name, rows = _as_array(returned).astype(np.float64), f"{type(self).__name__}.{method}", len(ignored)
        if values.shape != (rows,):
            raise RunError(
                f"{name} returned the shape {list(values.shape)}. It must be [{rows}]: one for each episode."
            )
        values[ignored] = 0.0
        if not np.isfinite(values).all():
            raise RunError(f"{name} returned {values[~np.isfinite(values)][0]}. It must return finite numbers.")
        return values


def _as_array(returned: Array) -> np.ndarray:
    return to_numpy(returned) if hasattr(returned, "detach") else np.asarray(returned)


def _diverged(step: Step) -> np.ndarray:
    return np.zeros(len(step.steps), bool) if step.diverged is None else to_numpy(step.diverged)


def _at_last_action(step: Step, rewards: np.ndarray) -> np.ndarray:
    """Return `[B, C]`, with each chunk's reward `[B]` at its last executed action."""
    last = np.arange(step.rewards.shape[1]) == to_numpy(step.steps)[:, None] - 1
    return (last * rewards[:, None]).astype(np.float32)


class ClassifiedEnv(EnvWrapper):
    """An environment whose success is the verdict of `detector`.

    An episode that the detector accepts ends there, whatever `env` says. One that `env` ends in a success which the
    detector does not see cannot go on, and is truncated without a reward.
    """

    def __init__(self, env: Env, detector: SuccessDetector) -> None:
        super().__init__(env)
        self.detector = detector
        self._accepted: set[int] = set()  # slots whose episode is over, though `env` may not know
        self._verdicts: Counter[tuple[bool, bool]] = Counter()  # chunks by (the detector's, the environment's)
        self._deserved: deque[bool] = deque(maxlen=_RECENT)  # the environment's verdict on each rewarded episode

    def on_reset(self, slots: list[int], episodes: Sequence[Episode], first: Observation) -> None:
        self._accepted -= set(slots)

    def submit(self, slots: Sequence[int], actions: Array, frames: int = 1) -> None:
        if idle := [slot for slot in slots if slot in self._accepted]:
            raise ValueError(f"Slots {idle} have no running episode; reset them first.")
        super().submit(slots, actions, frames)

    def on_step(self, slots: list[int], step: Step) -> Step:
        own, terminated, truncated = (to_numpy(flags) for flags in (step.success, step.terminated, step.truncated))
        success = _as_array(self.detector.verdicts(step.observation))
        if success.dtype != bool or success.shape != own.shape:
            raise RunError(
                f"{type(self.detector).__name__}.verdicts returned {success.dtype} {list(success.shape)}. It must be "
                f"bool {list(own.shape)}: compare a score with a threshold."
            )
        success = success & ~_diverged(step)
        if isinstance(self.env, Robot):  # a stop, a reflex or the operator's "keep" is final
            success = success & ~(terminated & ~own)
        for row in np.flatnonzero(success):
            self._accepted.add(slots[row])
            self.env.accept(slots[row])
        self._verdicts.update(zip(success.tolist(), own.tolist(), strict=True))
        self._deserved.extend(own[success].tolist())
        return replace(
            step,
            rewards=_at_last_action(step, success),
            success=success,
            env_success=own,
            terminated=success | (terminated & ~own),
            truncated=~success & (truncated | own),
        )

    @property
    def exploited(self) -> bool:
        """Whether the environment disagrees with most of the latest rewards."""
        return len(self._deserved) == _RECENT and sum(self._deserved) < _RECENT / 2

    def agreement(self) -> dict[str, float]:
        """How the verdicts since the last call compare with the environment's own, in episodes."""
        verdicts, self._verdicts = self._verdicts, Counter()
        counts = verdicts[True, True], verdicts[True, False], verdicts[False, True]
        return joint_agreement([dict(zip(_COUNTS, counts, strict=True))])


def joint_agreement(parts: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """The counts of `ClassifiedEnv.agreement` added up, and their rates. A rate of no episodes is left out."""
    counts = {name: sum(part.get(name, 0) for part in parts) for name in _COUNTS}
    both, false, missed = counts.values()
    rates = {"reward_precision": both + false, "reward_recall": both + missed}
    return counts | {name: both / total for name, total in rates.items() if total}


def _actions_to_come(gamma: float | None, left: Array, chunk: int) -> Array:
    """Return the actions that an ending forgoes: those `left` until the step limit, or a critic's whole horizon."""
    return left if gamma is None or gamma == 1 else chunk / (1 - gamma)


class DenseRewardEnv(EnvWrapper):
    """Values the rest of an episode that the toolkit ends, so that the ending teaches nothing false."""

    def __init__(self, env: Env, discount: Discount) -> None:
        super().__init__(env)
        self._discount = discount
        self._left = np.zeros(env.slots, np.int64)  # actions until the step limit, by slot
        self._latest = np.full(env.slots, np.nan)  # the reward of the latest action, by slot
        self._lowest = 0.0  # of any action so far

    def on_reset(self, slots: list[int], episodes: Sequence[Episode], first: Observation) -> None:
        self._left[slots] = [self.spec.task_of(episode).max_steps for episode in episodes]
        self._latest[slots] = np.nan

    def rest(
        self, slots: list[int], step: Step, rewards: np.ndarray, unpaid: np.ndarray | int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Note a step's `rewards` `[B, C]`. Returns `[B]` twice: the pay of waiting, and the cost of a divergence.

        Both repeat the reward before the last action for the rest of the episode: the first if it is positive, the
        second if it is negative. To a critic that looks past the step limit, that rest is 1 / (1 - gamma) chunks.
        A divergence also costs the `unpaid` actions of its own step, which earned nothing.
        """
        steps, rows = to_numpy(step.steps), np.arange(len(slots))
        history = np.column_stack([self._latest[slots], rewards])
        self._left[slots] -= steps
        self._latest[slots], self._lowest = history[rows, steps], min(self._lowest, float(rewards.min()))
        actions = _actions_to_come(self._discount(), self._left[slots], rewards.shape[1])
        rate = np.nan_to_num(history[rows, steps - 1], nan=self._lowest)  # a first action has none before it
        return rate.clip(min=0) * actions, np.where(_diverged(step), rate.clip(max=0) * (actions + unpaid), 0.0)


class ModelRewardEnv(DenseRewardEnv):
    """An environment whose rewards are those of `model`."""

    def __init__(self, env: Env, model: RewardModel, discount: Discount = lambda: None) -> None:
        super().__init__(env, discount)
        require_spelling(model, RewardModel, "progress", "rewards")
        self.model, self._progress = model, np.zeros(env.slots)

    def on_reset(self, slots: list[int], episodes: Sequence[Episode], first: Observation) -> None:
        super().on_reset(slots, episodes, first)
        self._progress[slots] = self.model.checked_progress(first)

    def on_step(self, slots: list[int], step: Step) -> Step:
        before, steps = self._progress[slots], to_numpy(step.steps)
        rewards, self._progress[slots] = self.model.label(step, before)
        per_action = (rewards - (self._progress[slots] - before)) / steps.clip(min=1)
        # The model judges whole chunks, so one that diverged repeats the cost of the chunk before, from its start.
        per_action = np.where(_diverged(step), np.nan_to_num(self._latest[slots], nan=self._lowest), per_action)
        _, cost = self.rest(slots, step, per_action[:, None].repeat(step.rewards.shape[1], axis=1), unpaid=steps)
        return replace(step, rewards=_at_last_action(step, rewards + cost))


class OwnRewards(RewardModel):
    """`reward=env` for stored episodes: the simulator's own numbers, and what `OwnRewardEnv` adds for a success."""

    def __init__(self, spec: EnvSpec, pays_rest: bool, discount: Discount) -> None:
        self._limits = {task.instruction: task.max_steps for task in spec.tasks}
        self._pays_rest, self._discount = pays_rest, discount

    def rewards(self, step: Step) -> Array:
        if step.env_rewards is None:
            raise InputError("reward=env cannot label a step that lacks `Step.env_rewards`.")
        return to_numpy(step.env_rewards).sum(axis=1)

    def of_episode(self, episode: Demonstration, chunk: int) -> np.ndarray:
        """Return the reward `[T]` of each action, for an agent that takes `chunk` of them in a step."""
        assert episode.env_rewards is not None
        rewards = episode.env_rewards.astype(np.float32)
        if episode.success and self._pays_rest and len(rewards) > 1:
            left = max(self._limits[episode.low_dim.instructions[0]] - len(rewards), 0)
            rewards[-1] += _WAITING_PAID * max(rewards[-2], 0.0) * _actions_to_come(self._discount(), left, chunk)
        return rewards


class OwnRewardEnv(DenseRewardEnv):
    """An environment whose rewards are the simulator's own numbers.

    A success ends the episode, and with it a stream of positive rewards, so waiting beside the goal would pay more than
    reaching it. With `pays_rest`, a success also earns twice what waiting would have. Once would be a tie, within
    which a policy drifts away from succeeding.
    """

    def __init__(self, env: Env, pays_rest: bool, discount: Discount = lambda: None) -> None:
        super().__init__(env, discount)
        self._pays_rest, self.model = pays_rest, OwnRewards(env.spec, pays_rest, discount)

    def on_step(self, slots: list[int], step: Step) -> Step:
        if step.env_rewards is None:
            raise InputError(
                f"reward=env needs the simulator's own rewards, and {self.spec.choice} gives none. Leave it out, or "
                "give your simulator `World.reward`, `WorldBatch.rewards` or `Step.env_rewards`."
            )
        rewards = to_numpy(step.env_rewards)
        if not np.isfinite(rewards).all():
            raise RunError(f"{self.spec.choice} gave a reward of {rewards[~np.isfinite(rewards)][0]}. Correct that.")
        waiting, cost = self.rest(slots, step, rewards, unpaid=1)
        ending = np.where(to_numpy(step.success) & self._pays_rest, _WAITING_PAID * waiting, cost)
        return replace(step, rewards=rewards + _at_last_action(step, ending))

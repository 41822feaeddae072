"""An environment whose success and reward are a classifier's."""

from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from vla_rl.contracts import Env, Episode, Observation, Step, Video
from vla_rl.contracts.arrays import Array, to_numpy
from vla_rl.contracts.errors import EpisodeLost
from vla_rl.contracts.robot import Robot
from vla_rl.success.classifier import Classifier

_RECENT = 50
_COUNTS = "reward_true_positives", "reward_false_positives", "reward_false_negatives"


class ClassifiedEnv(Env):
    """Judges each chunk's last frame. It does not own `env`, so closing it leaves `env` open.

    An episode that the classifier accepts ends there, whatever `env` says. One that `env` ends in a success which
    the classifier does not see cannot go on, and is truncated without a reward.
    """

    def __init__(self, env: Env, classifier: Classifier) -> None:
        classifier.inputs.check(env.spec)
        self.spec, self.slots, self._groups = env.spec, env.slots, env._groups
        self.workers, self.host_bytes, self.gpu_bytes = env.workers, env.host_bytes, env.gpu_bytes
        self._env, self.classifier = env, classifier
        self._submitted: deque[list[int]] = deque()
        self._accepted: set[int] = set()  # slots whose episode is over, though `env` may not know
        self._verdicts: Counter[tuple[bool, bool]] = Counter()  # chunks by (the classifier's, the environment's)
        self._deserved: deque[bool] = deque(maxlen=_RECENT)  # the environment's verdict on each rewarded episode

    def reset(self, slots: Sequence[int], episodes: Sequence[Episode], film: Collection[int] = ()) -> Observation:
        return self._begin_reset(slots, episodes, film)()

    def _begin_reset(
        self, slots: Sequence[int], episodes: Sequence[Episode], film: Collection[int] = ()
    ) -> Callable[[], Observation]:
        self._accepted -= set(slots)
        with self._in_step():
            return self._in_step()(self._env._begin_reset(slots, episodes, film))

    def submit(self, slots: Sequence[int], actions: Array, frames: int = 1) -> None:
        if idle := [slot for slot in slots if slot in self._accepted]:
            raise ValueError(f"Slots {idle} have no running episode; reset them first.")
        with self._in_step():
            self._env.submit(slots, actions, frames)
        self._submitted.append(list(slots))

    def wait(self) -> Step:
        with self._in_step():
            slots, step = self._submitted.popleft(), self._env.wait()
        own, terminated, truncated = (to_numpy(flags) for flags in (step.success, step.terminated, step.truncated))
        success = self.classifier.verdicts(step.observation)
        if isinstance(self._env, Robot):  # a stop, a reflex or the operator's "keep" is final
            success = success & ~(terminated & ~own)
        for row in np.flatnonzero(success):
            self._accepted.add(slots[row])
            self._env.accept(slots[row])
        self._verdicts.update(zip(success.tolist(), own.tolist(), strict=True))
        self._deserved.extend(own[success].tolist())
        last = np.arange(step.rewards.shape[1]) == to_numpy(step.steps)[:, None] - 1
        return replace(
            step,
            rewards=(last & success[:, None]).astype(np.float32),
            success=success,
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

    def video(self, slot: int) -> Video | None:
        with self._in_step():
            return self._env.video(slot)

    def expert_actions(self, slots: Sequence[int], imperfection: float) -> Array:
        return self._env.expert_actions(slots, imperfection)

    def landmarks(self, slots: Sequence[int]) -> Array:
        return self._env.landmarks(slots)

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        """An environment that loses episodes drops all submissions."""
        try:
            yield
        except EpisodeLost:
            self._submitted.clear()
            raise


def joint_agreement(parts: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """The counts of `ClassifiedEnv.agreement` added up, and their rates. A rate of no episodes is left out."""
    counts = {name: sum(part.get(name, 0) for part in parts) for name in _COUNTS}
    both, false, missed = counts.values()
    rates = {"reward_precision": both + false, "reward_recall": both + missed}
    return counts | {name: both / total for name, total in rates.items() if total}

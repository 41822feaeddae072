"""The named evaluation protocols, and the start that follows from an episode's identity."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from vla_rl.contracts import SPLITS, Episode, InputError, unknown
from vla_rl_sims.libero.suites import OFFICIAL_STATES, STEP_LIMITS, official_states

SETTLING_ACTION = np.array([0.0, 0.0, 0.0, 0.0, 0.0, 0.0, -1.0])

_ARM = slice(1, 8)  # in a state of time, qpos and qvel
_ARM_NOISE_RAD = 0.02  # the spread of each joint in the official states


@dataclass(frozen=True)
class Protocol:
    owner: str  # whose it is, for people
    step_limits: Mapping[str, int]  # actions per episode, by suite
    settling_steps: int = 10


PROTOCOLS = {
    "standard": Protocol("the standard", STEP_LIMITS),
    "lerobot": Protocol("LeRobot's", {**STEP_LIMITS, "libero_spatial": 280}),
    # RLinf sets a limit in each recipe. These are π0's; libero_90 has none, and keeps its environment's default.
    "rlinf": Protocol(
        "RLinf's",
        {"libero_spatial": 240, "libero_object": 240, "libero_goal": 320, "libero_10": 480, "libero_90": 512},
        settling_steps=15,
    ),
}


@dataclass(frozen=True)
class Start:
    """`seed` makes LIBERO sample a layout. An `official` state then replaces all of it but the fixtures."""

    seed: tuple[int, int]  # 64 bits, in the 32-bit words that NumPy's global generator takes
    official: np.ndarray | None

    @classmethod
    def of(cls, episode: Episode, train_on_test_states: bool = False) -> "Start":
        if episode.split not in SPLITS:
            raise unknown("split", episode.split, SPLITS)
        if episode.split == "train" and train_on_test_states:
            episode = Episode(episode.suite, episode.task, "test", episode.index % OFFICIAL_STATES)
        seed = divmod(episode.start_seed, 2**32)
        if episode.split != "test":
            return cls(seed, None)
        if not 0 <= episode.index < OFFICIAL_STATES:
            raise InputError(
                f"Test episode {episode.index} was asked for, but a LIBERO task has {OFFICIAL_STATES} "
                f"official start states. Set eval.episodes to at most {OFFICIAL_STATES}."
            )
        return cls(seed, official_states(episode.suite, episode.task)[episode.index])

    def state(self, sampled: np.ndarray) -> np.ndarray:
        """The state to load, given the one that LIBERO sampled from `seed`."""
        if self.official is not None:
            return self.official
        state = sampled.copy()
        state[_ARM] += np.random.default_rng(self.seed).normal(0.0, _ARM_NOISE_RAD, state[_ARM].shape)
        return state

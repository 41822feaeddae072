"""Checking whether evaluated episodes start as training episodes did, by comparing their first observations."""

import hashlib
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from vla_rl.contracts import Env, Episode, EpisodeLost, Observation, SimConfig
from vla_rl.evaluation.plans import SuitePlan
from vla_rl.policy import SeenStartStates
from vla_rl.policy.start_states import UNSEEDED_STARTS, TrainingOverlap

Digests = Callable[[Sequence[Episode]], list[str]]

_RESETS = 128  # for each suite. Among so many draws from 2,500 starts, two are equal 24 times in 25.
_LEAST_RESETS = 8  # for each task
_SHARED = (
    "Evaluated episodes of {} begin with the very observations that the policy's training episodes begin with, so "
    "success is not a held-out score. Draw each start from the episode's seed, out of many."
)
_FEW = (
    "Different episodes of {} begin with the same observation, so it has few start states, and those evaluated may "
    "have occurred in training. Draw each start from the episode's seed, out of many."
)


def checked_overlap(seen: SeenStartStates, sim: SimConfig, suite: SuitePlan, digests: Digests) -> TrainingOverlap:
    """Return whether a policy that has `seen` these start states is evaluated on any of them in `suite`.

    The episodes' numbers decide, if the simulator is known to give each its own start. Otherwise `digests` resets some
    episodes, and their first observations are compared.
    """
    by_number = seen.overlap([(suite.spec, suite.episodes)])
    first_seen = [Episode(*entry) for entry in seen.met if entry[0] == suite.spec.suite]
    if not seen.met or by_number[0] == "some" or UNSEEDED_STARTS in by_number[1] or sim.distinct_starts:
        return by_number
    return worst_overlap([by_number, _overlap_by_observation(suite, first_seen, digests)])


def worst_overlap(overlaps: Iterable[TrainingOverlap]) -> TrainingOverlap:
    """Combine the verdicts of several suites, or of several kinds of evidence, and keep the caveats of the worst."""
    found = list(overlaps)
    verdict = max((verdict for verdict, _ in found), key=["none", "unknown", "some"].index)
    return verdict, list(dict.fromkeys(caveat for each, caveats in found if each == verdict for caveat in caveats))


def start_digests(env: Env, episodes: Sequence[Episode]) -> list[str]:
    """Return a hash of each episode's first observation. No action is executed."""
    digests: list[str] = []
    while batch := episodes[len(digests) : len(digests) + env.slots]:
        try:
            first = env.reset(range(len(batch)), batch).on_host()
        except EpisodeLost:  # the worker was restarted, and gives up by itself if that never helps
            continue
        digests += [_digest(first.take([row])) for row in range(len(batch))]
    return digests


def _overlap_by_observation(suite: SuitePlan, first_seen: Sequence[Episode], digests: Digests) -> TrainingOverlap:
    """Compare first observations. `first_seen` holds the policy's first training episode of each task and split.

    If it is empty, the evaluated starts are still checked for repeats: the policy may know the suite by another name.
    """
    if digests(suite.episodes[:1]) != digests(suite.episodes[:1]):
        return "unknown", [UNSEEDED_STARTS]
    resets, repeats = max(_RESETS // len(suite.spec.tasks), _LEAST_RESETS), False
    for task in suite.spec.tasks:
        firsts = [each for each in first_seen if each.task == task.index and each.split != "test"]
        evaluated = [each for each in suite.episodes if each.task == task.index][: resets // 2]
        count = (resets - len(evaluated)) // max(len(firsts), 1)
        trained = [Episode(e.suite, e.task, e.split, e.index + n) for e in firsts for n in range(count)]
        in_eval, in_training = digests(evaluated), digests([each for each in trained if each not in evaluated])
        if set(in_eval) & set(in_training):
            return "some", [_SHARED.format(suite.title)]
        repeats |= len({*in_eval, *in_training}) < len(in_eval) + len(in_training)
    return ("unknown", [_FEW.format(suite.title)]) if repeats else ("none", [])


def _digest(observation: Observation) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for values in (*observation.images.values(), *observation.state.values()):
        digest.update(np.ascontiguousarray(values).tobytes())
    return digest.hexdigest()

"""Whether an environment's splits really begin differently, from the first observations themselves."""

import hashlib
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from vla_rl.contracts import Env, Episode, EpisodeLost, Observation, SimConfig
from vla_rl.evaluation.plans import SuitePlan
from vla_rl.policy import SeenStartStates
from vla_rl.policy.start_states import UNTIED, TrainingOverlap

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


def start_digests(env: Env, episodes: Sequence[Episode]) -> list[str]:
    """A hash of each episode's first observation. No action is executed."""
    digests: list[str] = []
    while batch := episodes[len(digests) : len(digests) + env.slots]:
        try:
            first = env.reset(range(len(batch)), batch).on_host()
        except EpisodeLost:  # the worker was restarted, and gives up by itself if that never helps
            continue
        digests += [_digest(first.take([row])) for row in range(len(batch))]
    return digests


def checked_overlap(exposure: SeenStartStates, sim: SimConfig, suite: SuitePlan, digests: Digests) -> TrainingOverlap:
    """What the episodes' numbers say, unless the starts do not follow from them as they should."""
    by_number = exposure.overlap([(suite.spec, suite.episodes)])
    met = [Episode(*place) for place in exposure.met if place[0] == suite.spec.suite]
    if not exposure.met or by_number[0] == "some" or UNTIED in by_number[1] or sim.distinct_starts:
        return by_number
    return worst([by_number, _observed(suite, met, digests)])


def worst(overlaps: Iterable[TrainingOverlap]) -> TrainingOverlap:
    """Of several suites, or of several kinds of evidence."""
    found = list(overlaps)
    verdict = max((verdict for verdict, _ in found), key=["none", "unknown", "some"].index)
    return verdict, list(dict.fromkeys(caveat for each, caveats in found if each == verdict for caveat in caveats))


def _observed(suite: SuitePlan, met: Sequence[Episode], digests: Digests) -> TrainingOverlap:
    """`met` holds the first episode that the policy has met in each task and split.

    With none, the evaluated starts are still checked for repeats: the policy may know the suite by another name.
    """
    if digests(suite.episodes[:1]) != digests(suite.episodes[:1]):
        return "unknown", [UNTIED]
    resets, repeats = max(_RESETS // len(suite.spec.tasks), _LEAST_RESETS), False
    for task in suite.spec.tasks:
        firsts = [each for each in met if each.task == task.index and each.split != "test"]
        evaluated = [each for each in suite.episodes if each.task == task.index][: resets // 2]
        count = (resets - len(evaluated)) // max(len(firsts), 1)
        trained = [Episode(e.suite, e.task, e.split, e.index + n) for e in firsts for n in range(count)]
        ours, theirs = digests(evaluated), digests([each for each in trained if each not in evaluated])
        if set(ours) & set(theirs):
            return "some", [_SHARED.format(suite.title)]
        repeats |= len({*ours, *theirs}) < len(ours) + len(theirs)
    return ("unknown", [_FEW.format(suite.title)]) if repeats else ("none", [])


def _digest(observation: Observation) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for values in (*observation.images.values(), *observation.state.values()):
        digest.update(np.ascontiguousarray(values).tobytes())
    return digest.hexdigest()

"""A few episodes of the policy, and a rehearsal of the planned run's memory and time. No weight changes."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from vla_rl.algorithms.base import Algorithm
from vla_rl.algorithms.on_policy import OnPolicy
from vla_rl.contracts import Env, EnvSpec, Episode, InputError, Observation, RunError
from vla_rl.diagnosis.findings import fault_from, unchecked
from vla_rl.diagnosis.transforms import FrameTransform
from vla_rl.evaluation.evaluate import AgentPlayer
from vla_rl.evaluation.statistics import score
from vla_rl.policy import Agent
from vla_rl.rollout.collector import Collector, Rollout, RolloutRequest, chunks_per_episode
from vla_rl.rollout.contexts import ContextCache
from vla_rl.rollout.play import EpisodeState, Outcome, play
from vla_rl.training.plan import Duration, Workload
from vla_rl.training.preflight import Finding
from vla_rl.training.settings import RLSettings


def play_trial(env: Env, plan: Sequence[Episode], agent: Agent, seed: int, view: FrameTransform) -> list[Outcome]:
    """The agent sees through `view`. The first episode is filmed."""
    return play(env, plan, _Viewing(agent, view), seed, film=plan[:1])


def check_trial(outcomes: Sequence[Outcome], corrected: Sequence[Outcome] | None) -> Finding:
    """So few episodes prove no fault. `corrected` are the same ones, played with the frames that the policy needs."""
    wins = sum(each.success for each in outcomes)
    text = f"{wins} of {len(outcomes)} val episodes succeed."
    if corrected is not None:
        text += f" With corrected frames, {sum(each.success for each in corrected)} do."
    if wins or any(each.success for each in corrected or ()):
        return Finding("trial", "ok", text)
    high = score(each.success for each in outcomes).ci95[1]
    how = "RL needs some successes. Watch trial.mp4, raise doctor.episodes, or fine-tune with `vla-rl sft` first."
    return Finding("trial", "unknown", f"{text} So few cannot tell 0% from {high:.0%}.", how)


class _Viewing(AgentPlayer):
    def __init__(self, agent: Agent, view: FrameTransform) -> None:
        super().__init__(agent)
        self._view = view

    def act(self, observation: Observation, playing: Sequence[EpisodeState]) -> np.ndarray:
        return super().act(self._view.apply(observation.on_host()) if self._view.changes else observation, playing)


def rehearse(
    algorithm: Algorithm, settings: RLSettings, env: Env, plan: Sequence[Episode], deployed_wins: int | None
) -> Iterator[Finding]:
    """`deployed_wins` of the `plan` succeeded without exploration."""
    try:
        yield Finding("memory", "ok", " ".join(algorithm.prepare(env)))
    except InputError as error:
        yield fault_from("memory", error)
        return
    if not isinstance(algorithm, OnPolicy):
        yield from unchecked(
            ("time",), "Only on-policy algorithms are timed.", "`train` shows the time left as it goes."
        )
        return
    tried, count = len(plan), min(settings.algo.episodes, max(env.slots, len(plan)))  # every slot is busy, as in a run
    drawn = (replace(plan[n % tried], draw=n // tried) for n in range(count))
    plan = sorted(drawn, key=lambda episode: (episode.suite, episode.task))
    policy, rows = algorithm.policy, count * chunks_per_episode(env.spec, algorithm.policy)
    contexts = ContextCache(policy, rows, algorithm.capacity)
    collector, began = Collector(algorithm.sampler, contexts), time.perf_counter()
    wins = sum(each.success for each in collector.play(env, RolloutRequest(plan, settings.seed)))
    episode_s, rollout = (time.perf_counter() - began) / len(plan), collector.rollout()
    if wins == 0 and deployed_wins is not None and 2 * deployed_wins >= tried and min(count, tried) >= 8:
        text = f"No episode succeeds while exploring, though {deployed_wins} of {tried} do without."
        yield Finding("exploration", "warning", text, "Lower sampler.noise, or the sampler's temperature.")
    try:
        gap = algorithm.check_likelihoods(rollout)["likelihood_gap"]
        yield Finding("likelihood gap", "ok", f"The learner and the rollout differ by {gap:.1g} nats per coordinate.")
    except RunError as error:
        yield fault_from("likelihood gap", error)
    update_s = _learning_s(algorithm, rollout) * len(rollout.chunks) / len(plan)
    yield _time(settings, env.spec, episode_s, update_s)


def _learning_s(algorithm: OnPolicy, rollout: Rollout) -> float:
    """Return the seconds per chunk of one scoring without gradients, and one with them for each epoch."""
    index = torch.arange(len(rollout.rows))[: algorithm.micro_batch]
    spent = {}
    for learns in (True, True, False):  # the first pass warms up
        began = time.perf_counter()
        with torch.set_grad_enabled(learns):
            total = algorithm.score(rollout, index).log_probs.sum()
        if learns:
            total.backward()
        total.item()  # waits for a GPU
        spent[learns] = time.perf_counter() - began
    algorithm.optimizer.zero_grad()
    return (spent[False] + algorithm.config.epochs * spent[True]) / len(index)


def _time(settings: RLSettings, spec: EnvSpec, episode_s: float, update_s: float) -> Finding:
    """Both times are per episode."""
    duration = Duration(Workload.of(settings, spec), settings.algo.episodes * (episode_s + update_s), episode_s)
    text, hours = f"At this rehearsal's pace, the run takes {duration}.", settings.run.max_hours
    if hours is not None and duration.seconds > 2 * 3600 * hours:
        fix = f"run.max_hours={hours:g} will end it early. Raise that, or continue with run.resume=true."
        return Finding("time", "warning", text, fix)
    return Finding("time", "ok", text)

"""One iteration's episodes, wherever they are played and however many learners share them."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from vla_rl.contracts import Env, Episode, Observation
from vla_rl.distributed.group import LearnerGroup
from vla_rl.rollout.collector import Collector, Rollout
from vla_rl.rollout.contexts import ContextCache
from vla_rl.rollout.play import OnFinish, Outcome, noop
from vla_rl.rollout.remote import EpisodeResult, RemoteEnv, RolloutRequest
from vla_rl.sampling.base import Sampler, micro_batches


class Exploration:
    """Numbered places for `episodes` episodes, which are dealt to the learners in turn.

    Every learner hears of all outcomes, and keeps the chunks of its own. A `stale` one is begun before earlier
    iterations' updates are through.
    """

    def __init__(
        self,
        env: Env,
        sampler: Sampler,
        contexts: ContextCache,
        ranks: LearnerGroup,
        episodes: int,
        order: RolloutRequest,
        stale: bool = False,
    ) -> None:
        self._env, self._sampler, self._contexts, self._ranks = env, sampler, contexts, ranks
        self._order, self._stale = order, stale
        own = -(-episodes // ranks.size)
        self._collector = Collector(env, sampler, contexts, own, order.seed, order.progress, order.final_features)
        self._outcomes: dict[int, Outcome] = {}
        self.reward = 0.0  # of all that was played, replaced episodes too

    @property
    def inference_s(self) -> float:
        return self._collector.inference_s

    def play(
        self, plan: Sequence[Episode], places: Sequence[int] | None = None, on_finish: OnFinish = noop
    ) -> list[Outcome]:
        """Each episode replaces whatever was in its place."""
        return self.begin(plan, places)(on_finish)

    def begin(
        self, plan: Sequence[Episode], places: Sequence[int] | None = None
    ) -> Callable[[OnFinish], list[Outcome]]:
        """`play`, which may go on beside the caller until its result is called for."""
        ranks, places = self._ranks, range(len(plan)) if places is None else places
        own = {place: each for place, each in zip(places, plan, strict=True) if place % ranks.size == ranks.rank}
        play = self._begin_own(list(own.values()), [place // ranks.size for place in own])

        def finish(on_finish: OnFinish) -> list[Outcome]:
            if not self._outcomes:
                self._contexts.clear()  # of the iteration before
            outcomes = dict(zip(own, ranks.run_or_fail_all(lambda: play(on_finish)), strict=True))
            for theirs in ranks.all_gather(outcomes):
                self._outcomes |= theirs
            self.reward = ranks.sum(self._collector.reward)
            return [self._outcomes[place] for place in places]

        return finish

    def rollout(self, places: Sequence[int] | None = None) -> Rollout:
        ranks, places = self._ranks, sorted(self._outcomes) if places is None else places
        own = {number: place // ranks.size for number, place in enumerate(places) if place % ranks.size == ranks.rank}
        rollout = self._collector.rollout(list(own.values()))
        episode = torch.tensor(list(own), dtype=torch.long)[rollout.episode]
        outcomes = [self._outcomes[place] for place in places]
        return replace(rollout, episode=episode, outcomes=outcomes, stale=self._stale)

    def _begin_own(self, plan: list[Episode], places: list[int]) -> Callable[[OnFinish], list[Outcome]]:
        if not isinstance(self._env, RemoteEnv):
            return lambda on_finish: self._collector.play(plan, places, on_finish)
        order = replace(self._order, plan=plan, needs_observations=self._contexts.needs_observations)
        wait = self._env.order(order, self._sampler)
        return lambda on_finish: [self._accept(*pair) for pair in zip(places, wait(on_finish), strict=True)]

    @torch.no_grad()
    def _accept(self, place: int, delivery: EpisodeResult) -> Outcome:
        rows, seen = self._collector.adopt(place, delivery.outcome, delivery.chunks), delivery.seen
        if not isinstance(seen, Observation):
            self._contexts.put(rows, seen, None)
            return delivery.outcome
        began = time.perf_counter()
        for places, part in micro_batches(self._sampler, seen):
            self._contexts.put(rows[places], self._sampler.policy.encode(part), part)
        self._collector.inference_s += time.perf_counter() - began
        return delivery.outcome

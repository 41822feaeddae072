"""Inference actors: each holds a copy of the policy and has simulators of its own."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import ray
import torch

from vla_rl.contracts import EnvSpec, Episode, RunError
from vla_rl.distributed.config import RayRuntime
from vla_rl.distributed.device import set_up
from vla_rl.distributed.group import LearnerGroup
from vla_rl.evaluation.evaluate import EvalRequest
from vla_rl.policy import Model, require_open
from vla_rl.rollout.collector import RolloutRequest
from vla_rl.rollout.play import OnFinish, Outcome, count_actions, on_actions
from vla_rl.rollout.remote import EpisodeResult, RemoteCollector, RemoteEnv, play_request
from vla_rl.sampling.base import Sampler
from vla_rl.sampling.deployment import SampledPolicy
from vla_rl.training.backend import EnvStats, LocalBackend, RolloutBackend
from vla_rl.training.cluster import actors
from vla_rl.training.cluster.actors import ActorHandle, ActorLost, Pulse, Role
from vla_rl.training.cluster.simulators import open_simulators
from vla_rl.training.settings import RLSettings

_log = logging.getLogger("vla_rl")
_CLOSING_S = 15.0
Weights = Mapping[str, np.ndarray]


class InferenceActor(Role):
    """An inference actor's role. Each job brings the trainable weights, so a new actor can take any up."""

    def __init__(self, settings: RLSettings, runtime: RayRuntime, device: torch.device, player: int) -> None:
        self._settings, self._runtime, self._device, self._player = settings, runtime, device, player
        self._actions = 0

    def news(self) -> int:
        """How many actions it has played."""
        return self._actions

    def start(self) -> tuple[tuple[int, int, int], EnvStats]:
        """Returns its slots, workers and groups."""
        settings, runtime = self._settings, self._runtime
        set_up(self._device, actors.policies_here(self._device.type, runtime.count_actors()))
        env = open_simulators(settings.place, runtime, self._player, runtime.learners * runtime.inference)
        self._backend = LocalBackend(settings, env, self._device)
        policy = require_open(settings.policy.load(env.spec, self._device), "An inference actor")
        self._sampler = settings.sampler.build(policy)
        self._backend.agent = SampledPolicy(self._sampler)
        return (env.slots, env.workers, env.slot_groups), EnvStats()

    def preflight(self) -> tuple[tuple[str, ...], EnvStats]:
        return self._backend.preflight(self._sampler.policy), EnvStats()

    def measured_spec(self) -> tuple[EnvSpec, EnvStats]:
        with on_actions(self._count):
            return self._backend.measured_spec(), EnvStats()

    def start_digests(self, episodes: Sequence[Episode]) -> tuple[list[str], EnvStats]:
        return self._backend.start_digests(episodes), EnvStats()

    def explore(
        self, weights: Weights, request: RolloutRequest, needs_observations: bool
    ) -> tuple[list[EpisodeResult], EnvStats]:
        with on_actions(self._count):
            env, sampler = self._backend.rewarded_env, self._with(weights)
            return play_request(env, request, sampler, needs_observations, Pulse.beat), self._backend.take_stats()

    def evaluate(self, weights: Weights, request: EvalRequest) -> tuple[list[Outcome], EnvStats]:
        self._with(weights)
        with on_actions(self._count):
            return self._backend.evaluate(request, Pulse.beat), self._backend.take_stats()

    def close(self) -> None:
        self._backend.close()

    def _count(self, actions: int) -> None:
        self._actions += actions

    @torch.no_grad()
    def _with(self, weights: Weights) -> Sampler:
        for name, weight in self._sampler.trainable().items():
            weight.copy_(torch.tensor(weights[name]))
        return self._sampler


@dataclass(eq=False)
class _Job:
    call: tuple[Any, ...]
    number: int


class _Supervised:
    """An actor that is lost is replaced, and its open jobs are done again with the weights that they had."""

    def __init__(self, connect: Callable[[], ActorHandle], runtime: RayRuntime, stats: list[EnvStats]) -> None:
        self._connect, self._runtime, self._stats = connect, runtime, stats
        self._actor, self._losses = connect(), 0
        self.stands_for = 0  # so many actors are taken to keep its pace
        self._actions = 0
        self._open: list[_Job] = []
        self.started = self.submit("start")

    def submit(self, *call: Any) -> _Job:
        self._open.append(job := _Job(call, self._actor.submit(*call)))
        return job

    def result(self, job: _Job) -> Any:
        while True:
            try:
                if self.started in self._open and job is not self.started:
                    self._wait(self.started)
                return self._wait(job)
            except ActorLost as lost:
                self._replace(lost)

    def close(self) -> None:
        """One that is busy is not waited for."""
        if not self._open:
            with suppress(RunError):
                number, deadline = self._actor.submit("close"), time.monotonic() + _CLOSING_S
                while time.monotonic() < deadline and not self._actor.poll(number).done:
                    pass
        self._actor.kill()

    def _wait(self, job: _Job) -> Any:
        while not (status := self._actor.poll(job.number)).done:
            if self.stands_for and status.news > self._actions:
                count_actions((status.news - self._actions) * self.stands_for)
            self._actions = status.news
        self._open.remove(job)
        if status.error is not None:
            raise status.error
        result, stats = status.result
        self._stats.append(stats)
        if job is not self.started:
            self._losses = 0
        return result

    def _replace(self, lost: ActorLost) -> None:
        self._actor.kill()
        self._losses += 1
        if self._losses > self._runtime.restarts:
            raise RunError(f"{lost} That is {self._losses} times in a row. See `ray status` and its node's logs.")
        _log.warning("%s It is restarted, and its episodes are retried.", lost)
        self._stats.append(EnvStats(restarts=1))
        self._actor = self._connect()
        self._open = [self.started, *(job for job in self._open if job is not self.started)]
        for job in self._open:
            job.number = self._actor.submit(*job.call)


class RemoteBackend(RolloutBackend, RemoteEnv):
    """One learner's inference actors. Episodes are dealt to them in turn."""

    collector = RemoteCollector

    def __init__(self, settings: RLSettings, runtime: RayRuntime, ranks: LearnerGroup, device: torch.device) -> None:
        self.env = self.rewarded_env = self
        self.spec, self.staleness = settings.place.spec(), runtime.staleness
        self._stats: list[EnvStats] = []

        def connect(player: int) -> Callable[[], ActorHandle]:
            def start() -> ActorHandle:
                options = actors.for_policy(device.type, ranks.size + player, runtime.count_actors())
                role = InferenceActor, settings, runtime, device, player
                return ActorHandle(f"Inference actor {player}", options, runtime.timeout_s, *role)

            return start

        players = range(ranks.rank * runtime.inference, (ranks.rank + 1) * runtime.inference)
        self._actors = [_Supervised(connect(player), runtime, self._stats) for player in players]
        self._actors[0].stands_for = len(self._actors)  # the others are asked only once it has finished
        try:
            self.slots, self.workers, self.slot_groups = min([actor.result(actor.started) for actor in self._actors])
        except BaseException:
            self.close()
            raise

    def preflight(self, policy: Model) -> tuple[str, ...]:
        return self._actors[0].result(self._actors[0].submit("preflight"))

    def measured_spec(self) -> EnvSpec:
        return self._actors[0].result(self._actors[0].submit("measured_spec"))

    def start_digests(self, episodes: Sequence[Episode]) -> list[str]:
        return self._actors[0].result(self._actors[0].submit("start_digests", episodes))

    def request(
        self, request: RolloutRequest, sampler: Sampler, needs_observations: bool
    ) -> Callable[[OnFinish], list[EpisodeResult]]:
        count = len(self._actors)
        shares = [replace(request, plan=request.plan[n::count]) for n in range(count)]
        wait = self._deal("explore", sampler, shares, needs_observations)

        def finish(on_finish: OnFinish) -> list[EpisodeResult]:
            parts = wait()
            results = [parts[place % count][place // count] for place in range(len(request.plan))]
            for each in results:
                on_finish(each.outcome)
            return results

        return finish

    def evaluate(self, request: EvalRequest, on_finish: OnFinish) -> list[Outcome]:
        assert isinstance(self.agent, SampledPolicy)
        count = len(self._actors)
        parts = self._deal("evaluate", self.agent.sampler, [request.part(n, count) for n in range(count)])()
        outcomes = request.in_order([outcome for part in parts for outcome in part])
        for outcome in outcomes:
            on_finish(outcome)
        return outcomes

    def take_stats(self) -> EnvStats:
        total = EnvStats.of(self._stats)
        self._stats.clear()
        return total

    def close(self) -> None:
        for actor in self._actors:
            actor.close()

    def _deal(
        self, method: str, sampler: Sampler, parts: Sequence[RolloutRequest | EvalRequest], *arguments: object
    ) -> Callable[[], list[Any]]:
        if not any(part.plan for part in parts):
            return list
        weights = ray.put({name: weight.detach().cpu().numpy() for name, weight in sampler.trainable().items()})
        jobs = [
            (actor, actor.submit(method, weights, part, *arguments))
            for actor, part in zip(self._actors, parts, strict=True)
        ]
        return lambda: [actor.result(job) for actor, job in jobs]

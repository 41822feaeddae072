"""The loop for a robot: the learner is another process, so that control never waits for an update."""

from vla_rl.algorithms.base import Setup, StateDict, unflatten_state
from vla_rl.algorithms.off_policy.agent import OffPolicyAgent
from vla_rl.algorithms.off_policy.algorithm import OffPolicy
from vla_rl.algorithms.off_policy.guard import Guard
from vla_rl.algorithms.off_policy.learner import ActorCritic, held_episodes
from vla_rl.algorithms.off_policy.messages import Admit, Begin, Report, as_tensors
from vla_rl.algorithms.off_policy.process import LearnerProcess


class Concurrent(OffPolicy):
    """Here `learner` is only what that process starts from, and `buffers` writes files and admits none."""

    def __init__(
        self, agent: OffPolicyAgent, learner: ActorCritic, setup: Setup, remark: str, guard: Guard | None
    ) -> None:
        super().__init__(agent, learner, setup, remark, guard)
        assert setup.halt is not None
        self._halt = setup.halt
        self._process: LearnerProcess | None = None
        self._parts = self._schedule.parts()  # the last snapshot
        self._offered = 0  # episodes
        self._taken: Report | None = None

    def settle(self) -> None:
        if self._process is not None or self._schedule.due:  # a resumed run may owe updates
            self._take(self._running().wait(lambda report: report.admitted == self._offered and not report.due))

    def close(self) -> None:
        if self._process is not None:
            self._process.close()

    def checkpointed(self) -> None:
        self.buffers.online.prune(held_episodes(self._parts)[0])

    @property
    def _learner_pid(self) -> int | None:
        return None if self._process is None else self._process.pid

    def _begin(self) -> None:
        self._running().wait()

    def _offer(self, stop: int) -> None:
        # Replay admits in order. Files from `stop` on are an interrupted run's, and wait for their iteration.
        while self._offered < stop and self.buffers.online.path(self._offered).exists():
            self._offered += 1
        self._running().send(Admit(self._offered, self._review(self._offered)))

    def _refresh(self) -> None:
        self._take(self._running().wait())

    def _learn(self, number: int, stop: int) -> dict[str, float]:
        process = self._running()
        report = process.wait()
        counts = {"updates": report.updates, "updates_behind": report.due, "replay_steps": report.replay_steps}
        return process.take_tally().means() | counts

    def _updates(self) -> int:
        return self.learner.updates if self._taken is None else self._taken.updates

    def _snapshot(self) -> StateDict:
        if self._process is not None:
            report = self._process.snapshot()
            assert report.state is not None
            self._take(report)
            self._parts = unflatten_state(as_tensors(report.state))
        return self._parts

    def _restore(self, parts: StateDict) -> None:
        self._parts, self._offered = parts, held_episodes(parts)[1]

    def _running(self) -> LearnerProcess:
        if self._process is None:
            begin = Begin(self._schedule, self._parts, self._seed)
            self._process = LearnerProcess(begin, self.config.learner_timeout_s, self._halt)
            self.agent.guard = self._process.check
        return self._process

    def _take(self, report: Report) -> None:
        if report is not self._taken:
            self.agent.network.load_state_dict(as_tensors(report.weights))
            self._taken = report
            if self.guard is not None:
                self.guard.deploy()

"""A Franka as an environment of one slot."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from vla_rl.contracts import EnvSpec, Episode, InputError, Observation, RunError, Step, Verdict
from vla_rl.contracts.errors import EpisodeLost
from vla_rl.contracts.robot import Robot
from vla_rl.contracts.world import side_by_side
from vla_rl.rollout.chunks import ChunkEnv, Running
from vla_rl.rollout.history import begin_history
from vla_rl_robot.bridge import BridgeStatus
from vla_rl_robot.cameras.images import picture
from vla_rl_robot.channel import ChildProcess
from vla_rl_robot.client import BridgeClient
from vla_rl_robot.driver import OPEN_WIDTH, Frame
from vla_rl_robot.execution.statistics import RunStatistics
from vla_rl_robot.execution.targets import Targets
from vla_rl_robot.resets import Resets
from vla_rl_robot.safety import Reason
from vla_rl_robot.settings import FrankaSettings

if TYPE_CHECKING:
    from vla_rl.contracts.robot import Record
    from vla_rl.policy import Agent

# Holds that a policy brings about, or that a person makes of it. They fail its episode, and the others void it.
_EARNED = (Reason.STOP, Reason.REFLEX, Reason.FORCE, Reason.LEAD, Reason.JOINT_LIMIT, Reason.TOOL_LIMIT)
# So long before an observation is due, new frames are fetched and resized. It then waits only for any that are newer.
_EARLY_S = 0.02, 0.01, 0.004
_TRIALS = 3  # of a policy's speed
_MOST_LOST = 5  # episodes in a row, with nobody there to mend the cause


class FrankaEnv(ChunkEnv, Robot):
    """It observes at a steady rate. An action that is over half a period late is a *pause*, and restarts the clock."""

    def __init__(self, config: FrankaSettings, spec: EnvSpec, client: BridgeClient, scene: ChildProcess | None) -> None:
        super().__init__(spec, slots=1)
        self._config, self.client, self.scene, self.resources = config, client, scene, ExitStack()
        self._resets, self._cameras, self.statistics = Resets(config, client, scene), config.sources(), RunStatistics()
        self.dry_run = config.safety.dry_run
        self._steerable = spec.action.space == "cartesian" and spec.action.mode == "delta"
        self._keep: Record | None = None
        self._late: str | None = None
        self._lost = 0
        self._resized: dict[str, tuple[Frame, np.ndarray]] = {}  # the latest, by role
        self._observe(client.status(frames=True), "")  # refuses frames that cannot be read

    def pace(self, agent: Agent) -> Agent:
        from vla_rl.policy import Memory
        from vla_rl_robot.execution.async_agent import AsyncAgent

        config, person, made = self._config, self.client.operator, []

        def steered() -> bool:
            return person.motion is not None

        def ahead(inner: Agent) -> Agent:
            timing = config.period_s, config.safety.policy_timeout, self._wait
            made.append(AsyncAgent(inner, *timing, config.anchor, config.rtc, steered=steered, action=self.spec.action))
            return made[-1]

        paced = agent._running_ahead(ahead)
        if not made and (config.rtc or config.anchor == "chunk"):
            raise InputError(f"{agent.label} acts step by step here. Leave out robot.rtc and robot.anchor=chunk.")
        seen = self._observe(self.client.status(frames=True), self.spec.tasks[0].instruction)
        seen, limit = begin_history(seen, agent.history), config.safety.policy_timeout
        for each in made:
            each.warm_up(seen)
        for _ in range(_TRIALS):
            began = self.client.now()
            paced.act(seen, [Memory(np.random.default_rng(0))])
            if (took := self.client.now() - began) <= limit:
                return paced
        raise InputError(
            f"{agent.label} takes {took:.2f} s to answer, and robot.safety.policy_timeout is {limit:g} s. Run it on "
            "a faster machine with `vla-rl serve`, or raise that and robot.slowdown."
        )

    def record(self, keep: Record) -> None:
        self._keep = keep

    def teleoperate(self) -> None:
        if not self._steerable:
            raise InputError("A person steers by Cartesian deltas. Leave out robot.action.space and .mode.")
        self._resets.teleoperate()

    def halt(self, reason: str) -> None:
        self.client.halt(reason)

    def facts(self) -> dict[str, Any]:
        return self.statistics.facts(self.client.holds)

    def reset(self, slots: Sequence[int], episodes: Sequence[Episode], film: Collection[int] = ()) -> Observation:
        (self._episode,), task = episodes, self.spec.task(episodes[0].task)
        self._resets.prepare(self._episode, task.instruction)
        self._running[0], self._late = Running(task, 1 if film else None), None
        self._epoch, self._report = self.client.epoch, self.client.status(frames=True)
        assert self._report.state is not None
        self._targets = Targets(self._config, self._report.state)
        self._seen = [self._observe(self._report, task.instruction)]
        self._done: list[tuple[np.ndarray, bool]] = []  # each action, and whether it was a person's
        self._film()
        return self._seen[-1]

    def expert_actions(self, slots: Sequence[int], imperfection: float) -> np.ndarray:
        return self._resting()[None]

    def wait(self) -> Step:
        step, report = super().wait(), self._report
        intervened = np.zeros(step.rewards.shape, bool)
        intervened[0, : step.steps[0]] = [by_person for _, by_person in self._done[-step.steps[0] :]]
        return replace(step, intervened=intervened, ages=_ages(report))

    def accept(self, slot: int) -> None:
        if not self._running[0].verdict:
            self._running[0].verdict = Verdict.SUCCESS
            self._finish()

    def close(self) -> None:
        self.resources.close()

    def submit(self, slots: Sequence[int], actions: np.ndarray, frames: int = 1) -> None:
        if not np.isfinite(actions).all():
            self.client.bridge.tell("stop", "an action that is not finite")
        super().submit(slots, actions, frames)

    def _execute(
        self, slots: list[int], actions: np.ndarray, frames: int
    ) -> tuple[Observation, list[list[Observation]]]:
        running, before = self._running[0], len(self._seen)
        for action in actions[0]:
            self._act(action)
            running.count(self._verdict())
            self._seen.append(self._observe(self._report, running.task.instruction))
            self._film()
            if running.verdict:
                self._finish()
                break
        return self._seen[-1], [self._seen[before:][-frames:-1]]

    def _act(self, action: np.ndarray) -> None:
        """Execute one action, or in its place, and in its array, a person's."""
        client, person, period = self.client, self.client.operator, self._config.period_s
        if by_person := self._steerable and person.motion is not None:
            action[:] = self._resting()
            action[:6] = person.motion
        assert self._report.state is not None
        target, person.closed = self._targets.target(action, self._report.state), self._targets.closes(action)
        client.bridge.tell("act", self._epoch, target, person.closed)
        now = client.now()
        paused = bool(self._done) and now - self._due > period / 2
        self._due: float = (now if paused or not self._done else self._due) + period
        self.statistics.count(now - self._report.time, paused, _ages(self._report))
        self._done.append((action.copy(), by_person))
        for early in _EARLY_S:
            if (spare := self._due - early - client.now()) > 0:
                client.sleep(spare)
                self._pictures(client.status(frames=True))
        client.sleep(max(self._due - client.now(), 0.0))
        self._report = client.status(frames=True)
        if self.dry_run and self._report.command is not None:
            asked, sent = (
                np.array2string(each, precision=3, suppress_small=True) for each in (target, self._report.command)
            )
            print(f"Asked {asked}; would send {sent}, gripper {'closed' if person.closed else 'open'}", flush=True)

    def _verdict(self) -> Verdict:
        said, report = self.client.operator.said, self._report
        if "discard" in said:
            raise self._lose("the operator discarded it")
        held = report.epoch != self._epoch
        if held and not self._late and report.fault is not None and report.fault.reason in _EARNED:
            return Verdict.FAILURE
        if "success" in said:
            return Verdict.SUCCESS
        if held:
            raise self._lose(self._late or str(report.fault))
        return Verdict.FAILURE if "keep" in said else Verdict.GOING

    def _wait(self, reason: str) -> None:
        self._late = reason
        self.client.bridge.tell("stop", "a policy that is late")

    def _lose(self, cause: str) -> RunError:
        self.client.bridge.tell("rest")
        self._lost, self.statistics.restarts = self._lost + 1, self.statistics.restarts + 1
        if self._config.unattended and self._lost >= _MOST_LOST:
            return RunError(f"{_MOST_LOST} episodes in a row were cut short. The last cause: {cause}")
        self.client.tell("That episode does not count, and starts again.")
        return EpisodeLost(cause)

    def _finish(self) -> None:
        self.client.bridge.tell("rest")
        actions, by_person = (np.array(part) for part in zip(*self._done, (self._resting(), False), strict=True))
        self._lost = 0
        self.statistics.helped += self._episode.split != "train" and bool(by_person.any())
        if self._steerable and not self.dry_run:
            positions = np.concatenate([each.state["eef_pos"] for each in self._seen])
            self.statistics.follow(self.spec.action.metres_per_unit * actions[:-1, :3], positions)
        if self._keep is not None and not self.dry_run:
            success = self._running[0].verdict == Verdict.SUCCESS
            self._keep(self._episode, Observation.concat(self._seen), actions, success, by_person)

    def _resting(self) -> np.ndarray:
        assert self._report.state is not None
        return self._targets.resting(self._report.state, self.client.operator.closed)

    def _film(self) -> None:
        self._running[0].film(lambda: side_by_side([frames[0] for frames in self._seen[-1].images.values()]))

    def _observe(self, report: BridgeStatus, instruction: str) -> Observation:
        assert report.state is not None and report.width is not None
        pose, width = report.state.pose, report.width
        state = {
            "eef_pos": pose[:3],
            "eef_quat": pose[3:] if pose[3] >= 0 else -pose[3:],
            "finger_pos": np.array([width, -width]) / 2,  # LIBERO's signs
            "joint_pos": report.state.joints,
            "gripper_pos": np.clip([1 - width / OPEN_WIDTH], 0, 1),  # DROID's
        }
        images = {role: pixels[None].copy() for role, pixels in self._pictures(report).items()}
        return Observation(images, {name: np.array([values], float) for name, values in state.items()}, (instruction,))

    def _pictures(self, report: BridgeStatus) -> dict[str, np.ndarray]:
        for role, camera in self._cameras.items():
            frame = report.frames[role]
            if role not in self._resized or self._resized[role][0] is not frame:
                self._resized[role] = frame, picture(frame, camera, self.spec.cameras[role])
        return {role: pixels for role, (_, pixels) in self._resized.items()}


def _ages(report: BridgeStatus) -> dict[str, float]:
    assert report.state is not None
    stamps = {"state": report.state.stamp, **{role: frame.stamp for role, frame in report.frames.items()}}
    return {name: report.time - stamp for name, stamp in stamps.items()}

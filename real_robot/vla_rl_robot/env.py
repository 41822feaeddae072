"""A Franka as an environment of one slot."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from vla_rl.contracts import (
    EnvSpec,
    Episode,
    EpisodeLost,
    InputError,
    Observation,
    Robot,
    RunError,
    Step,
    Verdict,
    side_by_side,
)
from vla_rl.envs import ChunkEnv, RunningEpisode
from vla_rl.rollout import begin_history
from vla_rl_robot.bridge import BridgeStatus
from vla_rl_robot.cameras.images import picture
from vla_rl_robot.channel import ChildProcess
from vla_rl_robot.client import MAYBE_REFLEX, BridgeClient
from vla_rl_robot.driver import OPEN_WIDTH, Frame
from vla_rl_robot.execution.executor import Executed, Executor
from vla_rl_robot.execution.statistics import RunStatistics, ages
from vla_rl_robot.execution.targets import Share
from vla_rl_robot.resets import Resets
from vla_rl_robot.safety import Fault
from vla_rl_robot.settings import DEFAULT_STEPS, FrankaSettings
from vla_rl_robot.state_frame import StateFrame

if TYPE_CHECKING:
    from vla_rl.contracts.robot import Record
    from vla_rl.policy import Agent
    from vla_rl_robot.execution.async_agent import AsyncAgent

_REFLEX_NEWS_S = 1.0  # for a hold to turn out to be a reflex
_TRIALS = 3  # of a policy's speed
_MOST_LOST = 5  # episodes in a row, with nobody there to mend the cause
_NO_SHARE = "{} does not say how far its arm moved for each delta, so all of each is executed. robot.share sets it."


class FrankaEnv(ChunkEnv, Robot):
    """Episodes, their verdicts and their recording. An `Executor` plays each one's actions."""

    def __init__(self, config: FrankaSettings, spec: EnvSpec, client: BridgeClient, scene: ChildProcess | None) -> None:
        super().__init__(spec, slots=1)
        self._config, self.client, self.scene, self.resources = config, client, scene, ExitStack()
        self._resets, self._cameras = Resets(config, client, scene), config.sources()
        self.statistics, self._opened = RunStatistics(config.period_s), client.now()
        self.dry_run, self._state_frame = config.safety.dry_run, StateFrame.of(config.state_frame)
        self._share = Share(config.share or 1.0, 1.0)
        self._agents: list[AsyncAgent] = []
        self._unchecked: Agent | None = None  # until the first episode's state is compared with what it knows
        self._caveats: list[str] = []
        self._keep: Record | None = None
        self._late: str | None = None
        self._lost = 0
        self._resized: dict[str, tuple[Frame, np.ndarray]] = {}  # the latest, by role
        self._observe(client.status(frames=True), "")  # refuses frames that cannot be read

    def pace(self, agent: Agent) -> Agent:
        from vla_rl.policy import Memory

        config, self._agents, self._unchecked = self._config, [], agent
        self._adopt_share(agent)
        paced = agent.running_ahead(self._run_ahead)
        if not self._agents and (config.rtc or config.anchor == "chunk"):
            raise InputError(f"{agent.label} acts step by step here. Leave out robot.rtc and robot.anchor=chunk.")
        seen = self._observe(self.client.status(frames=True), self.spec.tasks[0].instruction)
        seen, limit = begin_history(seen, agent.history), config.safety.policy_timeout
        for each in self._agents:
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
        if not self._config.action.steerable:
            raise InputError("A person steers by Cartesian deltas. Leave out robot.action.space and .mode.")
        self._resets.teleoperate()

    def halt(self, reason: str) -> None:
        self.client.halt(reason)

    def facts(self) -> dict[str, Any]:
        facts = self.statistics.facts(self.client.holds, self.client.now() - self._opened)
        return facts | {"caveats": [*self._caveats, *facts["caveats"]]}

    def reset(self, slots: Sequence[int], episodes: Sequence[Episode], film: Collection[int] = ()) -> Observation:
        (self._episode,), task = episodes, self.spec.task(episodes[0].task)
        if self._resets.teleoperated and self._config.max_steps is None:  # a person's clock does not wait for the arm
            task = replace(task, max_steps=DEFAULT_STEPS)
        self._resets.prepare(self._episode, task.instruction)
        self._running[0], self._late = RunningEpisode(task, 1 if film else None), None
        self._epoch, self._status = self.client.epoch, self.client.status(frames=True)
        self._executor = Executor(self._config, self.client, self._status, self._share, self._images, self._overdue)
        self._seen = [self._observe(self._status, task.instruction)]
        self._done: list[tuple[np.ndarray, bool]] = []  # each action, and whether it was a person's
        self._check_state()
        self._film()
        return self._seen[-1]

    def expert_actions(self, slots: Sequence[int], imperfection: float) -> np.ndarray:
        return self._executor.resting()[None]

    def wait(self) -> Step:
        step = super().wait()
        intervened = np.zeros(step.rewards.shape, bool)
        intervened[0, : step.steps[0]] = [by_person for _, by_person in self._done[-step.steps[0] :]]
        return replace(step, intervened=intervened, ages=ages(self._status))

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
            steered = self._steered()
            self._note(executed := self._executor.execute(action))
            action[:] = executed.action
            running.count(self._verdict())
            self._seen.append(self._observe(self._status, running.task.instruction))
            self._film()
            if running.verdict:
                self._finish()
            if running.verdict or (steered and not self._steered()):  # the rest was planned before the takeover
                break
        return self._seen[-1], [self._seen[before:][-frames:-1]]

    def _note(self, executed: Executed) -> None:
        self.statistics.count(self._status, executed)
        self._done.append((executed.action, executed.by_person))
        self._status = executed.status

    def _run_ahead(self, agent: Agent) -> Agent:
        from vla_rl_robot.execution.async_agent import AsyncAgent
        from vla_rl_robot.execution.background import Background, Inline

        config, background = self._config, Inline() if self.client.simulated else Background()
        timing = config.period_s, config.safety.policy_timeout, self._on_late
        patient = config.paced and not config.rtc
        made = AsyncAgent(
            agent, *timing, config.anchor, config.rtc, background, self._steered, self.spec.action, patient
        )
        self._agents.append(made)
        return made

    def _steered(self) -> bool:
        return self.client.operator.in_control

    def _overdue(self) -> bool:
        return any(each.overdue() for each in self._agents)

    def _adopt_share(self, agent: Agent) -> None:
        config, conventions = self._config, agent.conventions
        share = config.share or conventions.share
        self._share = Share(share or 1.0, conventions.rotation_share or 1.0)
        if (config.anchor, config.action.mode) == ("command", "delta"):
            self.spec = replace(self.spec, share=self._share.motion, rotation_share=self._share.rotation)
            if share is None:
                self._tell_once(_NO_SHARE.format(agent.label))

    def _check_state(self) -> None:
        if (agent := self._unchecked) is not None:
            from vla_rl.policy import state_caveats

            self._unchecked = None
            for text in state_caveats(agent, self._seen[0]):
                self._tell_once(text)

    def _tell_once(self, caveat: str) -> None:
        if caveat not in self._caveats:
            self._caveats.append(caveat)
            self.client.tell(caveat)

    def _verdict(self) -> Verdict:
        said = self.client.operator.said
        if "discard" in said:
            raise self._lose("the operator discarded it")
        held = self._status.epoch != self._epoch
        fault = self._final_fault() if held else None
        if fault is not None and fault.reason.earned and not self._late:
            return Verdict.FAILURE
        if "success" in said:
            return Verdict.SUCCESS
        if held:
            raise self._lose(self._late or str(fault))
        return Verdict.FAILURE if "keep" in said else Verdict.GOING

    def _final_fault(self) -> Fault | None:
        """Why the arm is held, once a reflex has had the time to show as one."""
        client, fault, deadline = self.client, self._status.fault, self.client.now() + _REFLEX_NEWS_S
        while fault is not None and fault.reason in MAYBE_REFLEX and client.now() < deadline:
            client.sleep(_REFLEX_NEWS_S / 20)
            fault = client.status().fault or fault
        return fault

    def _on_late(self, reason: str) -> None:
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
        actions, by_person = (
            np.array(part) for part in zip(*self._done, (self._executor.resting(), False), strict=True)
        )
        self._lost = 0
        self.statistics.helped += self._episode.split != "train" and bool(by_person.any())
        if self._config.action.steerable and not self.dry_run:
            positions = np.concatenate([each.state["eef_pos"] for each in self._seen])
            self.statistics.follow(self._share.motion * self.spec.action.metres_per_unit * actions[:-1, :3], positions)
        if self._keep is not None and not self.dry_run:
            success = self._running[0].verdict == Verdict.SUCCESS
            self._keep(self._episode, Observation.concat(self._seen), actions, success, by_person)

    def _film(self) -> None:
        self._running[0].film(lambda: side_by_side([frames[0] for frames in self._seen[-1].images.values()]))

    def _observe(self, status: BridgeStatus, instruction: str) -> Observation:
        assert status.state is not None and status.width is not None
        pose, width = status.state.pose, status.width
        state = {
            "eef_pos": pose[:3],
            "eef_quat": pose[3:] if pose[3] >= 0 else -pose[3:],
            "finger_pos": np.array([width, -width]) / 2,  # LIBERO's signs
            "joint_pos": status.state.joints,
            "gripper_pos": np.clip([1 - width / OPEN_WIDTH], 0, 1),  # DROID's
            "eef_force": _or_zeros(status.state.force, 3),
            "eef_torque": _or_zeros(status.state.torque, 3),
            "eef_vel": _or_zeros(status.velocity, 6),
        }
        state = self._state_frame.convert(state)
        images = {role: pixels[None].copy() for role, pixels in self._images(status).items()}
        return Observation(images, {name: np.array([values], float) for name, values in state.items()}, (instruction,))

    def _images(self, status: BridgeStatus) -> dict[str, np.ndarray]:
        for role, camera in self._cameras.items():
            frame = status.frames[role]
            if role not in self._resized or self._resized[role][0] is not frame:
                self._resized[role] = frame, picture(frame, camera, self.spec.cameras[role])
        return {role: pixels for role, (_, pixels) in self._resized.items()}


def _or_zeros(values: np.ndarray | None, size: int) -> np.ndarray:
    """Where a driver does not measure them."""
    return np.zeros(size) if values is None else values

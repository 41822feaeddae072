"""A Franka as an environment of one slot, and starting the processes behind it."""

from __future__ import annotations

import socket
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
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
from vla_rl_robot.client import MAYBE_REFLEX, BridgeClient
from vla_rl_robot.driver import OPEN_WIDTH, Frame
from vla_rl_robot.execution.executor import ExecutedAction, Executor
from vla_rl_robot.execution.statistics import RunStatistics, ages
from vla_rl_robot.execution.targets import DeltaShare
from vla_rl_robot.images import frame_to_image
from vla_rl_robot.resets import ResetRoutine
from vla_rl_robot.rpc import RpcProcess, find_interpreter
from vla_rl_robot.safety import Fault
from vla_rl_robot.settings import DEFAULT_STEPS, FrankaSettings
from vla_rl_robot.state_frame import StateFrame
from vla_rl_robot.teleop.inputs import open_inputs

if TYPE_CHECKING:
    from vla_rl.policy import Agent
    from vla_rl_robot.execution.async_agent import AsyncAgent


_REFLEX_WAIT_S = 1.0  # how long a hold may take to turn out to be a reflex
_SPEED_TRIALS = 3  # calls in which a policy may show that it answers in time
_MAX_LOST = 5  # void episodes in a row that end an unattended command
_NO_SHARE = "{} does not say how far its arm moved for each delta, so all of each is executed. robot.share sets it."

# glibc would hand each frame's memory back to the kernel, and the bridge would pay page faults for the next.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(1 << 25), "MALLOC_TRIM_THRESHOLD_": str(1 << 26)}


class FrankaEnv(ChunkEnv, Robot):
    """Resets and judges a Franka's episodes. An `Executor` executes each episode's actions.

    Args:
        client: connected to the bridge.
        scene: the virtual Franka's process, or None for a real arm.
    """

    def __init__(self, config: FrankaSettings, spec: EnvSpec, client: BridgeClient, scene: RpcProcess | None) -> None:
        super().__init__(spec, slots=1)
        self._config, self.client, self.scene = config, client, scene
        self.resources = ExitStack()  # closed with the environment
        self._resets, self._cameras = ResetRoutine(config, client, scene), config.sources()
        self.statistics, self._opened = RunStatistics(config.period_s), client.now()
        self.dry_run, self._state_frame = config.safety.dry_run, StateFrame.of(config.state_frame)
        self._share = DeltaShare(config.share or 1.0, 1.0)
        self._agents: list[AsyncAgent] = []
        self._unchecked: Agent | None = None  # until the first state is compared with its training data
        self._caveats: list[str] = []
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
        for _ in range(_SPEED_TRIALS):
            began = self.client.now()
            paced.act(seen, [Memory(np.random.default_rng(0))])
            if (took := self.client.now() - began) <= limit:
                return paced
        raise InputError(
            f"{agent.label} takes {took:.2f} s to answer, and robot.safety.policy_timeout is {limit:g} s. Run it on "
            "a faster machine with `vla-rl serve`, or raise that and robot.slowdown."
        )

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
        (self._episode,) = episodes
        task = self.spec.task(self._episode.task)
        if self._resets.teleoperated and self._config.max_steps is None:  # a person's clock does not wait for the arm
            task = replace(task, max_steps=DEFAULT_STEPS)
        self._resets.prepare(self._episode, task.instruction)
        self.running[0], self._late = RunningEpisode(task, 1 if film else None), None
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
        if not self.running[0].verdict:
            self.running[0].verdict = Verdict.SUCCESS
            self._finish()

    def close(self) -> None:
        self.resources.close()

    def submit(self, slots: Sequence[int], actions: np.ndarray, frames: int = 1) -> None:
        if not np.isfinite(actions).all():
            self.client.bridge.tell("stop", "an action that is not finite")
        super().submit(slots, actions, frames)

    def execute_chunks(
        self, slots: list[int], actions: np.ndarray, frames: int
    ) -> tuple[Observation, list[list[Observation]]]:
        running, before = self.running[0], len(self._seen)
        for action in actions[0]:
            steered = self._steered()
            executed = self._executor.execute(action)
            self._note(executed)
            action[:] = executed.action
            running.count(self._verdict())
            self._seen.append(self._observe(self._status, running.task.instruction))
            self._film()
            if running.verdict:
                self._finish()
            if running.verdict or (steered and not self._steered()):  # the rest was planned before the takeover
                break
        return self._seen[-1], [self._seen[before:][-frames:-1]]

    def _note(self, executed: ExecutedAction) -> None:
        self.statistics.count(self._status, executed)
        self._done.append((executed.action, executed.by_person))
        self._status = executed.status

    def _run_ahead(self, agent: Agent) -> Agent:
        """Wrap `agent` so that it infers on a thread while the arm moves."""
        from vla_rl_robot.execution.async_agent import AsyncAgent, InferenceThread, InlineInference

        config = self._config
        background = InlineInference() if self.client.simulated else InferenceThread()
        timing = config.period_s, config.safety.policy_timeout, self._on_late
        synchronous = config.paced and not config.rtc
        made = AsyncAgent(
            agent, *timing, config.anchor, config.rtc, background, self._steered, self.spec.action, synchronous
        )
        self._agents.append(made)
        return made

    def _steered(self) -> bool:
        return self.client.operator.in_control

    def _overdue(self) -> bool:
        return any(each.overdue() for each in self._agents)

    def _adopt_share(self, agent: Agent) -> None:
        """Execute as much of each delta as `robot.share` says, or else as the arm did in the policy's training."""
        config, conventions = self._config, agent.conventions
        share = config.share or conventions.share
        self._share = DeltaShare(share or 1.0, conventions.rotation_share or 1.0)
        if (config.anchor, config.action.mode) == ("command", "delta"):
            self.spec = replace(self.spec, share=self._share.motion, rotation_share=self._share.rotation)
            if share is None:
                self._add_caveat(_NO_SHARE.format(agent.label))

    def _check_state(self) -> None:
        if (agent := self._unchecked) is not None:
            from vla_rl.policy import state_caveats

            self._unchecked = None
            for text in state_caveats(agent, self._seen[0]):
                self._add_caveat(text)

    def _add_caveat(self, caveat: str) -> None:
        if caveat not in self._caveats:
            self._caveats.append(caveat)
            self.client.announce(caveat)

    def _verdict(self) -> Verdict:
        said = self.client.operator.said
        if "discard" in said:
            raise self._void_episode("the operator discarded it")
        held = self._status.epoch != self._epoch
        fault = self._final_fault() if held else None
        if fault is not None and fault.reason.fails_episode and not self._late:
            return Verdict.FAILURE
        if "success" in said:
            return Verdict.SUCCESS
        if held:
            raise self._void_episode(self._late or str(fault))
        return Verdict.FAILURE if "keep" in said else Verdict.GOING

    def _final_fault(self) -> Fault | None:
        """Return why the arm is held, after waiting to see whether the cause is a reflex."""
        client, fault, deadline = self.client, self._status.fault, self.client.now() + _REFLEX_WAIT_S
        while fault is not None and fault.reason in MAYBE_REFLEX and client.now() < deadline:
            client.sleep(_REFLEX_WAIT_S / 20)
            fault = client.status().fault or fault
        return fault

    def _on_late(self, reason: str) -> None:
        self._late = reason
        self.client.bridge.tell("stop", "a policy that is late")

    def _void_episode(self, cause: str) -> RunError:
        """Rest the arm, and return the error that replays the episode, or that ends the command after too many."""
        self.client.bridge.tell("rest")
        self._lost, self.statistics.restarts = self._lost + 1, self.statistics.restarts + 1
        if self._config.unattended and self._lost >= _MAX_LOST:
            return RunError(f"{_MAX_LOST} episodes in a row were cut short. The last cause: {cause}")
        self.client.announce("That episode does not count, and starts again.")
        return EpisodeLost(cause)

    def _finish(self) -> None:
        self.client.bridge.tell("rest")
        actions, by_person = (np.array(column) for column in zip(*self._done, strict=True))
        self._lost = 0
        if self._episode.split != "train" and by_person.any():
            self.statistics.helped += 1
        if self._config.action.steerable and not self.dry_run:
            positions = np.concatenate([each.state["eef_pos"] for each in self._seen])
            self.statistics.follow(self._share.motion * self.spec.action.metres_per_unit * actions[:, :3], positions)

    def _film(self) -> None:
        self.running[0].film(lambda: side_by_side([frames[0] for frames in self._seen[-1].images.values()]))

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
                self._resized[role] = frame, frame_to_image(frame, camera, self.spec.cameras[role])
        return {role: pixels for role, (_, pixels) in self._resized.items()}


def open_franka(config: FrankaSettings, spec: EnvSpec) -> FrankaEnv:
    """Start the bridge and any virtual Franka, and wait for their first measurements. Nothing moves."""
    if not config.virtual:
        config.safety.require_box()
    python = find_interpreter(config.python)
    with ExitStack() as stack:
        scene, variables, sockets = start_virtual_franka(config, stack) if config.virtual else (None, {}, [])
        bridge = RpcProcess(
            "The bridge", "vla_rl_robot.bridge:serve", config, python, _KEEP_MEMORY | variables, sockets
        )
        stack.enter_context(closing(bridge))
        say, stop = partial(bridge.tell, "say"), partial(bridge.tell, "stop")
        client = BridgeClient(config, bridge, stack.enter_context(open_inputs(config.teleop, say, stop)))
        client.connect()
        env = FrankaEnv(config, spec, client, scene)
        env.resources = stack.pop_all()
        return env


def start_virtual_franka(
    config: FrankaSettings, stack: ExitStack
) -> tuple[RpcProcess, dict[str, str], list[socket.socket]]:
    """Start the virtual Franka, which `stack` closes.

    Returns:
        Its process, and what the bridge needs to reach it: environment variables under ROS, and otherwise a socket.
    """
    variables = stack.enter_context(config.isolated())
    ours, theirs = (stack.enter_context(each) for each in socket.socketpair())
    scene = RpcProcess("The virtual Franka", "vla_rl_robot.virtual_franka.arm:serve", config, sockets=[ours])
    stack.enter_context(closing(scene))
    if not config.has_middleware:
        return scene, variables, [theirs]
    entry, python = "vla_rl_robot.virtual_franka.relay:serve", find_interpreter(config.python)
    stack.enter_context(closing(RpcProcess("The virtual Franka's node", entry, config, python, variables, [theirs])))
    return scene, variables, []


def _or_zeros(values: np.ndarray | None, size: int) -> np.ndarray:
    """Return zeros for a quantity that the driver does not measure."""
    return np.zeros(size) if values is None else values

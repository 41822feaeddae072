"""The base of every driver's config class: it describes, opens and calibrates a Franka.

It is apart from `settings` because it imports the modules that read those settings.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass

from vla_rl.contracts import Calibration, EnvSpec, Robot, Task, require
from vla_rl_robot.settings import DEFAULT_STEPS, FrankaSettings
from vla_rl_robot.state_frame import StateFrame

STATE = {
    **{"eef_pos": 3, "eef_quat": 4, "finger_pos": 2, "joint_pos": 7, "gripper_pos": 1},
    **{"eef_force": 3, "eef_torque": 3, "eef_vel": 6},
}


@dataclass
class FrankaConfig(FrankaSettings):
    def spec(self) -> EnvSpec:
        frame, protocol = StateFrame.of(self.state_frame), self._protocol()
        if frame.name != "base":
            protocol["state_frame"] = str(frame)
        if self.virtual:
            from vla_rl_robot.virtual_franka.controllers import controller_name
            from vla_rl_robot.virtual_franka.tabletop import describe

            suite, tasks = describe(self)
            protocol.update({name: str(value) for name, value in asdict(self.scene).items() if value not in (None, "")})
            protocol["controller"] = controller_name(self)
        else:
            suite, tasks = self.suite or "real", self._tasks()
        return EnvSpec(
            simulator=self._name,
            suite=suite,
            tasks=self.choose_tasks(tasks),
            cameras=dict.fromkeys(self.sources(), self.frame_size()),
            state=STATE,
            action=self.action.spec,
            protocol=protocol,
            caveats=self._caveats(),
            group="robot",
            state_frame=frame.name,
        )

    def needs_pacing(self) -> str | None:
        return "robot.anchor=chunk" if self.anchor == "chunk" else None

    def open(self) -> Robot:
        from vla_rl_robot.env import open_franka

        return open_franka(self, self.spec())

    def calibrate(self, step_m: float) -> Calibration:
        from vla_rl_robot.calibration import calibrate

        return calibrate(self, step_m)

    def _caveats(self) -> tuple[str, ...]:
        caveats = []
        if self.virtual:
            caveats.append("The arm is the virtual Franka, a simulation.")
            if self.instruction:
                caveats.append("The virtual Franka has tasks of its own, so robot.instruction is not used.")
            if self.reset.scatter or self.reset.gripper != "open":
                caveats.append(
                    "The virtual Franka starts as its task does, so robot.reset.scatter and .gripper are not used."
                )
        if self.safety.dry_run:
            caveats.append("A dry run: nothing was sent to the arm, so the score means nothing.")
        return tuple(caveats)

    def _protocol(self) -> dict[str, str]:
        """Describe every setting that changes what an action does, for the report."""
        safety = self.safety
        slowed = f", {self.slowdown:g} times slower" if self.slowdown != 1 else ""
        angular = safety.rotation_speed if self.action.space == "cartesian" else safety.joint_speed
        protocol = {
            "arm": "virtual" if self.virtual else safety.arm,
            "control": f"{self.action.rate_hz:g} Hz{slowed}, at most {safety.translation_speed:g} m/s",
            "turning": f"at most {angular:g} rad/s",
            "chunks": f"anchor {self.anchor}, gain {self.gain:g}{', real-time chunking' if self.rtc else ''}",
        }
        if self.paced:
            protocol["pace"] = f"the arm's progress, to within {self.pace.tolerance:g} m"
        if self.share is not None:
            protocol["share"] = f"{self.share:g}"
        if stiffness := {name: value for name, value in asdict(self.compliance.task).items() if value is not None}:
            protocol["stiffness"] = ", ".join(f"{name} {value}" for name, value in stiffness.items())
        return protocol

    def _tasks(self) -> tuple[Task, ...]:
        texts = self.instruction if isinstance(self.instruction, list) else [self.instruction]
        worded = bool(texts) and all(isinstance(text, str) and text.strip() for text in texts)
        require(worded, "robot.instruction", self.instruction, "what the policy is told, or a list of such texts")
        return tuple(Task(index, "_".join(text.split()), text, DEFAULT_STEPS) for index, text in enumerate(texts))

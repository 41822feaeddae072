"""The `sim=isaac` settings."""

from __future__ import annotations

import importlib.util
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from vla_rl.contracts import ActionSpec, EnvSpec, Footprint, InputError, Task, WorldBatch, WorldBatchConfig, require
from vla_rl.envs import SideEnvironment
from vla_rl_sims.devices import GIB, MIB, BatchMemory, check_device, torch_device
from vla_rl_sims.imports import refuse_mixed_mujoco
from vla_rl_sims.mapping import ObservationMap, action_spec, unknown_action

_LAB = SideEnvironment("isaac", {"isaaclab": "3.0.0"}, python_version="3.12")
_ONE_SEED = "Isaac Gym resets slots together, from one seed"
_ON_CPU = "Isaac Lab runs on the CPU, which suits only small tasks. sim.device=cuda refuses to start without a GPU."
# Estimates. A task's own cameras are taken to be drawn by an RTX renderer.
_WITH_RTX = BatchMemory(process=4 * GIB, fixed=4 * GIB, per_slot=4 * MIB, per_pixel=256)
_WITHOUT_RTX = BatchMemory(process=2 * GIB, fixed=2 * GIB, per_slot=MIB, per_pixel=16)

_STATE_SIZES = {"eef_pos": 3, "eef_quat": 4, "finger_pos": 2}


_COLUMNS = re.compile(r"\[(\d*):(\d+)\]")


@dataclass
class IsaacConfig(WorldBatchConfig):
    """Isaac starts slowly, so the settings state every size, and `make_batch` checks the task against them."""

    suite: str = ""  # one task of Isaac Lab: a registered id, or MODULE:ID, which imports MODULE first
    presets: Any = None  # Isaac Lab's, such as newton_mjwarp: a name or a list
    overrides: dict[str, Any] = field(default_factory=dict)  # attributes of the task's cfg
    renderer: str | None = None  # "newton" draws without Isaac Sim; null: each camera's own
    assets: str | None = None  # the asset root, a folder or a URL; null: Isaac Lab's
    device: str = "auto"  # cpu, cuda or cuda:N; auto: cuda if there is any

    factory: str | None = None  # MODULE:FUNCTION that builds an Isaac Gym VecTask, in place of `suite`
    kwargs: dict[str, Any] = field(default_factory=dict)  # for `factory`, beside num_envs

    instruction: str | None = None
    success: str | None = None  # the path of a flag
    cameras: dict[str, Any] = field(default_factory=dict)  # role: path
    image_size: Any = 200  # pixels per side, or [height, width], for all cameras
    state: dict[str, Any] = field(default_factory=dict)  # field: path
    action: dict[str, Any] = field(default_factory=dict)  # fields of ActionSpec

    side_environment: ClassVar[SideEnvironment] = _LAB

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.renderer in (None, "newton"), "sim.renderer", self.renderer, "newton, or null for the task's own")
        require(self.assets != "", "sim.assets", self.assets, "a folder, a URL or null")
        check_device(self.device)
        sides = self.image_shape()
        whole = len(sides) == 2 and all(isinstance(side, int) and 1 <= side <= 4096 for side in sides)
        require(whole, "sim.image_size", self.image_size, "from 1 to 4096, or [HEIGHT,WIDTH]")
        require(self.factory is not None or not self.kwargs, "sim.kwargs", self.kwargs, "empty without sim.factory")
        require("num_envs" not in self.kwargs, "sim.kwargs", self.kwargs, "without num_envs, which is sim.slots")
        for key in ("suite", "presets", "overrides", "renderer", "assets") if self.factory is not None else ():
            require(not getattr(self, key), f"sim.{key}", getattr(self, key), "left out with sim.factory")
        only_lab = "left out with sim.factory, which takes its devices from sim.kwargs"
        require(self.factory is None or self.device == "auto", "sim.device", self.device, only_lab)

    def describe(self) -> EnvSpec:
        name = self.suite or self.factory
        if name is None:
            raise InputError(
                "sim=isaac needs a task. Choose sim=isaac_stack or sim=isaac_lift, or map your own as in "
                "docs/isaac.md: sim.suite names a task of Isaac Lab, and sim.factory one of Isaac Gym."
            )
        if self.factory is None:
            _LAB.require()
            refuse_mixed_mujoco()
        require(bool(self.instruction), "sim.instruction", self.instruction, "the sentence that the policy is given")
        require(bool(self.success), "sim.success", self.success, "the path of a flag, such as terminations/success")
        require(self.max_steps is not None, "sim.max_steps", None, "the number of actions in an episode")
        require(
            bool(self.observation_map().paths),
            "sim.state",
            self.state,
            "at least one field, unless sim.cameras has one",
        )
        height, width = self.image_shape()
        task = Task(0, name.rpartition(":")[2] if self.suite else name, str(self.instruction), self.max_steps or 0)
        if self.suite:
            device = torch_device(self.device).partition(":")[0]
            caveats = [_ON_CPU] if (self.device, device) == ("auto", "cpu") else []
        else:
            device, caveats = "", [f"{_ONE_SEED}, so scores are not paired and a group's starts differ."]
        return EnvSpec(
            simulator="isaac",
            suite=task.name,
            tasks=self.choose_tasks([task]),
            cameras={role: (height, width) for role, path in self.cameras.items() if path is not None},
            state=declared_state(self.state),
            action=declared_action(self.action),
            protocol=self._protocol(device),
            caveats=tuple(caveats),
        )

    def footprint(self, spec: EnvSpec, slots: int, workers: int) -> Footprint:
        appetite = _WITH_RTX if spec.cameras and self.suite and self.renderer is None else _WITHOUT_RTX
        on_gpu = self.runs_on_gpu(spec) if self.factory is None else "cuda" in str(self.kwargs.get("sim_device"))
        return appetite.footprint(self.device, bool(on_gpu), spec, slots, workers)

    def make_batch(self, size: int) -> WorldBatch:
        from vla_rl_sims.isaac.batch import IsaacBatch
        from vla_rl_sims.isaac.lab import LabTask
        from vla_rl_sims.isaac.vec_task import GymTask

        spec = self.spec()
        scenes = LabTask(self, size) if self.factory is None else GymTask(self.factory, self.kwargs, size)
        try:
            return IsaacBatch(scenes, self.observation_map(), str(self.success), spec)
        except BaseException:
            scenes.close()
            raise

    def exemptions(self) -> dict[str, str]:
        if self.factory is None:
            return super().exemptions()
        late = "Isaac Gym updates links and cameras only in the step after a reset"
        return {**super().exemptions(), "seeding": _ONE_SEED, "fresh_frame": late}

    def runs_on_gpu(self, spec: EnvSpec) -> bool | None:
        return spec.protocol["device"] == "cuda" if self.factory is None else None

    def wanted_workers(self) -> int:
        """Ask for a worker outside the main thread, as in Ray's actors: Isaac Sim starts only in a main thread."""
        aside = self.workers is None and threading.current_thread() is not threading.main_thread()
        if aside and self.factory is None and importlib.util.find_spec("isaacsim") is not None:
            return 1
        return super().wanted_workers()

    def find_interpreter(self) -> str | None:
        """Never choose Isaac Lab's environment for a task of Isaac Gym."""
        return None if self.factory is not None and self.python is None else super().find_interpreter()

    def observation_map(self) -> ObservationMap:
        return ObservationMap(self.cameras, self.state)

    def image_shape(self) -> tuple[Any, ...]:
        sides = self.image_size if isinstance(self.image_size, (list, tuple)) else [self.image_size] * 2
        return tuple(int(side) if str(side).isdecimal() else side for side in sides)

    def preset_names(self) -> list[str]:
        names = self.presets if isinstance(self.presets, (list, tuple)) else [self.presets]
        return [str(name) for name in names if name is not None]

    def _protocol(self, device: str) -> dict[str, str]:
        stated = {
            "name": f"Isaac Lab {_LAB.pins['isaaclab']}" if self.suite else "Isaac Gym",
            "task": self.suite or self.factory,
            "success": self.success,
            "step_limit": self.max_steps,
            "presets": ", ".join(self.preset_names()),
            "overrides": self.overrides or self.kwargs,
            "renderer": self.renderer,
            "device": device,
        }
        return {key: str(value) for key, value in stated.items() if value}


def unavailable() -> str | None:
    """Return why Isaac Lab cannot run here, with the command that fixes it, or None if it can."""
    if _LAB.built() or not _LAB.lacking():
        return None
    return "Isaac Lab is not installed. Run `vla-rl setup sim=isaac`."


def declared_state(state: Mapping[str, Any]) -> dict[str, int]:
    """Return the size of each field of `sim.state`, from its columns or its name."""
    sizes = {}
    for name, source in state.items():
        if source is None:
            continue
        columns = _COLUMNS.search(str(source))
        sizes[name] = int(columns[2]) - int(columns[1] or 0) if columns else _STATE_SIZES.get(name, 0)
        expected = f"{str(source).partition('[')[0]}[START:STOP], which states its size, with 0 <= START < STOP"
        require(sizes[name] > 0, f"sim.state.{name}", source, expected)
    return sizes


def declared_action(action: Mapping[str, Any]) -> ActionSpec:
    """Return the action that `sim.action` states. It must give `size` and `rate_hz`."""
    size = action.get("size")
    if not isinstance(size, int) or size < 1:
        raise InputError(f"sim.action.size is {size!r}, but it must be the number of coordinates of an action.")
    require("rate_hz" in action, "sim.action.rate_hz", None, "the task's actions per second")
    return action_spec(action, unknown_action(size, rate_hz=1.0))

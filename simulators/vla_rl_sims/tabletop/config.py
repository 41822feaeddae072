"""The settings of `sim=tabletop`, most of which `sim=tabletop_warp` shares."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NoReturn

from vla_rl.contracts import EnvSpec, Episode, InputError, Task, World, WorldConfig, bounded, unknown
from vla_rl.envs import HostedConfig
from vla_rl_sims.imports import refuse_mixed_mujoco
from vla_rl_sims.tabletop.variation import CAMERAS, Variation

KINDS = ("colours", "lights", "camera", "friction", "mass", "delay", "noise")
SHIFTS = {
    "vision": "Colours, lights and camera poses are",
    "language": "The instructions are",
    "layout": "The props' places are",
}


@dataclass
class TabletopSettings(HostedConfig):
    distinct_starts: ClassVar[bool] = True

    suite: str = "pick_place"
    slots: int = 128
    image_size: int = bounded(64, ge=16, le=1024)
    randomise: Any = False  # true, or any of KINDS
    max_delay_s: float = bounded(0.1, ge=0, le=1)  # of the kind "delay"
    shift: str | None = None  # one of SHIFTS

    def __post_init__(self) -> None:
        super().__post_init__()
        self.randomise = _kinds(self.randomise) or False  # one spelling, so that a resumed run sees no change
        if self.shift is not None and self.shift not in SHIFTS:
            raise unknown("sim.shift", self.shift, SHIFTS)

    def unused_keys(self) -> dict[str, str]:
        own = {} if "delay" in _kinds(self.randomise) else {"max_delay_s": "sim.randomise has no delay"}
        return super().unused_keys() | own

    def with_rewards(self) -> NoReturn:
        raise InputError(
            "reward=env needs the simulator's own rewards, but the tabletop reports only success. "
            "Leave it out, or name a reward model with reward._target_."
        )

    def _describe(self, simulator: str) -> EnvSpec:
        refuse_mixed_mujoco()
        import mujoco

        from vla_rl_sims.tabletop.panda import ACTION
        from vla_rl_sims.tabletop.suites import SUITES

        if self.suite not in SUITES:
            raise unknown("tabletop suite", self.suite, SUITES)
        suite = SUITES[self.suite]
        wording = suite.paraphrases if self.shift == "language" else suite.instructions
        tasks = [
            Task(index, text.replace(" ", "_"), wording[index], suite.max_steps)
            for index, text in enumerate(suite.instructions)
        ]
        return EnvSpec(
            simulator=simulator,
            suite=self.suite,
            tasks=self.choose_tasks(tasks),
            cameras=dict.fromkeys(CAMERAS, (self.image_size, self.image_size)),
            state={"eef_pos": 3, "eef_quat": 4, "finger_pos": 2, "joint_pos": 7},
            action=ACTION,
            state_frame="base",
            protocol={
                "renderer": f"built in, {self.image_size} px",
                "mujoco": mujoco.mj_versionString(),
                "randomise": ", ".join(_kinds(self.randomise)) or "none",
                **({"longest_delay": f"{self.max_delay_s:g} s"} if "delay" in _kinds(self.randomise) else {}),
                "shift": self.shift or "none",
            },
            caveats=self._caveats(),
        )

    def _caveats(self) -> tuple[str, ...]:
        if self.shift is None:
            return ()
        return (
            f"{SHIFTS[self.shift]} unlike those of ordinary episodes (sim.shift={self.shift}), so success is not "
            "comparable with theirs. The shift is held out only for a policy that has never learnt under it.",
        )

    def variation_sampler(self) -> Callable[[Episode], Variation]:
        from vla_rl_sims.tabletop.scene import draw_variation

        return partial(draw_variation, kinds=_kinds(self.randomise), shift=self.shift, max_delay_s=self.max_delay_s)


def _kinds(randomise: Any) -> list[str]:
    """Return the kinds that a value of `sim.randomise` names. The command line gives the value as text."""
    if not isinstance(randomise, list | tuple):
        word = str(randomise).lower()
        randomise = {"true": KINDS, "false": (), "none": ()}.get(word, [randomise])
    for kind in randomise:
        if kind not in KINDS:
            error = unknown("sim.randomise kind", kind, KINDS)
            raise InputError(f"{error} Give true for all, or a list such as sim.randomise=[colours,lights].")
    return [kind for kind in KINDS if kind in randomise]


@dataclass
class TabletopConfig(TabletopSettings, WorldConfig):
    def describe(self) -> EnvSpec:
        return self._describe("tabletop")

    def make_world(self) -> World:
        from vla_rl_sims.tabletop.world import TabletopWorld  # imports MuJoCo

        return TabletopWorld(self.suite, self.image_size, self.variation_sampler())

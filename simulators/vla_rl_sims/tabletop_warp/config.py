"""The settings of `sim=tabletop_warp`."""

from dataclasses import dataclass, replace
from typing import ClassVar

from vla_rl.contracts import EnvSpec, Footprint, InputError, WorldBatch, WorldBatchConfig, require
from vla_rl.envs import SideEnvironment
from vla_rl_sims.devices import GIB, MIB, BatchMemory, check_device
from vla_rl_sims.tabletop.config import TabletopSettings

_ON_CPU = (
    "MuJoCo Warp runs on one CPU core, where sim=tabletop is faster. For the GPU it needs a driver for CUDA 13; "
    "sim.device=cuda refuses to start without one."
)
_MEMORY = BatchMemory(process=GIB // 2, fixed=GIB // 2, per_slot=MIB // 4, per_pixel=6)  # two frames are alive at once


@dataclass
class TabletopWarpConfig(TabletopSettings, WorldBatchConfig):
    device: str = "auto"  # cpu, cuda or cuda:N; auto: CUDA if Warp finds it

    side_environment: ClassVar[SideEnvironment] = SideEnvironment(
        "tabletop_warp",
        {"mujoco-warp": "4.2.0", "mujoco-core": "4.2.0", "warp-lang": "1.20.1"},
        others=("numba>=0.61", "scipy>=1.14"),  # for tabletop's start states and expert; Numba calls SciPy's LAPACK
        extra="warp",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_device(self.device)
        require(self.max_delay_s <= 0.1, "sim.max_delay_s", self.max_delay_s, "at most 0.1 in sim=tabletop_warp")

    def describe(self) -> EnvSpec:
        self.side_environment.require()
        spec = self._describe("tabletop_warp")
        from vla_rl_sims.tabletop_warp.device import find_device

        on_gpu = find_device(self.device).is_cuda
        physics = f"MuJoCo Warp {self.side_environment.pins['mujoco-warp']} on {'CUDA' if on_gpu else 'the CPU'}"
        caveats = () if on_gpu or self.device == "cpu" else (_ON_CPU,)
        return replace(spec, protocol={**spec.protocol, "physics": physics}, caveats=spec.caveats + caveats)

    def footprint(self, spec: EnvSpec, slots: int, workers: int) -> Footprint:
        return _MEMORY.footprint(self.device, self.runs_on_gpu(spec), spec, slots, workers)

    def make_batch(self, size: int) -> WorldBatch:
        from vla_rl_sims.tabletop_warp.batch import TabletopBatch
        from vla_rl_sims.tabletop_warp.device import find_device

        return TabletopBatch(self.suite, self.image_size, self.variation_sampler(), size, find_device(self.device))

    def runs_on_gpu(self, spec: EnvSpec) -> bool:
        return spec.protocol["physics"].endswith("CUDA")


def unavailable() -> str | None:
    """Return why `sim=tabletop_warp` cannot run here, with the command that fixes it, or None if it can."""
    side = TabletopWarpConfig.side_environment
    try:
        if not side.built():
            side.require()
    except InputError as error:
        return str(error)
    return None

"""The settings of `sim=tabletop`."""

from dataclasses import dataclass

from vla_rl.contracts import EnvSpec, World, WorldConfig
from vla_rl_sims.tabletop.settings import TabletopSettings


@dataclass
class TabletopConfig(TabletopSettings, WorldConfig):
    def describe(self) -> EnvSpec:
        return self._describe("tabletop")

    def make_world(self) -> World:
        from vla_rl_sims.tabletop.world import TabletopWorld  # imports MuJoCo

        return TabletopWorld(self.suite, self.image_size, self._vary())

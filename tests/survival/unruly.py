"""The toy line, with the ways of real simulators that recovery must allow for."""

import os
from dataclasses import dataclass, replace

import numpy as np

from tests.survival.faulty import FaultyLine
from tests.toy_sims import LineConfig

_LEAKED = []


@dataclass
class Drifting(FaultyLine):
    """Its state differs from process to process, as where a simulator cannot be seeded."""

    def describe(self):
        return replace(super().describe(), state={"x": 1, "process": 1})

    def make_world(self):
        world = super().make_world()
        observe = world.observe
        world.observe = lambda: (observe()[0], observe()[1] | {"process": np.array([float(os.getpid())])})
        return world


@dataclass
class Leaky(LineConfig):
    def make_world(self):
        world = super().make_world()
        reset = world.reset
        world.reset = lambda episode: _LEAKED.append(b"1" * 2**24) or reset(episode)
        return world

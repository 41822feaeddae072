"""Several suites of one simulator, as one environment."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from vla_rl.contracts import Download, EnvSpec, Episode, Footprint, InputError, Resources, SimConfig, Verdict, World
from vla_rl.envs.config import WorldConfig


def joint_spec(specs: Sequence[EnvSpec]) -> EnvSpec:
    """All their tasks, numbered anew, with the cameras and the state that they share. Refuses actions that differ."""
    first = specs[0]
    if len(specs) == 1:
        return first
    for spec in specs:
        if differences := first.action.differences(spec.action):
            listed = "; ".join(f"{name} is {ours} and {theirs}" for name, (ours, theirs) in differences.items())
            raise InputError(
                f"No one policy can act in both {first.suite} and {spec.suite}: the action's {listed}. "
                "Give them separate commands."
            )
    tasks = [task for spec in specs for task in spec.tasks]
    keys = dict.fromkeys(key for spec in specs for key in spec.protocol)
    return replace(
        first,
        suite="+".join(dict.fromkeys(spec.suite for spec in specs)),
        tasks=tuple(replace(task, index=index) for index, task in enumerate(tasks)),
        cameras={role: size for role, size in first.cameras.items() if all(s.cameras.get(role) == size for s in specs)},
        state={name: size for name, size in first.state.items() if all(s.state.get(name) == size for s in specs)},
        protocol={key: ", ".join(dict.fromkeys(s.protocol[key] for s in specs if key in s.protocol)) for key in keys},
        caveats=tuple(dict.fromkeys(caveat for spec in specs for caveat in spec.caveats)),
        parts=tuple(specs),
    )


@dataclass
class JointConfig(WorldConfig):
    """`sim.suite=[a,b]`. Any slot may be given an episode of any of the suites."""

    sims: tuple[WorldConfig, ...] = ()  # alike but for `suite` and `tasks`

    @classmethod
    def of(cls, sims: Sequence[SimConfig], tasks: Any) -> JointConfig:
        """`tasks` is `sim.tasks` as it was given, for all the suites."""
        worlds = tuple(sim for sim in sims if isinstance(sim, WorldConfig))
        if len(worlds) < len(sims):
            raise InputError(
                f"sim.suite is a list, but the slots of {type(sims[0]).__name__} are built for one suite, so several "
                "cannot share its workers. Name one. sim=libero and sim=tabletop train on several."
            )
        shared = {field.name: getattr(sims[0], field.name) for field in fields(WorldConfig)}
        return cls(**{**shared, "suite": "+".join(sim.suite for sim in sims), "tasks": tasks}, sims=worlds)

    def by_suite(self) -> tuple[SimConfig, ...]:
        return self.sims

    def with_rewards(self) -> JointConfig:
        return JointConfig.of([sim.with_rewards() for sim in self.sims], self.tasks)

    def spec(self) -> EnvSpec:
        specs = [sim.spec() for sim in self.sims]
        if len({spec.suite for spec in specs}) < len(specs):
            raise InputError(f"Two entries of sim.suite have the same name: {', '.join(s.suite for s in specs)}.")
        for spec in specs:
            if (spec.cameras, spec.state) != (specs[0].cameras, specs[0].state):
                raise InputError(
                    f"{specs[0].suite} and {spec.suite} have other cameras or state fields, so their episodes cannot "
                    "share a batch. Train on them in separate commands."
                )
        return joint_spec(specs)

    def describe(self) -> EnvSpec:
        return self.spec()

    def downloads(self) -> tuple[Download, ...]:
        return tuple(dict.fromkeys(each for sim in self.sims for each in sim.downloads()))

    def exemptions(self) -> dict[str, str]:
        return {check: reason for sim in self.sims for check, reason in sim.exemptions().items()}

    def prepare(self) -> dict[str, str]:
        return {name: value for sim in self.sims for name, value in sim.prepare().items()}

    def make_world(self) -> World:
        return JointWorld({sim.spec().suite: sim for sim in self.sims})

    def footprint(self, spec: EnvSpec, slots: int, workers: int) -> Footprint:
        return self.sims[0].footprint(spec, slots, workers)

    def choose_sizes(self, spec: EnvSpec, resources: Resources | None) -> dict[str, int]:
        return self.sims[0].choose_sizes(spec, resources)

    def with_sizes(self, **sizes: int) -> JointConfig:
        return JointConfig.of([sim.with_sizes(**sizes) for sim in self.sims], self.tasks)

    def find_interpreter(self) -> str | None:
        return self.sims[0].find_interpreter()

    def source_package(self) -> str:
        return self.sims[0].source_package()


class JointWorld(World):
    """A world of each suite, built when it is first needed. That of the latest episode is the one that runs."""

    def __init__(self, sims: dict[str, WorldConfig]) -> None:
        self._sims = sims
        self._worlds: dict[str, World] = {}
        self._suite = ""

    def reset(self, episode: Episode) -> None:
        if self._suite in self._worlds:
            self.finish()
        self._suite = episode.suite
        if episode.suite not in self._worlds:
            self._worlds[episode.suite] = self._sims[episode.suite].make_world()
        self.film_every = self._world.film_every
        self._world.reset(episode)

    def act(self, action: np.ndarray) -> bool | Verdict:
        return self._world.act(action)

    def observe(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        return self._world.observe()

    def reward(self) -> float | None:
        return self._world.reward()

    def picture(self) -> np.ndarray | None:
        return self._world.picture()

    def expert_action(self, imperfection: float) -> np.ndarray:
        return self._world.expert_action(imperfection)

    def landmarks(self) -> np.ndarray:
        return self._world.landmarks()

    def finish(self) -> None:
        self._world.finish()

    def close(self) -> None:
        while self._worlds:
            self._worlds.popitem()[1].close()

    @property
    def _world(self) -> World:
        return self._worlds[self._suite]

"""The `sim=gymnasium` settings."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from vla_rl.contracts import EnvSpec, InputError, WorldBatch, WorldBatchConfig

_OWN_ARGUMENTS = {"num_envs": "sim.slots", "max_episode_steps": "sim.max_steps"}


@dataclass
class GymnasiumConfig(WorldBatchConfig):
    suite: str = ""  # one task: a registered id, module:id, or module:factory
    kwargs: dict[str, Any] = field(default_factory=dict)  # for gym.make, gym.make_vec or the factory
    vector: bool = False  # one vector environment of `slots`, in place of a single one per slot
    instruction: str | None = None  # the text, or observation:PATH for the environment's own
    success: str | None = None  # a path in `info`, or terminated; null: success or is_success
    needs_success: bool = True  # false: accept a task that reports no success, as reward=env does
    cameras: dict[str, Any] | None = None  # role: path in the observation, or render; null: every RGB picture
    state: dict[str, Any] | None = None  # field: path in the observation; null: every vector
    action: dict[str, Any] = field(default_factory=dict)  # fields of `ActionSpec`
    rescale: bool | None = None  # whether -1 and 1 stand for the Box's ends; null: see `describe_action`

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, key in _OWN_ARGUMENTS.items():
            if name in self.kwargs:
                raise InputError(f"sim.kwargs.{name} cannot be given. Set {key}.")

    @classmethod
    def migrate(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Keep the meaning of stored settings that lack `rescale`, which stretched absolute targets over the Box."""
        return {"rescale": True} if (stored.get("action") or {}).get("mode") == "absolute" else {}

    def describe(self) -> EnvSpec:
        from vla_rl_sims.gymnasium.description import describe
        from vla_rl_sims.gymnasium.envs import make_envs

        if not self.suite:
            raise InputError("sim=gymnasium needs sim.suite: a registered id, MODULE:ID or MODULE:FACTORY.")
        with closing(make_envs(self, 2)) as envs:
            return describe(self, envs)

    def with_rewards(self) -> GymnasiumConfig:
        return replace(self, needs_success=False)

    def batched(self) -> bool:
        return self.vector

    def make_batch(self, size: int) -> WorldBatch:
        from vla_rl_sims.gymnasium.batch import GymnasiumBatch, ObservationReader
        from vla_rl_sims.gymnasium.envs import make_envs

        spec, envs = self.spec(), make_envs(self, size)
        return GymnasiumBatch(envs, ObservationReader(envs, self.cameras, self.state), spec, self.instruction_path)

    @property
    def instruction_path(self) -> str | None:
        """The path of the instruction in the observation, or None if `sim.instruction` is the text itself."""
        prefix, _, path = (self.instruction or "").partition(":")
        return path.strip() if prefix == "observation" and path else None

    def describes_in_worker(self) -> bool:
        return not self.stays_in_process()

    def stays_in_process(self) -> bool:
        return self.workers == 0 or (self.workers is None and self.vector and self.python is None)

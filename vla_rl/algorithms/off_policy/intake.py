"""What precedes the first episode: checking that replay fits, and storing the demonstrations as the agent sees them."""

import math
import shutil

import numpy as np
import torch

from vla_rl.algorithms.base import Setup
from vla_rl.algorithms.off_policy.agent import OffPolicyAgent
from vla_rl.algorithms.off_policy.buffers import ReplayBuffers
from vla_rl.algorithms.off_policy.config import OffPolicyConfig
from vla_rl.algorithms.off_policy.demonstrations import as_experience, usable_demonstrations
from vla_rl.contracts import InputError
from vla_rl.contracts.episode import derive_seed
from vla_rl.contracts.errors import require
from vla_rl.data.demonstration import Demonstration
from vla_rl.policy.room import GIB, total_memory

_SHARE_OF_MEMORY = 0.6
_MIB = 2**20


class Intake:
    """Constructing it writes nothing. `plan` is what the user should know."""

    def __init__(self, config: OffPolicyConfig, agent: OffPolicyAgent, setup: Setup, buffers: ReplayBuffers) -> None:
        self._config, self._agent, self._setup, self._buffers = config, agent, setup, buffers
        longest = math.ceil(max(task.max_steps for task in setup.spec.tasks) / agent.chunk) + 1
        require(
            config.replay_steps >= longest, "algo.replay_steps", config.replay_steps, f"at least {longest}: an episode"
        )
        self._waiting: list[Demonstration] = []
        self.plan: list[str] = []
        copied = buffers.demonstrated_rows()  # a resumed run has its own copy
        if copied is None and setup.data is not None:
            self._waiting, self.plan = usable_demonstrations(setup.data, setup.spec, agent)
            agent.adapt_to(torch.from_numpy(np.concatenate([each.actions for each in self._waiting])).float())
            self.plan.append(f"Half of each batch comes from {len(self._waiting)} demonstrations.")
        elif copied is not None:  # so that it starts as it did, should the starting weights be needed again
            agent.adapt_to(buffers.demonstrated_actions())
        self._rows = copied or sum(len(each) + 1 for each in self._waiting)
        self.plan.append(self._require_room(config.replay_steps + self._rows))

    def store_demonstrations(self) -> None:
        if self._waiting:
            watched = (
                as_experience(each, self._agent, derive_seed("demonstration", self._setup.seed, number))
                for number, each in enumerate(self._waiting)
            )
            with self._agent.watching():
                self._buffers.store_demonstrations(watched, self._rows)
            self._waiting = []

    def _require_room(self, rows: int) -> str:
        senses, on_disk = self._agent.blueprint.senses, self._config.replay_on_disk
        numbers, frames = 4 * senses.vector_size * rows, 3 * len(senses.cameras) * math.prod(senses.frame_size) * rows
        memory, disk, total = numbers + frames * (not on_disk), numbers + frames, total_memory(torch.device("cpu"))
        smaller = "algo.replay_steps or algo.image_size" if frames else "algo.replay_steps"
        if memory > _SHARE_OF_MEMORY * total:
            raise InputError(
                f"Replay would take {memory / GIB:.1f} GiB of this machine's {total / GIB:.1f}. Lower "
                f"{smaller}{', or set algo.replay_on_disk=true' if memory > numbers else ''}."
            )
        nearest = next(path for path in self._setup.replay.absolute().parents if path.exists())
        free = shutil.disk_usage(nearest).free
        if disk > free and not self._setup.replay.exists():
            raise InputError(
                f"Replay would take {disk / GIB:.1f} GiB, and the disk of {nearest} has {free / GIB:.1f} "
                f"free. Choose another run.dir, or lower {smaller}."
            )
        return f"A full replay takes {memory / _MIB:,.0f} MiB of memory and {disk / _MIB:,.0f} MiB of disk."

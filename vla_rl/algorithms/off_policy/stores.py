"""A run's two replays, its own episodes and the demonstrations, and batches that mix them."""

import math
import shutil
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vla_rl.algorithms.base import Setup
from vla_rl.algorithms.off_policy.agent import OffPolicyAgent
from vla_rl.algorithms.off_policy.config import OffPolicyConfig
from vla_rl.algorithms.off_policy.demonstrations import as_experience, usable_demonstrations
from vla_rl.algorithms.off_policy.replay import Replay, Transitions
from vla_rl.contracts import InputError
from vla_rl.contracts.episode import derive_seed
from vla_rl.contracts.errors import require
from vla_rl.data.demonstration import Demonstration
from vla_rl.policy.batch import concatenate
from vla_rl.policy.room import GIB, total_memory
from vla_rl.storage import read_json, replacing, write_json

_INDEX = "index.json"
_SHARE_OF_MEMORY = 0.6
_MIB = 2**20


class Stores:
    """Constructing it writes nothing. `plan` is what the user should know."""

    def __init__(self, config: OffPolicyConfig, agent: OffPolicyAgent, setup: Setup) -> None:
        self._config, self._agent, self._setup = config, agent, setup
        longest = math.ceil(max(task.max_steps for task in setup.spec.tasks) / agent.chunk) + 1
        require(
            config.replay_steps >= longest, "algo.replay_steps", config.replay_steps, f"at least {longest}: an episode"
        )
        self.online = Replay(
            setup.replay / "episodes", config.replay_steps, config.gamma, config.n_step, config.replay_on_disk
        )
        self.demonstrations: Replay | None = None
        self._folder = setup.replay / "demonstrations"
        self._waiting: list[Demonstration] = []
        self.plan: list[str] = []
        shown = 0
        if self._folder.is_dir():  # a resumed run has its own copy
            shown = read_json(self._folder / _INDEX, "rows")["rows"]
        elif setup.data is not None:
            self._waiting, self.plan = usable_demonstrations(setup.data, setup.spec, agent)
            agent.adapt_to(torch.from_numpy(np.concatenate([each.actions for each in self._waiting])).float())
            shown = sum(len(each) + 1 for each in self._waiting)
            self.plan.append(f"Half of each batch comes from {len(self._waiting)} demonstrations.")
        self.plan.append(self._require_room(config.replay_steps + shown))

    def take_in_demonstrations(self) -> None:
        if self._waiting:
            with replacing(self._folder) as aside:
                writing = self._replay_of(aside, 0)
                for number, each in enumerate(self._waiting):
                    seed = derive_seed("demonstration", self._setup.seed, number)
                    writing.store(number, as_experience(each, self._agent, seed))
                rows = sum(len(each) + 1 for each in self._waiting)
                write_json(aside / _INDEX, {"episodes": len(self._waiting), "rows": rows})
            self._waiting = []
        if self.demonstrations is None and self._folder.is_dir():
            index = read_json(self._folder / _INDEX, "episodes", "rows")
            self.demonstrations = self._replay_of(self._folder, index["rows"])
            self.demonstrations.restore(0, index["episodes"])

    def draw(self, size: int, generator: torch.Generator) -> Transitions:
        """Half from what people did, if there is any: demonstrations and interventions alike (RLPD, HIL-SERL)."""
        shown = self.demonstrations.steps if self.demonstrations else 0
        guided = self.online.guided if self._agent.learns_from_people else 0
        if not shown + guided:
            return self.online.draw(size, generator)
        parts = [self.online.draw(size - size // 2, generator)]
        from_guided = int((torch.rand(size // 2, generator=generator) * (shown + guided) >= shown).sum())
        if from_guided:
            parts.append(self.online.draw_guided(from_guided, generator))
        if self.demonstrations and from_guided < size // 2:
            parts.append(self.demonstrations.draw(size // 2 - from_guided, generator))
        return concatenate(parts)

    def numbers(self) -> tuple[Tensor, Tensor]:
        vectors, bases = zip(*(each.numbers() for each in (self.online, self.demonstrations) if each), strict=True)
        return torch.cat(vectors), torch.cat(bases)

    def _replay_of(self, folder: Path, rows: int) -> Replay:
        return Replay(folder, rows, self._config.gamma, self._config.n_step, self._config.replay_on_disk)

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

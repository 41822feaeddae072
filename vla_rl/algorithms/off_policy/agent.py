"""What the three algorithms train: a small network, mostly on top of a frozen base."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl.algorithms.off_policy.base import BASE, Base
from vla_rl.algorithms.off_policy.inputs import InputSpec, Percept, seen_by_base
from vla_rl.algorithms.off_policy.networks import Encoder, new_head
from vla_rl.contracts import Conventions, Conversion, Observation
from vla_rl.policy import Agent, Batch, Memory
from vla_rl.policy.folder import MANIFEST
from vla_rl.sampling.deployment import Sampled
from vla_rl.storage import write_json, write_tensors

KIND = "off_policy"
WEIGHTS = "actor.safetensors"


@dataclass(frozen=True)
class Blueprint:
    """With the base, it says all about an agent but its weights."""

    conventions: Conventions
    senses: InputSpec
    hidden: int
    acting: dict[str, Any]  # what the algorithm's own agent adds, such as bounds


@dataclass(frozen=True)
class Look:
    percept: Percept
    context: Batch | None  # the base's, if it has had to encode the observation
    queues: Sequence[Any] = ()  # what a residual keeps of each episode
    affine: Tensor | None = None  # [B, P]: a residual's, while it explores


class Network(nn.Module):
    """All of an agent that learns, and all that a `Learner` needs of it."""

    trained: Tensor

    def __init__(self, encoder: Encoder, hidden: int, choices: int, outputs: int) -> None:
        super().__init__()
        self.choices = choices
        self.encoder, self.head = encoder, new_head(encoder.size, hidden, outputs)
        self.register_buffer("trained", torch.tensor(False))


class OffPolicyAgent(Agent):
    """observation -> `look` -> percept -> `network` -> choice `[B, choices]` in [-1, 1] -> `execute` -> chunk"""

    algorithm: ClassVar[str]
    learns_from_people: ClassVar[bool] = True  # whether a person's action is a choice that it could have made
    chunk = 1

    def __init__(self, blueprint: Blueprint, base: Base | None, choices: int, outputs: int, base_size: int = 0) -> None:
        super().__init__()
        self.blueprint, self.conventions, self.choices = blueprint, blueprint.conventions, choices
        self.network = Network(Encoder(blueprint.senses, base_size), blueprint.hidden, choices, outputs)
        self.label, self._source = self.algorithm, base
        self.conversion = Conversion()  # to the numbers of another environment than the one it learnt in
        self.guard: Callable[[], None] | None = None  # raises if acting must stop
        if base is not None:
            self.base = base.agent
            self.conventions = self.conventions.trained_in(self.base.conventions)
            self.label = f"{self.algorithm} over {self.base.label}"
            self.history, self.caveats = self.base.history, self.base.caveats

    @torch.no_grad()
    def act(self, observation: Observation, memories: Sequence[Memory]) -> np.ndarray:
        self.require_fit_to_act()
        look = self.look(observation, memories)
        return self.conversion(self.execute(look, self.choose(look.percept, None)))

    @torch.no_grad()
    def look(self, observation: Observation, memories: Sequence[Memory], affine: Tensor | None = None) -> Look:
        """Once for each observation of an episode, in order. A residual explores with an `affine` term `[B, P]`."""
        senses = self.blueprint.senses
        if not senses.frozen:
            return Look(senses.read(observation, self.conventions, self.device), None)
        context = self.open_base.look(observation)
        return Look(seen_by_base(self.open_base.policy.features(context)), context)

    @abstractmethod
    def choose(self, percept: Percept, noise: Tensor | None, by_actor: Tensor | None = None) -> Tensor:
        """As deployed or, given `noise` `[B, choices]`, while exploring.

        A row that is not `by_actor` `[B]` leaves the network out, if there is a base.
        """

    @abstractmethod
    def execute(self, look: Look, choice: Tensor) -> np.ndarray: ...

    def chosen(self, choice: Tensor, executed: Tensor) -> Tensor:
        """What the critics learn about: the `executed` `[B, C, D]` action, whoever chose it."""
        return executed[:, 0]

    @property
    def changed(self) -> bool:
        """Whether it is deployed otherwise than before it had learnt."""
        return bool(self.network.trained)

    def adapt_to(self, demonstrated: Tensor) -> None:
        """See the demonstrations' actions `[N, D]`, before anything is played."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Within, `look` is given recorded observations, which do not come in real time."""
        yield

    def require_fit_to_act(self) -> None:
        if self.guard is not None:
            self.guard()

    @property
    def open_base(self) -> Sampled:
        assert isinstance(self.base, Sampled), "a black box is refused where its network is needed"
        return self.base

    @property
    def device(self) -> torch.device:
        return self.network.trained.device

    def given(self) -> Mapping[str, Tensor]:
        """Not the network: how its random start rounds depends on the processor, and a checkpoint holds it whole."""
        return {} if self._source is None else self.base.state_dict()

    def learned(self) -> Mapping[str, Tensor]:
        return self.network.state_dict()

    def save(self, folder: Path) -> None:
        write_tensors(folder / WEIGHTS, self.learned())
        if self._source is not None:
            (folder / BASE).mkdir()
            self.base.save(folder / BASE)
        base = self._source and self._source.settings
        write_json(
            folder / MANIFEST, {"kind": KIND, "algorithm": self.algorithm, **asdict(self.blueprint), "base": base}
        )

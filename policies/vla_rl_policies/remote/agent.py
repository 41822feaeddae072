"""The client side of a policy server, with a connection for each episode."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.contracts import Conventions, Conversion, Observation, RunError
from vla_rl.policy import MANIFEST, Agent, Memory, Overlap, Overlaps
from vla_rl.serving import Client, write_overlap
from vla_rl.storage import write_json

KIND = "remote"
FIRST_PATIENCE = 10  # times `policy.timeout_s`: openpi's server compiles its policy at the first request


@dataclass
class _Line:
    """Hangs up when its episode's memory is dropped, which ends that episode on the server too."""

    client: Client
    asked: bool = False  # both outlast a call in which another row fails, so that none is asked twice
    chunk: np.ndarray | None = None

    def __post_init__(self) -> None:
        weakref.finalize(self, self.client.close)


class Remote(Agent):
    served_hash: str | None = None  # of the weights behind the server, if it tells
    conversion = Conversion()  # from the server's actions to the environment's

    def __init__(
        self,
        url: str,
        timeout_s: float,
        conventions: Conventions,
        chunk: int,
        write: Callable[[Observation, int], dict[str, Any]],
        preset: str | None = None,
    ) -> None:
        super().__init__()
        self.label, self.conventions, self.chunk = f"the policy at {url}", conventions, chunk
        self._url, self._timeout_s, self._write, self._preset = url, timeout_s, write, preset
        self._has_answered = False

    def act(self, observation: Observation, memories: Sequence[Memory]) -> np.ndarray:
        return self._ask(observation, memories, [{}] * len(memories))[:, : self.chunk]

    def plan(
        self, observation: Observation, memories: Sequence[Memory], overlaps: Overlaps | None = None
    ) -> np.ndarray:
        wanted = {} if self._preset else {"plan": True}  # openpi's server always gives its whole horizon
        heeded = overlaps if overlaps and self.takes_overlaps else [None] * len(memories)
        return self._ask(observation, memories, [wanted | write_overlap(self._as_served(each)) for each in heeded])

    def processing(self) -> Mapping[str, object]:
        return {"served": self.served_hash} if self.served_hash else {}

    def _as_served(self, overlap: Overlap | None) -> Overlap | None:
        return overlap and Overlap(self.conversion.inverse(overlap.actions), overlap.executed)

    def _ask(
        self, observation: Observation, memories: Sequence[Memory], extras: Sequence[dict[str, Any]]
    ) -> np.ndarray:
        """As many actions as every row was given. `extras` are each row's further keys."""
        observation, lines = observation.on_host(), []
        timeout_s = self._timeout_s * (1 if self._has_answered else FIRST_PATIENCE)
        for row, memory in enumerate(memories):
            message = self._write(observation, row) | extras[row]
            if self not in memory.kept:
                memory.kept[self] = _Line(self._connect(timeout_s))
                message |= {} if self._preset else {"reset": True, "seed": _seed(memory.rng)}
            lines.append(line := memory.kept[self])
            if not line.asked:
                line.client.send(message)
                line.asked = True
        chunks = []
        for line in lines:
            if line.chunk is None:
                line.asked = False  # an error is an answer too
                line.chunk, line.asked = self._chunk(line.client.receive(timeout_s)), True
            chunks.append(line.chunk)
        for line in lines:
            line.asked, line.chunk = False, None
        self._has_answered, shortest = True, min(map(len, chunks))
        return self.conversion(np.stack([chunk[:shortest] for chunk in chunks]))

    def _connect(self, timeout_s: float) -> Client:
        client = Client(self._url, timeout_s)
        if self.served_hash and served_hash(client.metadata) != self.served_hash:
            client.close()
            raise RunError(
                f"The server at {self._url} now has other weights than when this run started. Serve the first ones "
                "again, and resume the run."
            )
        return client

    def _chunk(self, answer: dict[Any, Any]) -> np.ndarray:
        actions, size = answer.get("actions", ()), self.conventions.action.size
        if not isinstance(actions, np.ndarray) or actions.shape[1:] != (size,) or len(actions) < self.chunk:
            raise RunError(
                f"The server at {self._url} gave actions of the shape {np.shape(actions)}, and at least {self.chunk} "
                f"of {size} numbers are needed. Check which policy it serves, or lower policy.chunk."
            )
        return actions.astype(np.float32)

    def save(self, folder: Path) -> None:
        stored = {"url": self._url, "chunk": self.chunk, "conventions": self._preset, "hash": self.served_hash}
        write_json(folder / MANIFEST, {"kind": KIND, **stored})


def served_hash(greeting: Mapping[Any, Any]) -> str | None:
    described = greeting.get("vla_rl")
    return described.get("hash") if isinstance(described, dict) else None


def _seed(rng: np.random.Generator) -> int:
    """The generator's own if it has one, so that the server draws the noise that a local policy would."""
    own = getattr(rng.bit_generator.seed_seq, "entropy", None)
    return own if isinstance(own, int) and own < 2**64 else int(rng.integers(2**63))

"""`policy=remote`: a policy that runs on a server, which this client reaches with one connection per episode."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from websockets.exceptions import InvalidURI
from websockets.uri import parse_uri

from vla_rl.contracts import (
    OF_TRAINING,
    ActionSpec,
    Camera,
    Conventions,
    Conversion,
    EnvSpec,
    InputError,
    Observation,
    RunError,
    bounded,
    require,
)
from vla_rl.policy import (
    MANIFEST,
    Agent,
    Memory,
    Overlap,
    Overlaps,
    PolicyConfig,
    Source,
    find_folder,
    require_kind,
    whole_checkpoint,
)
from vla_rl.serving import (
    DROID,
    LIBERO,
    OPENPI_DROID,
    OPENPI_LIBERO,
    PROTOCOL,
    Client,
    Inputs,
    allow_connections,
    as_droid,
    as_libero,
    is_loopback,
    write_overlap,
)
from vla_rl.storage import read_json, write_json

_DEFAULT_URL = "ws://127.0.0.1:8000"
_MAX_CONNECTIONS = 4096
_OPENPI = {"libero": (LIBERO, OPENPI_LIBERO, as_libero), "droid": (DROID, OPENPI_DROID, as_droid)}

_KIND = "remote"
_FIRST_TIMEOUT_FACTOR = 10  # times `policy.timeout_s`: openpi's server compiles its policy at the first request


@dataclass
class RemoteConfig(PolicyConfig):
    why_no_sampler: ClassVar[str] = "policy=remote samples on its server"

    url: str | None = None  # null: the one that `path` stores, else port 8000 of this machine
    conventions: Literal["libero", "droid"] | None = None  # for openpi's own server, which does not say what it expects
    timeout_s: float = bounded(60.0, gt=0, le=10**6)  # the first request may take ten times as long

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.denoising_steps is None, "policy.denoising_steps", self.denoising_steps, "set on the server")

    def load(self, spec: EnvSpec, device: torch.device) -> "RemoteAgent":
        if self.path is not None:
            return self._load_stored(spec, device)
        url = self.url or _DEFAULT_URL
        _host(url)
        allow_connections(_MAX_CONNECTIONS)
        try:
            with closing(Client(url, _FIRST_TIMEOUT_FACTOR * self.timeout_s)) as client:
                metadata = client.metadata
        except RunError as error:
            raise InputError(str(error)) from error
        if self.conventions is not None:
            example, conventions, write = _OPENPI[self.conventions]
            agent = RemoteAgent(
                url, self.timeout_s, conventions, self.chunk or example.executes, write, self.conventions
            )
        else:
            agent = self._from_metadata(url, metadata.get("vla_rl"), spec)
        agent.conversion, agent.served_hash = agent.conventions.conversion(spec), served_hash(metadata)
        return agent

    def _from_metadata(self, url: str, description: object, spec: EnvSpec) -> "RemoteAgent":
        """Build the agent for a vla-rl server, from the description that it sends to each new connection."""
        if not isinstance(description, dict):
            raise InputError(f"The server at {url} is not ours. For openpi's, set policy.conventions=libero or droid.")
        if description.get("protocol") != PROTOCOL:
            raise InputError(f"The server at {url} speaks another protocol. Use one version of vla-rl on both.")
        try:
            return self._from_description(url, description, spec)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"The greeting of {url} cannot be read ({error!r}). Upgrade vla-rl.") from error

    def hub_sources(self, spec: EnvSpec) -> tuple[Source, ...]:
        return whole_checkpoint(self.path)

    def _from_description(self, url: str, description: dict[str, Any], spec: EnvSpec) -> "RemoteAgent":
        cameras = {role: (height, width) for role, (height, width) in description["cameras"].items()}
        inputs = Inputs(cameras, description["state"], description["history"])
        keys = {role: Camera(f"images/{role}") for role in cameras}
        trained: dict[str, Any] = {name: description.get(name) for name in OF_TRAINING}
        conventions = Conventions(ActionSpec.from_dict(description["action"]), keys, tuple(inputs.state), **trained)
        agent = RemoteAgent(
            url,
            self.timeout_s,
            conventions,
            self.choose_chunk(description["chunk"], description["chunk"]),
            inputs.write,
        )
        agent.label, agent.history = f"{description['label']} at {url}", inputs.history
        agent.caveats, agent.takes_overlaps = tuple(description["caveats"]), bool(description.get("takes_overlaps"))
        agent.caveats += tuple(
            f"The {role} camera gives {spec.cameras[role]} pixels, and the served policy's gave {size}."
            for role, size in cameras.items()
            if size != spec.cameras.get(role, size)
        )
        return agent

    def _load_stored(self, spec: EnvSpec, device: torch.device) -> "RemoteAgent":
        """Connect to the server that the folder `path` names, and check that it still has the same weights."""
        folder = find_folder(str(self.path))
        require_kind(str(folder), _KIND)
        stored = read_json(folder / MANIFEST, "url", "chunk", "conventions")
        if self.url is None and not is_loopback(_host(stored["url"])):
            raise InputError(
                f"{folder} was trained on the server at {stored['url']}. A folder alone cannot make this machine send "
                "its pictures and its key elsewhere, so name the server with policy.url=."
            )
        url, chunk = self.url or stored["url"], self.chunk or stored["chunk"]
        conventions = self.conventions or stored["conventions"]
        agent = replace(self, path=None, url=url, chunk=chunk, conventions=conventions).load(spec, device)
        if stored.get("hash") and agent.served_hash != stored["hash"]:
            raise InputError(
                f"The server at {url} has other weights than those that {folder} was trained on. Serve those, with the "
                f"same policy.precision. To use these all the same, delete `hash` from its {MANIFEST}."
            )
        return agent


class RemoteAgent(Agent):
    """Sends each observation to a server. `write` turns one row of an observation into the request."""

    served_hash: str | None = None  # the hash of the server's weights, if it reports one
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
        return self._request(observation, memories, [{}] * len(memories))[:, : self.chunk]

    def plan(
        self, observation: Observation, memories: Sequence[Memory], overlaps: Overlaps | None = None
    ) -> np.ndarray:
        wanted = {} if self._preset else {"plan": True}  # openpi's server always gives its whole horizon
        per_row = overlaps if overlaps and self.takes_overlaps else [None] * len(memories)
        return self._request(
            observation, memories, [wanted | write_overlap(self._in_server_units(each)) for each in per_row]
        )

    def processing(self) -> Mapping[str, object]:
        return {"served": self.served_hash} if self.served_hash else {}

    def _in_server_units(self, overlap: Overlap | None) -> Overlap | None:
        return overlap and Overlap(self.conversion.inverse(overlap.actions), overlap.executed)

    def _request(
        self, observation: Observation, memories: Sequence[Memory], extras: Sequence[dict[str, Any]]
    ) -> np.ndarray:
        """Send every row with its `extras`, and return the actions `[B, n, A]`, cut to the shortest answer."""
        observation = observation.on_host()
        connections = []
        timeout_s = self._timeout_s * (1 if self._has_answered else _FIRST_TIMEOUT_FACTOR)
        for row, memory in enumerate(memories):
            message = self._write(observation, row) | extras[row]
            if self not in memory.kept:
                memory.kept[self] = _Connection(self._connect(timeout_s))
                if not self._preset:
                    message |= {"reset": True, "seed": _seed(memory.rng)}
            connection = memory.kept[self]
            connections.append(connection)
            if not connection.sent:
                connection.client.send(message)
                connection.sent = True
        chunks = []
        for connection in connections:
            if connection.chunk is None:
                connection.sent = False  # an error is an answer too
                connection.chunk = self._read_chunk(connection.client.receive(timeout_s))
                connection.sent = True
            chunks.append(connection.chunk)
        for connection in connections:
            connection.sent, connection.chunk = False, None
        self._has_answered = True
        shortest = min(map(len, chunks))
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

    def _read_chunk(self, answer: dict[Any, Any]) -> np.ndarray:
        actions, size = answer.get("actions", ()), self.conventions.action.size
        if not isinstance(actions, np.ndarray) or actions.shape[1:] != (size,) or len(actions) < self.chunk:
            raise RunError(
                f"The server at {self._url} gave actions of the shape {np.shape(actions)}, and at least {self.chunk} "
                f"of {size} numbers are needed. Check which policy it serves, or lower policy.chunk."
            )
        return actions.astype(np.float32)

    def save(self, folder: Path) -> None:
        stored = {"url": self._url, "chunk": self.chunk, "conventions": self._preset, "hash": self.served_hash}
        write_json(folder / MANIFEST, {"kind": _KIND, **stored})


def _host(url: str) -> str:
    """Return the host of `url`. An invalid address, or one with a password, is refused."""
    try:
        parsed = parse_uri(url)
    except (InvalidURI, ValueError) as error:
        raise InputError(f"policy.url is '{url}', but it must be such as {_DEFAULT_URL}.") from error
    require(parsed.user_info is None, "policy.url", "an address with a password", "without one: reports show it")
    return parsed.host


@dataclass
class _Connection:
    """One episode's connection. It closes when the episode's memory is dropped, which tells the server."""

    client: Client
    sent: bool = False  # `sent` and `chunk` survive a call in which another row fails, so no request is repeated
    chunk: np.ndarray | None = None

    def __post_init__(self) -> None:
        weakref.finalize(self, self.client.close)


def served_hash(metadata: Mapping[Any, Any]) -> str | None:
    description = metadata.get("vla_rl")
    return description.get("hash") if isinstance(description, dict) else None


def _seed(rng: np.random.Generator) -> int:
    """The seed of `rng` if it has one, so that the server draws the same noise as a local policy would."""
    own = getattr(rng.bit_generator.seed_seq, "entropy", None)
    return own if isinstance(own, int) and own < 2**64 else int(rng.integers(2**63))

"""The settings of `policy=remote`."""

from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import torch
from websockets.exceptions import InvalidURI
from websockets.uri import parse_uri

from vla_rl.contracts import (
    OF_TRAINING,
    ActionSpec,
    Camera,
    Conventions,
    EnvSpec,
    InputError,
    RunError,
    bounded,
    require,
)
from vla_rl.policy import MANIFEST, PolicyConfig, Source, find_folder, require_kind, whole_checkpoint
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
)
from vla_rl.storage import read_json
from vla_rl_policies.remote.agent import FIRST_PATIENCE, KIND, Remote, served_hash

_LOCAL = "ws://127.0.0.1:8000"
_MOST_EPISODES = 4096  # at once
_OPENPI = {"libero": (LIBERO, OPENPI_LIBERO, as_libero), "droid": (DROID, OPENPI_DROID, as_droid)}


@dataclass
class RemoteConfig(PolicyConfig):
    why_no_sampler: ClassVar[str] = "policy=remote samples on its server"

    url: str | None = None  # null: the one that `path` stores, else port 8000 of this machine
    conventions: Literal["libero", "droid"] | None = None  # for openpi's own server, which does not say what it expects
    timeout_s: float = bounded(60.0, gt=0, le=10**6)  # the first request may take ten times as long

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.denoising_steps is None, "policy.denoising_steps", self.denoising_steps, "set on the server")

    def load(self, spec: EnvSpec, device: torch.device) -> Remote:
        if self.path is not None:
            return self._load_stored(spec, device)
        url = self.url or _LOCAL
        _host(url)
        allow_connections(_MOST_EPISODES)
        try:
            with closing(Client(url, FIRST_PATIENCE * self.timeout_s)) as client:
                greeting = client.metadata
        except RunError as error:
            raise InputError(str(error)) from error
        if self.conventions is not None:
            example, conventions, write = _OPENPI[self.conventions]
            agent = Remote(url, self.timeout_s, conventions, self.chunk or example.executes, write, self.conventions)
        else:
            agent = self._described(url, greeting.get("vla_rl"), spec)
        agent.conversion, agent.served_hash = agent.conventions.conversion(spec), served_hash(greeting)
        return agent

    def _described(self, url: str, described: object, spec: EnvSpec) -> Remote:
        if not isinstance(described, dict):
            raise InputError(f"The server at {url} is not ours. For openpi's, set policy.conventions=libero or droid.")
        if described.get("protocol") != PROTOCOL:
            raise InputError(f"The server at {url} speaks another protocol. Use one version of vla-rl on both.")
        try:
            return self._ours(url, described, spec)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"The greeting of {url} cannot be read ({error!r}). Upgrade vla-rl.") from error

    def hub_sources(self, spec: EnvSpec) -> tuple[Source, ...]:
        return whole_checkpoint(self.path)

    def _ours(self, url: str, described: dict[str, Any], spec: EnvSpec) -> Remote:
        cameras = {role: (height, width) for role, (height, width) in described["cameras"].items()}
        inputs = Inputs(cameras, described["state"], described["history"])
        keys = {role: Camera(f"images/{role}") for role in cameras}
        trained: dict[str, Any] = {name: described.get(name) for name in OF_TRAINING}
        conventions = Conventions(ActionSpec.from_dict(described["action"]), keys, tuple(inputs.state), **trained)
        agent = Remote(
            url, self.timeout_s, conventions, self.choose_chunk(described["chunk"], described["chunk"]), inputs.write
        )
        agent.label, agent.history = f"{described['label']} at {url}", inputs.history
        agent.caveats, agent.takes_overlaps = tuple(described["caveats"]), bool(described.get("takes_overlaps"))
        agent.caveats += tuple(
            f"The {role} camera gives {spec.cameras[role]} pixels, and the served policy's gave {size}."
            for role, size in cameras.items()
            if size != spec.cameras.get(role, size)
        )
        return agent

    def _load_stored(self, spec: EnvSpec, device: torch.device) -> Remote:
        folder = find_folder(str(self.path))
        require_kind(str(folder), KIND)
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


def _host(url: str) -> str:
    try:
        parsed = parse_uri(url)
    except (InvalidURI, ValueError) as error:
        raise InputError(f"policy.url is '{url}', but it must be such as {_LOCAL}.") from error
    require(parsed.user_info is None, "policy.url", "an address with a password", "without one: reports show it")
    return parsed.host

"""`vla-rl serve`: load a policy and start the server of `vla_rl.serving`."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from vla_rl.commands.keywords import takes_keywords
from vla_rl.config.settings import load_settings, to_values
from vla_rl.contracts import EnvSpec, InputError, SimConfig
from vla_rl.distributed.device import choose_device
from vla_rl.policy import TRAINED_IN, PolicyConfig, find_folder
from vla_rl.policy.trained_in import read_trained_in
from vla_rl.runs.progress import Display
from vla_rl.sampling.base import SamplerConfig
from vla_rl.sampling.deployment import deploy
from vla_rl.serving.server import ServeConfig, Server, bound

_STDOUT = 1


@dataclass
class ServeSettings:
    policy: PolicyConfig
    sampler: SamplerConfig
    sim: SimConfig  # only for a checkpoint that does not say where it was trained
    serve: ServeConfig
    seed: int = 0
    device: str = "auto"


def load(arguments: Sequence[str], stored: dict[str, Any] | None = None) -> tuple[ServeSettings, dict[str, Any]]:
    settings = load_settings(ServeSettings, arguments, stored)
    return settings, to_values(settings)


@takes_keywords
def serve(*arguments: str) -> None:
    """Answer observations with a policy's actions, over openpi's websocket protocol, until Ctrl-C."""
    settings, display = load(arguments)[0], Display()
    config, device = settings.serve, choose_device(settings.device)
    config.key()  # refuses an open address without a key, before anything is bound
    with bound(config) as listener:
        spec = _spec(settings, arguments)
        try:
            agent = deploy(settings.policy.load(spec, device), settings.sampler)
        except InputError as error:
            if config.image_size is None:
                raise
            raise InputError(
                f"{error} Here serve.image_size={config.image_size} takes the place of {spec.group}.image_size."
            ) from error
        display.note(*agent.caveats)
        server = Server(agent, spec, config, settings.seed, _write_line)
        host = f"[{config.host}]" if ":" in config.host else config.host
        with suppress(KeyboardInterrupt), server.serving(listener) as answering:
            display.say(f"Serving {agent.label} ({device}) at ws://{host}:{listener.getsockname()[1]}", "bold")
            answering.result()


def _write_line(text: str) -> None:
    """Write to the descriptor. A thread that is blocked inside `sys.stdout` would keep the process from ending."""
    os.write(_STDOUT, f"{text}\n".encode(errors="replace"))


def _spec(settings: ServeSettings, arguments: tuple[str, ...]) -> EnvSpec:
    """Return the environment that the policy was trained in, or else `sim`'s, at `serve.image_size`."""
    path, size = settings.policy.path, settings.serve.image_size
    stored = read_trained_in(find_folder(path, files=[TRAINED_IN])) if path else None
    if stored and any(argument.startswith(("sim=", "sim.")) for argument in arguments):
        raise InputError(f"The sim keys would have no effect, since {path} says what it sees. Leave them out.")
    spec = stored or settings.sim.spec()
    return spec if size is None else replace(spec, cameras=dict.fromkeys(spec.cameras, (size, size)))

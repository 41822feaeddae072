"""`vla-rl serve`."""

import threading
from contextlib import suppress
from dataclasses import dataclass, replace

from vla_rl.config.settings import load_settings
from vla_rl.contracts import SimConfig
from vla_rl.policy import PolicyConfig
from vla_rl.policy.folder import find_folder
from vla_rl.policy.trained_in import TRAINED_IN, read_trained_in
from vla_rl.runs.device import choose_device
from vla_rl.runs.progress import Display
from vla_rl.sampling.base import SamplerConfig
from vla_rl.sampling.deployment import deploy
from vla_rl.serving.config import ServeConfig
from vla_rl.serving.server import Server, bound


@dataclass
class ServeSettings:
    policy: PolicyConfig
    sampler: SamplerConfig
    sim: SimConfig  # only for a checkpoint that does not say where it was trained
    serve: ServeConfig
    seed: int = 0
    device: str = "auto"


def serve(*arguments: str) -> None:
    """Answer observations with a policy's actions, over openpi's websocket protocol, until Ctrl-C."""
    settings, display = load_settings(ServeSettings, arguments), Display()
    config, path, device = settings.serve, settings.policy.path, choose_device(settings.device)
    config.key()
    with bound(config) as listener:
        spec = (path and read_trained_in(find_folder(path, files=[TRAINED_IN]))) or settings.sim.spec()
        if config.image_size is not None:
            spec = replace(spec, cameras=dict.fromkeys(spec.cameras, (config.image_size, config.image_size)))
        agent = deploy(settings.policy.load(spec, device), settings.sampler)
        display.note(*agent.caveats)
        server = Server(agent, spec, config, settings.seed, display.say)
        host = f"[{config.host}]" if ":" in config.host else config.host
        with suppress(KeyboardInterrupt), server.serving(listener):
            display.say(f"Serving {agent.label} ({device}) at ws://{host}:{listener.getsockname()[1]}", "bold")
            threading.Event().wait()

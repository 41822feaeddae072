"""Starting the bridge and, for a rehearsal, the virtual Franka behind it."""

import shutil
import socket
from contextlib import ExitStack, closing
from functools import partial

from vla_rl.contracts import EnvSpec, InputError
from vla_rl.storage import user_path
from vla_rl_robot.channel import ChildProcess
from vla_rl_robot.client import BridgeClient
from vla_rl_robot.env import FrankaEnv
from vla_rl_robot.settings import FrankaSettings
from vla_rl_robot.teleop.inputs import open_inputs

# glibc would hand each frame's memory back to the kernel, and the bridge would pay page faults for the next.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(1 << 25), "MALLOC_TRIM_THRESHOLD_": str(1 << 26)}


def open_franka(config: FrankaSettings, spec: EnvSpec) -> FrankaEnv:
    if not config.virtual:
        config.safety.require_box()
    python = interpreter(config.python)
    with ExitStack() as stack:
        scene, variables, sockets = start_virtual_franka(config, stack) if config.virtual else (None, {}, [])
        bridge = ChildProcess(
            "The bridge", "vla_rl_robot.bridge:serve", config, python, _KEEP_MEMORY | variables, sockets
        )
        stack.enter_context(closing(bridge))
        say, stop = partial(bridge.tell, "say"), partial(bridge.tell, "stop")
        client = BridgeClient(config, bridge, stack.enter_context(open_inputs(config.teleop, say, stop)))
        client.connect()
        env = FrankaEnv(config, spec, client, scene)
        env.resources = stack.pop_all()
        return env


def start_virtual_franka(
    config: FrankaSettings, stack: ExitStack
) -> tuple[ChildProcess, dict[str, str], list[socket.socket]]:
    """Its process, and what a bridge needs to reach it: variables for the middleware, or else a socket."""
    variables = stack.enter_context(config.isolated())
    ours, theirs = (stack.enter_context(each) for each in socket.socketpair())
    scene = ChildProcess("The virtual Franka", "vla_rl_robot.virtual_franka.process:serve", config, sockets=[ours])
    stack.enter_context(closing(scene))
    if not config.has_middleware:
        return scene, variables, [theirs]
    entry, python = "vla_rl_robot.virtual_franka.relay:serve", interpreter(config.python)
    stack.enter_context(closing(ChildProcess("The virtual Franka's node", entry, config, python, variables, [theirs])))
    return scene, variables, []


def interpreter(given: str | None) -> str | None:
    if given is None:
        return None
    path = user_path(given)
    if (found := shutil.which(path / "bin" / "python" if path.is_dir() else path)) is None:
        raise InputError(f"robot.python={given} is neither a program nor an environment with a bin/python.")
    return str(user_path(found).absolute())

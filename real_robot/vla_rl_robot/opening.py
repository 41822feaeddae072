"""Starting the bridge and, for a rehearsal, the virtual Franka behind it."""

import shutil
import socket
from contextlib import ExitStack, closing

from vla_rl.contracts import InputError
from vla_rl.storage import user_path
from vla_rl_robot.config import FrankaConfig
from vla_rl_robot.env import FrankaEnv
from vla_rl_robot.keyboard import listening
from vla_rl_robot.link import Child
from vla_rl_robot.station import Station
from vla_rl_robot.virtual import VirtualConfig

# glibc would hand each frame's memory back to the kernel, and the bridge would pay page faults for the next.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(1 << 25), "MALLOC_TRIM_THRESHOLD_": str(1 << 26)}


def open_franka(config: FrankaConfig) -> FrankaEnv:
    spec, python = config.spec(), interpreter(config.python)
    with ExitStack() as stack:
        scene, variables, sockets = start_virtual_franka(config, stack) if config.virtual else (None, {}, [])
        bridge = Child("The bridge", "vla_rl_robot.bridge:serve", config, python, _KEEP_MEMORY | variables, sockets)
        stack.enter_context(closing(bridge))
        station = Station(config, bridge, stack.enter_context(listening(lambda word: bridge.tell("say", word))))
        station.connect()
        env = FrankaEnv(config, spec, station, scene)
        env.resources = stack.pop_all()
        return env


def start_virtual_franka(config: FrankaConfig, stack: ExitStack) -> tuple[Child, dict[str, str], list[socket.socket]]:
    """Its process, and what a bridge needs to reach it: variables for the middleware, or else a socket."""
    variables = stack.enter_context(config.isolated())
    ours, theirs = (stack.enter_context(each) for each in socket.socketpair())
    scene = Child("The virtual Franka", "vla_rl_robot.virtual.clock:serve", config, sockets=[ours])
    stack.enter_context(closing(scene))
    if isinstance(config, VirtualConfig):
        return scene, variables, [theirs]
    entry, python = "vla_rl_robot.virtual.relay:serve", interpreter(config.python)
    stack.enter_context(closing(Child("The virtual Franka's node", entry, config, python, variables, [theirs])))
    return scene, variables, []


def interpreter(given: str | None) -> str | None:
    if given is None:
        return None
    path = user_path(given)
    if (found := shutil.which(path / "bin" / "python" if path.is_dir() else path)) is None:
        raise InputError(f"robot.python={given} is neither a program nor an environment with a bin/python.")
    return str(user_path(found).absolute())

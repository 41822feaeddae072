"""All that the operator has at the command's own machine: the keyboard, and perhaps a SpaceMouse or a gamepad."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass

from vla_rl.contracts import RunError
from vla_rl_robot.driver import Twist
from vla_rl_robot.teleop import keyboard
from vla_rl_robot.teleop.config import TeleopConfig
from vla_rl_robot.teleop.device import Device, DeviceReader
from vla_rl_robot.teleop.gamepad import Gamepad
from vla_rl_robot.teleop.spacemouse import SpaceMouse

_DEVICES: dict[str, Callable[[], Device]] = {"spacemouse": SpaceMouse, "gamepad": Gamepad}
_POLL_S = 0.01


@dataclass
class Inputs:
    keyboard: bool = False  # whether there is a terminal
    help: str = ""  # the keys and buttons, to be printed once
    twist: Twist | None = None  # the device's latest, which its thread replaces


@contextmanager
def open_inputs(config: TeleopConfig, say: Callable[[str], None], stop: Callable[[str], None]) -> Iterator[Inputs]:
    """`say` takes the operator's words and `stop` the cause of a hold, both from other threads."""
    with ExitStack() as stack:
        inputs, lines = Inputs(), []
        if config.device is not None:
            connect = _DEVICES[config.device]
            lines.append(stack.enter_context(_reading(lambda: DeviceReader(config, connect, say, stop), inputs, stop)))
        inputs.keyboard = stack.enter_context(keyboard.listening(say))
        inputs.help = "\n".join([keyboard.HELP, *lines] if inputs.keyboard else lines)
        yield inputs


@contextmanager
def _reading(make_reader: Callable[[], DeviceReader], inputs: Inputs, stop: Callable[[str], None]) -> Iterator[str]:
    """Yields the device's help. It is opened on the thread that reads it, as SDL demands."""
    done = threading.Event()
    opened: Future[str] = Future()

    def read() -> None:
        try:
            with closing(make_reader()) as reader:
                opened.set_result(reader.help)
                with suppress(RunError):  # the bridge is gone, which the main thread reports
                    while not done.wait(_POLL_S):
                        reader.poll(time.monotonic())
                        inputs.twist = reader.twist
        except Exception as error:
            if not opened.done():
                opened.set_exception(error)
                return
            stop("an error in reading the operator's device")  # which may be how they would stop the arm
            raise

    thread = threading.Thread(target=read, daemon=True)
    thread.start()
    try:
        yield opened.result()
    finally:
        done.set()
        thread.join()

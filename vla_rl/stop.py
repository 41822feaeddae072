"""Stop a run at its next checkpoint after Ctrl-C, a scheduler's SIGTERM, a hang-up or a request from Ray's driver."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

WAITING = "Stopping at the next checkpoint, if runtime.grace_s is enough for it. Ctrl-C again stops at once."

TERMINATING = signal.SIGTERM, signal.SIGHUP
"""The signals that stop a command as Ctrl-C does."""


class Stop:
    """A request to stop, shared by the signal handlers and the training loop."""

    def __init__(self, waits: bool = False) -> None:
        self.asked = False
        self.saving = False  # whether a checkpoint is being written, which may outlast the grace period
        self.waits = waits  # whether stopping at once would lose work that a checkpoint is about to keep

    def ask(self) -> bool:
        """Request a stop, and return whether it is worth waiting for the run to end by itself."""
        self.asked = True
        return self.waits

    def release(self) -> None:
        """Note that all work is saved, and raise `KeyboardInterrupt` if a stop was requested."""
        self.waits = self.saving = False
        if self.asked:
            raise KeyboardInterrupt

    @contextmanager
    def on_signals(self, grace_s: float, say: Callable[[str], None] | None = None) -> Iterator[None]:
        """Within this context, a signal requests a stop, and interrupts the run if `grace_s` seconds pass.

        Only a second Ctrl-C stops it sooner: a scheduler and torchrun each send a SIGTERM, and a hang-up comes twice.
        """
        first, main = True, threading.get_ident()
        over, expired = threading.Event(), threading.Event()

        def count_down(number: int) -> None:
            if say is not None:
                say(WAITING)  # not in the handler, which may have interrupted a write
            over.wait(grace_s)
            while self.saving and not over.wait(0.1):
                pass
            if not over.is_set():
                expired.set()
                signal.pthread_kill(main, number)

        def handle(number: int, _: object) -> None:
            nonlocal first
            was_first, first = first, False
            if was_first and self.ask():
                threading.Thread(target=count_down, args=(number,), daemon=True).start()
            elif was_first or number == signal.SIGINT or expired.is_set():
                over.set()
                expired.clear()
                raise KeyboardInterrupt

        with handle_signals(handle, signal.SIGINT, *TERMINATING):
            try:
                yield
            finally:
                over.set()


@contextmanager
def handle_signals(handler: Callable[..., object], *numbers: signal.Signals) -> Iterator[None]:
    """Install `handler` within this context. It does nothing off the main thread, or for an ignored signal."""
    heard = numbers if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, handler) for number in heard if signal.getsignal(number) != signal.SIG_IGN}
    try:
        yield
    finally:
        for number, each in earlier.items():
            signal.signal(number, each or signal.SIG_DFL)

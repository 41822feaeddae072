"""Being asked to stop, by Ctrl-C, by a scheduler's SIGTERM, by a hang-up or by Ray's driver."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

WAITING = "Stopping at the next checkpoint, if runtime.grace_s is enough for it. Ctrl-C again stops at once."

TERMINATING = signal.SIGTERM, signal.SIGHUP
"""The signals that stop a command as Ctrl-C does."""


class Stop:
    def __init__(self, waits: bool = False) -> None:
        self.asked = False
        self.saving = False  # which the end of the grace does not cut short
        self.waits = waits  # whether stopping at once would lose work that a checkpoint is about to keep

    def ask(self) -> bool:
        """Whether it is worth waiting for the run to end by itself."""
        self.asked = True
        return self.waits

    def release(self) -> None:
        """All is saved."""
        self.waits = self.saving = False
        if self.asked:
            raise KeyboardInterrupt

    @contextmanager
    def on_signals(self, grace_s: float, say: Callable[[str], None] | None = None) -> Iterator[None]:
        """Only a second Ctrl-C hurries it: a scheduler and torchrun each send a SIGTERM, and a hang-up comes twice."""
        first, main = True, threading.get_ident()
        over, expired = threading.Event(), threading.Event()

        def count_down(heard: int) -> None:
            if say is not None:
                say(WAITING)  # not in the handler, which may have interrupted a write
            over.wait(grace_s)
            while self.saving and not over.wait(0.1):
                pass
            if not over.is_set():
                expired.set()
                signal.pthread_kill(main, heard)

        def handle(number: int, _: object) -> None:
            nonlocal first
            was_first, first = first, False
            if was_first and self.ask():
                threading.Thread(target=count_down, args=(number,), daemon=True).start()
            elif was_first or number == signal.SIGINT or expired.is_set():
                over.set()
                expired.clear()
                raise KeyboardInterrupt

        with handling(handle, signal.SIGINT, *TERMINATING):
            try:
                yield
            finally:
                over.set()


@contextmanager
def handling(handler: Callable[..., object], *numbers: signal.Signals) -> Iterator[None]:
    """Only the main thread hears signals, and one that the caller ignores stays ignored."""
    heard = numbers if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, handler) for number in heard if signal.getsignal(number) != signal.SIG_IGN}
    try:
        yield
    finally:
        for number, each in earlier.items():
            signal.signal(number, each or signal.SIG_DFL)

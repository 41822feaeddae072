"""What a person sees while a command runs."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from vla_rl.rollout.play import Outcome
from vla_rl.streams import ignoring_write_errors


class Display:
    """Lines of news and, on a terminal, live bars beneath them. Text is never read as markup."""

    def __init__(self, bars: bool = True, silent: bool = False) -> None:
        self._console = Console(
            file=ignoring_write_errors(sys.stdout),
            markup=False,
            highlight=False,
            emoji=False,
            soft_wrap=True,
            quiet=silent,
        )
        self.live = bars and not silent and self._console.is_terminal
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[note]}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            disable=not self.live,
        )

    def say(self, text: str, style: str | None = None) -> None:
        self._console.print(text, style=style)

    def note(self, *texts: str) -> None:
        for text in texts:
            self.say(f"Note: {text}", "yellow")

    @contextmanager
    def bar(self, title: str, total: int) -> Iterator[Callable[..., None]]:
        """Yields `show(completed, note)`, which may also be given a new `total`."""
        outermost = not self._bars.tasks
        task = self._bars.add_task(title, total=total, note="")
        if outermost:
            self._bars.start()
        try:
            yield lambda completed, note, total=None: self._bars.update(
                task, completed=completed, note=note, total=total
            )
        finally:
            self._bars.remove_task(task)
            if outermost and self.live:
                self._bars.stop()

    @contextmanager
    def episodes(self, title: str, total: int, earlier: Sequence[Outcome] = ()) -> Iterator[Callable[[Outcome], None]]:
        """Yields what to call as each episode ends."""
        successes = [outcome.success for outcome in earlier]
        with self.bar(title, total) as show:
            show(len(successes), "")

            def count(outcome: Outcome) -> None:
                successes.append(outcome.success)
                show(len(successes), f"{sum(successes)} succeeded")

            yield count


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}"

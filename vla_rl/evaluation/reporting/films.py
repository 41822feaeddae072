"""Which of a run's videos the page holds."""

import io
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from vla_rl.contracts import Task
from vla_rl.evaluation.results import Played, Results, Suite

MOST_BYTES = 15 * 10**6  # base64 adds a third, which leaves 5 of the page's 25 MB for the rest
MOST_VIDEOS = 48  # a browser refuses to create many more players
_POSTER_SIZE = (320, 320)


@dataclass(frozen=True)
class Film:
    suite: Suite
    task: Task
    played: Played
    path: Path

    def poster(self) -> bytes | None:
        """The first frame as JPEG, for print and for a video that has not started. None if the file is damaged."""
        import av  # a run without videos needs none

        try:
            with av.open(str(self.path.absolute())) as container:
                picture = next(container.decode(video=0)).to_image()
        except (av.FFmpegError, IndexError, StopIteration):
            return None
        picture.thumbnail(_POSTER_SIZE)
        picture.save(buffer := io.BytesIO(), "JPEG")
        return buffer.getvalue()


def choose_films(results: Results) -> tuple[dict[str, list[Film]], int]:
    """Those that fit, by heading, and the number left out. Outcomes, stages and suites take turns."""
    films = _films(results)
    queues: dict[tuple[int, str, bool], list[Film]] = defaultdict(list)
    for film in films:
        queues[results.suites.index(film.suite), film.played.stage, film.played.success].append(film)
    turns = {(turn, *key): film for key, queue in queues.items() for turn, film in enumerate(queue)}

    chosen: set[Path] = set()
    room = MOST_BYTES
    for _, film in sorted(turns.items()):
        if (size := film.path.stat().st_size) <= room and len(chosen) < MOST_VIDEOS:
            chosen.add(film.path)
            room -= size
    shown = defaultdict(list)
    for film in sorted(films, key=lambda film: (results.stages.index(film.played.stage), film.played.success)):
        if film.path in chosen:
            shown[_heading(film.played)].append(film)
    return dict(shown), len(films) - len(chosen)


def _films(results: Results) -> list[Film]:
    tasks = {(*suite.key, task.index): (suite, task) for suite in results.suites for task in suite.tasks}
    files = set(results.folder.videos.glob("*.mp4"))
    return [
        Film(*tasks[played.suite, played.shift, played.task], played, path)
        for played in results.episodes
        if played.stage in results.stages and (path := results.folder.video(vars(played))) in files
    ]


def _heading(played: Played) -> str:
    if played.stage == "eval":
        return "Successes" if played.success else "Failures"
    return f"{played.stage.capitalize()} training"

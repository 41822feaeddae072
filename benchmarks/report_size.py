"""The time and size of a report on 130 tasks and 6,500 episodes, with more videos than it can hold.

python benchmarks/report_size.py FOLDER [--videos N] [--grain LEVELS]

The outcomes are drawn at random, in the shape of LIBERO's five suites. The videos are the tabletop expert's episodes,
end to end up to LIBERO's lengths, with a camera's noise. Exits with status 1 beyond 10 s or 25 MB.
"""

import argparse
import shutil
import sys
import time
from dataclasses import asdict

import numpy as np
import torch

from vla_rl.commands.eval import EvalSettings
from vla_rl.config.settings import load_settings, to_values
from vla_rl.contracts import Task, Video
from vla_rl.evaluation.plans import evaluation_plan
from vla_rl.evaluation.video import write_video
from vla_rl.rollout.play import play
from vla_rl.rollout.recording import Expert
from vla_rl.runs.folder import Row, RunFolder
from vla_rl.storage import write_json

SUITES = {"spatial": (10, 220), "object": (10, 280), "goal": (10, 300), "10": (10, 520), "90": (90, 400)}
EPISODES, MOST_S, MOST_MB = 50, 10, 25
_INSTRUCTION = "pick up the black bowl between the plate and the ramekin and place it on plate {}"


def write_run(folder: RunFolder, settings: EvalSettings) -> list[Row]:
    rng, suites, rows = np.random.default_rng(0), [], []
    for name, (count, limit) in SUITES.items():
        tasks = [Task(n, _INSTRUCTION.format(n).replace(" ", "_"), _INSTRUCTION.format(n), limit) for n in range(count)]
        names = {"simulator": "made up", "name": f"libero_{name}", "shift": None}
        suites.append(names | {"protocol": dict(settings.sim.spec().protocol), "tasks": list(map(asdict, tasks))})
        for task in tasks:
            for index, won in enumerate((rng.random(EPISODES) < rng.beta(5, 1.2)).tolist()):
                steps = min(round(limit * rng.lognormal(-0.8, 0.3)), limit) if won else limit
                start = {"suite": names["name"], "task": task.index, "split": "test", "index": index}
                rows.append({"stage": "eval", **start, "success": won, "steps": steps})
    folder.create(to_values(settings), torch.device("cpu"))
    folder.append(folder.episodes, rows)
    policy, total = {"label": "Random outcomes", "chunk": 5, "hash": None}, {"episodes": len(rows)}
    write_json(folder.summary, {"wall_s": 0, "eval": total, "caveats": [], "policy": policy, "suites": suites})
    return rows


def write_videos(folder: RunFolder, settings: EvalSettings, rows: list[Row], per_suite: int, grain: float) -> None:
    """Each suite has one film of a failure's length and one of a success's, copied."""
    with settings.sim.open() as env:
        plan = evaluation_plan(env.spec, "val", 1)
        outcomes = play(env, plan, Expert(env, 0.3), 0, set(plan))
    footage = np.concatenate([outcome.video.frames for outcome in outcomes])
    noise = grain * np.random.default_rng(0).standard_normal((*footage.shape[:3], 1), np.float32)
    footage = (footage + noise).clip(0, 255).astype(np.uint8)
    for name in SUITES:
        for won in (False, True):
            first, *rest = [row for row in rows if row["suite"] == f"libero_{name}" and row["success"] == won]
            write_video(folder.video(first), Video(footage[np.arange(first["steps"]) % len(footage)], 20))
            for row in rest[: per_suite // 2 - 1]:
                shutil.copy(folder.video(first), folder.video(row))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--videos", type=int, default=100, help="per suite; 100 is the most that eval films")
    parser.add_argument("--grain", type=float, default=4, help="a camera's noise, which makes videos larger")
    given = parser.parse_args()
    settings = load_settings(EvalSettings, ["sim.workers=0"])
    folder = RunFolder.new(given.folder, "eval")
    rows = write_run(folder, settings)
    write_videos(folder, settings, rows, given.videos, given.grain)

    started, cpu_s = time.perf_counter(), time.process_time()
    from vla_rl.reports.run import write_report  # its libraries' imports count

    write_report(folder)
    seconds, cpu_s = time.perf_counter() - started, time.process_time() - cpu_s
    page, videos = folder.report.read_bytes(), [path.stat().st_size for path in folder.videos.iterdir()]
    print(f"{sum(count for count, _ in SUITES.values())} tasks, {len(rows)} episodes")
    print(f"{len(videos)} videos of {sum(videos) / 1e6:.0f} MB, {page.count(b'<video')} of them in the page")
    print(f"Built in {seconds:.1f} s ({cpu_s:.1f} s of CPU); {len(page) / 1e6:.1f} MB")
    sys.exit(seconds > MOST_S or len(page) > MOST_MB * 1e6)


if __name__ == "__main__":
    main()

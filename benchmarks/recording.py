"""Time adding an episode to a recording that holds 100, and to one that holds 2,000.

python benchmarks/recording.py
"""

import tempfile
import time
from pathlib import Path

import numpy as np

from vla_rl.contracts import EnvSpec, Episode
from vla_rl.data.demonstration import Demonstration
from vla_rl.data.lerobot.writer import DatasetWriter, plain_conventions
from vla_rl.rollout.play import play
from vla_rl.rollout.recording import Expert, Recorder
from vla_rl_sims.tabletop import TabletopConfig

_STORED, _TIMED = (100, 2000), 50


def main() -> None:
    kept: list[Demonstration] = []
    with TabletopConfig(suite="pick_place", tasks=0, workers=0).open() as env:
        play(Recorder(env, kept.append, "expert"), [Episode("pick_place", 0, "train", 0)], Expert(env, 0.5), 0)
    print(f"An episode has {len(kept[0])} actions and the cameras {dict(env.spec.cameras)}.")
    print("| Episodes stored | Adding one in a simulator | On a robot | Opening it to resume |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        _measure(Path(folder), env.spec, kept[0])


def _measure(folder: Path, spec: EnvSpec, episode: Demonstration) -> None:
    writers, opening_s, conventions = [], [], plain_conventions(spec)
    for stored in _STORED:
        writer = DatasetWriter(folder / str(stored), spec, conventions, video=False)
        for _ in range(stored):
            writer.add(episode)
        began = time.perf_counter()
        writers.append(DatasetWriter(writer.root, spec, conventions, video=False))
        opening_s.append(time.perf_counter() - began)
    add_ms = np.zeros((len(writers), 2))
    for as_robot in (0, 1):
        for _ in range(_TIMED):
            for row, writer in enumerate(writers):  # in turns, so that other load slows both alike
                began = time.perf_counter()
                writer.add(episode)
                if as_robot:
                    writer.publish()
                add_ms[row, as_robot] += 1e3 * (time.perf_counter() - began) / _TIMED
    for stored, (simulator, robot), seconds in zip(_STORED, add_ms, opening_s, strict=True):
        print(f"| {stored:,} | {simulator:.0f} ms | {robot:.0f} ms | {seconds:.1f} s |")


if __name__ == "__main__":
    main()

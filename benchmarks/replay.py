"""A replay of 100,000 steps with two 64-pixel cameras: its size against its raw frames, and drawing as it fills.

python benchmarks/replay.py FOLDER [--on-disk]

Exits with status 1 if it takes over 1.2 times its frames, or if drawing slows by over a quarter.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

from vla_rl.algorithms.off_policy.agent import EncodedObservation
from vla_rl.algorithms.off_policy.replay import Experience, Replay

STEPS, LENGTH, BATCH, FRAMES = 100_000, 25, 128, (2, 64, 64, 3)
EARLY = 10_000  # steps; fewer would fit in the processor's cache
_MIB = 2**20


def fill(folder: Path, steps: int, on_disk: bool) -> Replay:
    replay, actions = Replay(folder, STEPS + STEPS // LENGTH, 0.95, 3, on_disk), torch.zeros(LENGTH, 7)
    frames = torch.randint(256, (LENGTH + 1, *FRAMES), dtype=torch.uint8)
    seen = EncodedObservation(torch.zeros(LENGTH + 1, 10), frames, torch.zeros(LENGTH + 1, 7))
    ending = torch.zeros(LENGTH, dtype=torch.bool), LENGTH, True, True
    while replay.steps < steps:
        replay.store(replay.next, Experience(seen, actions, actions[:, None].clone(), *ending))
        replay.admit()
    return replay


def draw_ms(replays: list[Replay]) -> list[float]:
    """Medians. The replays take turns, so that both meet the same machine."""
    generator, times = torch.Generator().manual_seed(0), [[] for _ in replays]
    for _ in range(300):
        for replay, found in zip(replays, times, strict=True):
            began = time.perf_counter()
            replay.draw(BATCH, generator)
            found.append(1000 * (time.perf_counter() - began))
    return [statistics.median(found) for found in times]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="on a disk with 3 GiB free; it is left as it was")
    parser.add_argument("--on-disk", action="store_true", help="as algo.replay_on_disk=true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        early = fill(Path(scratch, "early"), EARLY, options.on_disk)
        before = psutil.Process().memory_info().rss
        full = fill(Path(scratch, "full"), STEPS, options.on_disk)
        memory = psutil.Process().memory_info().rss - before
        disk = sum(512 * path.stat().st_blocks for path in full.folder.iterdir())
        early_ms, full_ms = draw_ms([early, full])
    raw = STEPS * torch.Size(FRAMES).numel()
    print(f"Raw frames, one set per step: {raw / _MIB:,.0f} MiB. Memory: {memory / raw:.3f}×. Disk: {disk / raw:.3f}×.")
    print(f"A batch of {BATCH}: {early_ms:.2f} ms at {EARLY:,} steps and {full_ms:.2f} ms at {STEPS:,},", end=" ")
    print(f"which is {full_ms / early_ms:.2f}× as long.")
    return 0 if max(memory, disk) <= 1.2 * raw and full_ms <= 1.25 * early_ms else 1


if __name__ == "__main__":
    sys.exit(main())

"""The resident memory of `sim=libero`: a first task, a further slot, a further task, and many resets.

Exits with status 1 if a further slot costs over 50 MiB, or if the resets add over 10 MiB.
"""

import argparse
import sys
import time

import numpy as np
import psutil

from vla_rl.contracts import Episode, InputError
from vla_rl_sims.libero import LiberoConfig

_SLOTS = 17


def resident_mib() -> float:
    return psutil.Process().memory_info().rss / 2**20


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", default="libero_object")
    parser.add_argument("--physics", default="lean", help="as sim.physics")
    parser.add_argument("--renderer", default="fast", help="as sim.renderer")
    parser.add_argument("--image-size", type=int, default=256)
    parser.add_argument("--resets", type=int, default=1000)
    parser.add_argument("--assets", help="as sim.assets")
    settings = vars(parser.parse_args())
    if (resets := settings.pop("resets")) < 1:
        parser.error("--resets must be at least 1")
    config = LiberoConfig(workers=0, slots=_SLOTS, **settings)

    with config.open() as env:

        def play(slot: int, task: int, index: int) -> float:
            env.reset([slot], [Episode(config.suite, task, "train", index)])
            env.step([slot], np.full((1, 1, 7), 0.1))
            return resident_mib()

        first = play(0, 0, 0)
        crowded = [play(slot, 0, slot) for slot in range(1, _SLOTS)][-1]
        second = play(0, 1, 0)
        before = [play(index % _SLOTS, index % 2, index) for index in range(2 * _SLOTS)][-1]  # each slot on each task
        began = time.process_time()
        after = [play(index % _SLOTS, index % 2, index) for index in range(resets)][-1]
        each_ms = 1000 * (time.process_time() - began) / resets

    per_slot = (crowded - first) / (_SLOTS - 1)
    print(f"{config.suite}, {config.physics} physics, renderer {config.renderer}, {config.image_size} px\n")
    print(f"| Resident memory | MiB |\n|---|---|\n| The process with one task | {first:.0f} |")
    print(f"| Each further slot | {per_slot:.1f} |\n| A second task | {second - crowded:.0f} |")
    print(f"| Growth over {resets} resets | {after - before:.1f} |")
    print(f"\nA reset and one action, both observed, took {each_ms:.0f} CPU ms.")
    return 0 if per_slot <= 50 and after - before <= 10 else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)

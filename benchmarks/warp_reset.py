"""The host's time for resetting slots of `sim=tabletop_warp`, on Warp's CPU device. It needs the `warp` extra.

python benchmarks/warp_reset.py
"""

import time
from itertools import count

from vla_rl.contracts import Episode
from vla_rl_sims.tabletop_warp import TabletopWarpConfig

_SLOTS, _REPEATS = 256, 20


def main() -> None:
    config, indices = TabletopWarpConfig(device="cpu"), count()
    batch = config.make_batch(_SLOTS)

    def reset_s(slots: int) -> float:
        episodes = [Episode(config.suite, 0, "train", next(indices)) for _ in range(slots)]
        began = time.process_time()
        batch.reset(list(range(slots)), episodes)
        return time.process_time() - began

    print(f"| Slots that start, of {_SLOTS} | CPU ms an episode, best of {_REPEATS} |\n|---|---|")
    for slots in (1, 16, _SLOTS):
        print(f"| {slots} | {1000 * min(reset_s(slots) for _ in range(_REPEATS)) / slots:.2f} |")


if __name__ == "__main__":
    main()

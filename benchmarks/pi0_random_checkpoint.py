"""Write a full-size pi0 with random weights, laid out like the published LIBERO checkpoint.

    python benchmarks/pi0_random_checkpoint.py DIR
    vla-rl train sim=libero policy=pi0 policy.path=DIR

It costs the time and memory of the real model and needs no download. The folder takes 7 GB.
"""

import argparse
from pathlib import Path

import torch

from vla_rl.policy.conventions import LIBERO
from vla_rl.storage import replacing
from vla_rl_policies.lerobot.statistics import centred

# Round figures of the right scale for a Panda over LIBERO's tables; no dataset was measured.
STATE = {
    "mean": [-0.05, 0.03, 0.8, 3.0, -0.2, -0.1, 0.03, -0.03],
    "std": [0.1, 0.15, 0.4, 0.35, 0.9, 0.3, 0.015, 0.015],
}
ACTION = {
    "mean": [0.05, 0.1, -0.1, 0.0, 0.0, 0.0, -0.05],
    "std": [0.35, 0.4, 0.45, 0.04, 0.06, 0.08, 1.0],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    folder = parser.parse_args().folder.resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        parser.error(f"{folder} is in use. Give a new or empty folder.")

    from vla_rl_policies.pi0.random_checkpoint import write_random_checkpoint

    statistics = {"observation.state": centred(*STATE.values()), "action": centred(*ACTION.values())}
    with replacing(folder) as aside:
        write_random_checkpoint(aside, LIBERO, 8, statistics, dtype=torch.bfloat16, empty_cameras=1)
    print(f"Wrote {folder}")


if __name__ == "__main__":
    main()

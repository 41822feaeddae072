"""Write a pi0 or pi05 of the real widths with random weights, laid out like the published LIBERO checkpoints.

    python benchmarks/pi0_random_checkpoint.py DIR
    vla-rl train sim=libero policy.path=DIR

It costs the time and memory of the real model and needs no download. At full depth the folder takes 7 GB.
"""

import argparse
from pathlib import Path

from vla_rl.storage import replacing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--model", choices=("pi0", "pi05"), default="pi0")
    parser.add_argument("--cut", type=int, choices=(1, 3, 9), default=1, help="divide the depth of every tower by this")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        parser.error(f"{folder} is in use. Give a new or empty folder.")

    from benchmarks.pi0_stand_ins import write_cut_checkpoint

    with replacing(folder) as aside:
        write_cut_checkpoint(aside, arguments.model, arguments.cut)
    print(f"Wrote {folder}")


if __name__ == "__main__":
    main()

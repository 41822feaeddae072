"""Run a vla-rl command on the pretend GPU, and print what it asked of the GPU."""

import argparse
import sys

from . import counting, install


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=79, help="the GPU's memory")
    parser.add_argument("--cores", type=int, help="the cores that the command sees; by default the real ones")
    parser.add_argument("--host-gib", type=float, help="the host memory that it sees; by default the real memory")
    parser.add_argument("--lines", type=int, default=0, help="also print this many source lines with the most events")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="such as: train policy=pi0_tiny")
    options = parser.parse_args()
    install(options.gib, options.cores, options.host_gib)

    from vla_rl.cli.main import main as run

    with counting(by_line=options.lines > 0) as counts:
        status = run(options.command)
    print(counts)
    for (kind, line), number in counts.lines.most_common(options.lines):
        print(f"{number:8} {kind:18} {line}")
    return status


if __name__ == "__main__":
    sys.exit(main())

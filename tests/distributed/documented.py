"""The launches of docs/cluster.md, made small."""

import re
import socket
from pathlib import Path

from tests.runs.toy_runs import SMALL
from tests.toys import ARGUMENTS

ROOT = Path(__file__).parents[2]
JOB = " ".join([*ARGUMENTS, *SMALL, "eval.videos=0", "val.episodes=0", "algo.patience=null"])


def block(containing, smaller):
    """The page's first block of shell code that holds `containing`, with each key of `smaller` replaced."""
    page = (ROOT / "docs" / "cluster.md").read_text(encoding="utf-8")
    code = next(each for each in re.findall(r"```sh\n(.*?)```", page, re.DOTALL) if containing in each)
    for large, small in smaller.items():
        assert large in code, large
        code = code.replace(large, small)
    return code


def batch_script(runtime, run, port):
    """It trains for as many iterations as $ITERATIONS says."""
    smaller = {"recipe=pi05_libero sim.slots=16": f"{JOB} algo.iterations=$ITERATIONS", "runs/spatial": str(run)}
    if runtime == "torchrun":
        one_each = {"--nproc-per-node 8": "--nproc-per-node 1 --local-addr 127.0.0.1"}
        return block("--rdzv-endpoint", smaller | one_each | {"29500": port})
    sizes = {"learners=4 runtime.inference=3": "learners=1", "--block": "--block --object-store-memory=100000000"}
    return block("ray start", smaller | sizes | {"6379": port})


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return str(free.getsockname()[1])

"""Several runs in one launch of torchrun, which takes seconds to start."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

import vla_rl
from tests.runs.toy_runs import rows
from vla_rl.distributed.shards import read_rows

ROOT = Path(__file__).parents[2]


def torchrun(learners, *command):
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={learners}", *meeting, *command]


def train_together(learners, jobs, function="train"):
    command = torchrun(learners, "-m", "tests.distributed.launch", json.dumps(jobs), function)
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-6000:]


def last_state(folder):
    """The weights, and all of the algorithm's state with its shards joined."""
    last = max((folder / "checkpoints").iterdir())
    return load_file(last / "weights.safetensors"), load_file(last / "algorithm.safetensors") | read_rows(last, 0, 1)


def assert_close_run(found, expected, tolerance=1e-4):
    assert rows(found / "episodes.jsonl") == rows(expected / "episodes.jsonl")
    torch.testing.assert_close(
        *(
            [{name: float(value) for name, value in row.items()} for row in rows(each / "metrics.jsonl")]
            for each in (found, expected)
        ),
        atol=tolerance,
        rtol=10 * tolerance,
    )
    torch.testing.assert_close(last_state(found), last_state(expected), atol=tolerance, rtol=10 * tolerance)


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    for arguments in json.loads(sys.argv[1]):
        getattr(vla_rl, sys.argv[2])(*arguments)
    torch.distributed.destroy_process_group()

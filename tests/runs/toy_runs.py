"""Small runs of the toy policy, and what it means for two of them to be the same."""

import json

import torch
from safetensors.torch import load_file

import vla_rl
from tests.toys import ARGUMENTS

SMALL = ("algo.episodes=32", "algo.learning_rate=0.01", "algo.critic_warmup=2", "eval.episodes=20", "val.episodes=20")


def train(folder, *arguments):
    return vla_rl.train(*ARGUMENTS, *SMALL, "val.every=3", "eval.videos=1", f"run.dir={folder}", *arguments)


def rows(file):
    """Without the timings and the count of restarts."""
    lines = map(json.loads, file.read_text().splitlines())
    return [{key: value for key, value in row.items() if not key.endswith(("_s", "restarts"))} for row in lines]


def assert_same_run(found, expected):
    for name in ("metrics.jsonl", "episodes.jsonl"):
        assert rows(found / name) == rows(expected / name)
    files = [path.relative_to(expected) for path in expected.rglob("*.safetensors")]
    assert len(files) >= 3
    for file in files:
        torch.testing.assert_close(load_file(found / file), load_file(expected / file), atol=0, rtol=0)

"""Small runs of the toy policy, and what it means for two of them to be the same."""

import json

import pytest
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


def assert_same_run(found, expected, exactly=True):
    """Not `exactly`: to within the rounding of other batches."""
    assert rows(found / "episodes.jsonl") == rows(expected / "episodes.jsonl")
    for ours, theirs in zip(rows(found / "metrics.jsonl"), rows(expected / "metrics.jsonl"), strict=True):
        assert ours == (theirs if exactly else pytest.approx(theirs, rel=1e-3, abs=1e-4))
    # Which earlier checkpoints are kept, and so which episodes, follows from where a run stopped.
    newest = max(expected.glob("checkpoints/[0-9]*"))
    parts = [expected / "policy", expected / "replay" / "demonstrations", newest]
    files = [path.relative_to(expected) for part in parts for path in part.rglob("*.safetensors")]
    if (held := load_file(newest / "algorithm.safetensors").get("replay:episodes")) is not None:
        files += [f"replay/episodes/{number:08d}.safetensors" for number in range(*held.tolist())]
    assert len(files) >= 3
    for file in files:
        tolerance = 0 if exactly else 1e-3
        torch.testing.assert_close(load_file(found / file), load_file(expected / file), atol=tolerance, rtol=tolerance)

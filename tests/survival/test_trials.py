"""The short form of `benchmarks/faults.py`, for each command."""

import random

import pytest

from tests.survival.trials import Job, Trial

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def collected(tmp_path_factory):
    return Job.unbroken("collect", tmp_path_factory.mktemp("whole"))


@pytest.mark.parametrize(
    ("name", "faults"),
    [
        ("ppo", ["SIGHUP", "read-only", "closed pipe"]),
        ("rlpd", ["SIGTERM", "killed"]),
        ("sft", ["killed", "closed pipe"]),
        ("eval", ["cut episodes.jsonl", "SIGHUP"]),
        ("collect", ["killed", "full disk"]),
    ],
)
def test_a_struck_command_ends_as_an_unbroken_one(collected, tmp_path, name, faults):
    job = collected if name == "collect" else Job.unbroken(name, collected.whole.parent)
    Trial(job, tmp_path / "trial", random.Random(0)).survive(faults)

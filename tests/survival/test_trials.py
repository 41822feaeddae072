"""The short form of `benchmarks/faults.py`, for each command."""

import random
import shutil

import pytest

from tests.survival.sittings import sit
from tests.survival.trials import Job, Trial, cut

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


def test_rlpd_plays_a_lost_part_of_its_first_test_within_the_demonstrated_range(collected, tmp_path):
    job = Job.unbroken("rlpd", shutil.copytree(collected.whole.parent / "collect", tmp_path / "collect").parent)
    folder = shutil.copytree(job.whole, tmp_path / "work" / "run")
    shutil.rmtree(folder / "checkpoints" / "000000", ignore_errors=True)
    cut(folder / "episodes.jsonl", "empty")
    assert sit(job.command(folder), folder).status == 0
    job.assert_same(folder)

"""The sizes that LIBERO and robosuite choose for a machine."""

import pytest

from vla_rl.config.settings import load_settings
from vla_rl.contracts.machine import Resources, host_memory, usable_cores
from vla_rl.training.settings import TrainSettings
from vla_rl_sims.osc.config import COSTS, OscConfig, Workload

GIB = 2**30
H100, RTX, LAPTOP = Resources(16, 128 * GIB, 79 * GIB), Resources(16, 32 * GIB, 24 * GIB), Resources(2, 16 * GIB)
SUITES = {"spatial": (10, 1), "object": (10, 10), "90": (90, 20), "all": (130, 32)}  # tasks and scenes


def machine(root, membership, files):
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


def choose(suite, resources, renderer="opengl on a GPU", slots=None, workers=None, kept=None):
    needs = Workload(COSTS[renderer], *SUITES[suite])
    sizes = needs.choose(resources, slots, workers, kept)
    return sizes, needs.footprint(*sizes.values())


@pytest.mark.parametrize("suite", SUITES)
def test_a_large_machine_has_a_worker_on_every_core_and_two_batches_of_32(suite):
    sizes, taken = choose(suite, H100)
    assert (sizes["slots"], sizes["workers"]) == (64, 16)
    assert taken.gpu_bytes <= 31 * GIB


@pytest.mark.parametrize("suite", SUITES)
def test_a_small_gpu_is_mostly_left_to_the_policy(suite):
    sizes, taken = choose(suite, RTX)
    assert 4 * GIB < taken.gpu_bytes <= 6 * GIB and taken.host_bytes <= 0.45 * 32 * GIB
    assert sizes["workers"] >= 3


@pytest.mark.parametrize("renderer", ["opengl", "fast", "none"])
@pytest.mark.parametrize("suite", SUITES)
def test_a_laptop_stays_small(suite, renderer):
    sizes, taken = choose(suite, LAPTOP, renderer)
    assert (sizes["slots"], sizes["workers"], taken.gpu_bytes) == (8, 2, 0)
    assert taken.host_bytes <= 0.45 * 16 * GIB


def test_what_is_given_is_kept_and_the_workers_never_change_the_slots():
    assert {choose("90", H100, workers=workers)[0]["slots"] for workers in (0, 1, 5, 100)} == {64}
    assert choose("90", H100, slots=3, kept=7)[0] == {"slots": 3, "workers": 3, "kept_tasks": 7}


@pytest.mark.libero
def test_the_settings_are_fitted_to_a_learners_share_of_the_machine(monkeypatch):
    for name, value in (("usable_cores", 32), ("host_memory", 256 * GIB), ("gpu_memory", 79 * GIB)):
        monkeypatch.setattr(f"vla_rl.contracts.machine.{name}", lambda value=value: value)
    monkeypatch.setattr(OscConfig, "_draws_on_gpu", lambda self, spec: True)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    arguments = ["sim=libero", "sim.suite=[libero_spatial,libero_goal]", "sim.renderer=fast", "sim.workers=0"]
    with load_settings(TrainSettings, arguments).place.open() as env:
        assert (env.slots, env.workers, len(env.spec.tasks)) == (64, 0, 20)
        assert env.gpu_bytes == pytest.approx((0.15 + 2 * 0.45) * GIB), "one context and two scenes"


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "450000 100000"}, 4),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 96),
        ("3:cpu,cpuacct:/docker/x", {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 96),
    ],
)
def test_a_cpu_quota_limits_the_cores(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(96), raising=False)
    assert usable_cores(machine(tmp_path, membership, files)) == cores


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "1000", "memory.max": "2000"}, 1000),
        ("4:memory:/job\n3:cpu:/other", {"memory/job/memory.limit_in_bytes": "3000", "other/memory.max": "1"}, 3000),
    ],
)
def test_the_lowest_memory_limit_of_a_group_and_its_parents_holds(tmp_path, membership, files, limit):
    assert host_memory(machine(tmp_path, membership, files)) == limit

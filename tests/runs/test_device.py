"""Choosing the device, and the threads that go with it. The GPUs here are stand-ins for torch's answers."""

import json
import os
import subprocess
import sys
import warnings

import pytest
import torch

from vla_rl.contracts import InputError
from vla_rl.distributed import threads
from vla_rl.distributed.device import choose_device
from vla_rl_sims.devices import choose_device as simulators_device

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OMP_WAIT_POLICY", "GOMP_SPINCOUNT")


@pytest.fixture
def gpus(monkeypatch):
    """Two that work. Yields the list of those that were made current."""
    current, ones = [0], torch.ones
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": "1", "GOMP_SPINCOUNT": "1"})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: current.append(device.index))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (5, 10))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(torch, "ones", lambda size, device: ones(size))
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before, matmul.allow_tf32, cudnn.allow_tf32 = (matmul.allow_tf32, cudnn.allow_tf32), False, False
    yield current
    matmul.allow_tf32, cudnn.allow_tf32 = before


@pytest.fixture
def old_driver(gpus, monkeypatch):
    def is_available():
        warnings.warn("CUDA initialization: The NVIDIA driver is too old (found version 12040). Update.", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)


@pytest.mark.parametrize(("name", "on"), [("auto", True), ("cuda", True), ("cuda:1", True), ("cpu", False)])
def test_tf32_is_on_with_cuda(gpus, name, on):
    choose_device(name)
    assert (torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32) == (on, on)


def test_simulators_follow_the_policy_to_its_gpu_unless_they_name_their_own(gpus):
    assert choose_device("cuda:1") == torch.device("cuda:1") and gpus == [0, 1]
    found = [simulators_device(name, 2, "Warp", "13") for name in ("auto", "cuda", "cuda:0")]
    assert found == ["cuda:1", "cuda:1", "cuda:0"]
    assert os.environ["VLA_RL_GPU"] == "1"  # which workers inherit
    choose_device("cuda:0")
    assert simulators_device("auto", 2, "Warp", "13") == "cuda:0"


@pytest.mark.parametrize("name", ["cuda", "cuda:1"])
def test_a_driver_that_is_too_old_is_refused(old_driver, name):
    with pytest.raises(InputError, match=r"cannot start CUDA.*found version 12040.*Update the NVIDIA.*device=cpu"):
        choose_device(name)


def test_with_such_a_driver_auto_is_the_cpu_and_says_so_once(old_driver, caplog):
    assert choose_device("auto") == CPU
    (note,) = caplog.messages
    assert "too old" in note and "runs on the CPU" in note


def test_under_torchrun_auto_does_not_fall_back(old_driver):
    os.environ.update(WORLD_SIZE="2", RANK="1")
    with pytest.raises(InputError, match="too old"):
        choose_device("auto")
    assert choose_device("cpu") == CPU


def test_a_gpu_that_torch_has_no_kernels_for_is_refused(gpus, monkeypatch):
    def ones(size, device):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nSearch for it")

    monkeypatch.setattr(torch, "ones", ones)
    with pytest.raises(InputError, match=r"cuda cannot compute: CUDA error: no kernel image.*device\. Check"):
        choose_device("auto")


@pytest.fixture
def machine(monkeypatch):
    """Of 32 physical cores, which torch has counted. Returns the count after fitting."""
    count = [32]
    monkeypatch.setattr(os, "environ", {"GOMP_SPINCOUNT": "1"})
    monkeypatch.setattr(torch, "get_num_threads", lambda: count[-1])
    monkeypatch.setattr(torch, "set_num_threads", count.append)
    monkeypatch.setattr(threads.psutil, "cpu_count", lambda logical: 32)
    monkeypatch.setattr(threads, "_fitted", 0)

    def fitted(device, cores=64, sharers=None):
        monkeypatch.setattr(threads, "usable_cores", lambda: cores)
        threads.fit_threads(device, sharers)
        return count[-1]

    return fitted


def test_threads_follow_from_the_cores_and_the_device(machine):
    assert [machine(CPU), machine(CPU, cores=6), machine(CUDA), machine(CUDA, cores=2)] == [32, 6, 4, 2]
    assert machine(CPU) == 32  # an earlier command's count is not taken for the caller's


def test_learners_share_their_node(machine):
    torch.set_num_threads(1)  # as Ray leaves it
    assert [machine(CPU, sharers=4), machine(CUDA, sharers=16), machine(CPU, sharers=40)] == [8, 2, 1]


def test_the_users_count_is_kept(machine):
    torch.set_num_threads(3)
    assert machine(CPU) == 3
    os.environ["OMP_NUM_THREADS"] = "48"
    torch.set_num_threads(48)
    assert machine(CUDA, cores=8) == 48


@pytest.mark.parametrize(("launchers", "expected"), [({}, 16), ({"OMP_NUM_THREADS": "1"}, 1)])
def test_torchruns_one_thread_is_told_from_the_users(machine, monkeypatch, launchers, expected):
    os.environ.update(TORCHELASTIC_RUN_ID="none", OMP_NUM_THREADS="1", LOCAL_WORLD_SIZE="2")
    monkeypatch.setattr(threads.psutil.Process, "environ", lambda _: launchers)
    torch.set_num_threads(1)
    assert machine(CPU) == expected


_WAITING = """
import json, os, time, psutil, torch
from vla_rl.distributed.device import choose_device

def rests(patience_s):
    values.add_(1)
    deadline = time.monotonic() + patience_s
    while any(each.status() == "running" for each in team):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True

values = torch.ones(10**6)
team = [psutil.Process(each.id) for each in psutil.Process().threads() if each.id != os.getpid()]
before = rests(0.1)
del os.environ["GOMP_SPINCOUNT"]  # OpenMP has read it
choose_device("cpu")
print(json.dumps([torch.get_num_threads(), before, rests(30)]))
"""


@pytest.mark.skipif(sys.platform != "linux" or threads.usable_cores() < 2, reason="needs GNU OpenMP and two cores")
@pytest.mark.slow
def test_waiting_threads_sleep_although_torch_was_imported_first():
    variables = {name: value for name, value in os.environ.items() if name not in THREAD_VARIABLES}
    variables |= {"OMP_NUM_THREADS": "2", "GOMP_SPINCOUNT": "infinite"}
    result = subprocess.run([sys.executable, "-c", _WAITING], env=variables, capture_output=True, check=True)
    assert json.loads(result.stdout) == [2, False, True]

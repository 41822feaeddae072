"""How many threads torch computes with on the host, and how they wait."""

import ctypes
import functools
import os
import sys
import threading

import psutil
import torch

from vla_rl.contracts import usable_cores

_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")  # torch obeys both
_WAITING = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")
_BESIDE_A_GPU = 4  # the host only gathers batches, and the simulators need the cores

_found = _fitted = 0  # torch's count before the last `fit_threads`, and after it


def fit_threads(device: torch.device, sharers: int | None = None) -> None:
    """Take this process's share of the cores, unless the user has chosen a count.

    `sharers` processes on this node hold a policy. None: those that torchrun started, or this one alone.
    """
    global _found, _fitted
    if torch.get_num_threads() != _fitted:
        _found = torch.get_num_threads()
    if not user_chose_threads():
        launched = sharers is not None or _set_by_torchrun()  # a launcher's count is 1, whatever the machine
        # Torch's own count is of physical cores, and the caller may have lowered it. It knows nothing of quotas.
        cores = min(usable_cores(), psutil.cpu_count(logical=False) or usable_cores())
        share = max(cores // (sharers or int(os.environ.get("LOCAL_WORLD_SIZE", 1))), 1)
        if device.type == "cuda":
            share = min(share, _BESIDE_A_GPU)
        _fitted = share if launched else min(share, _found)
        torch.set_num_threads(_fitted)
    if torch.get_num_threads() > 1 and not any(name in os.environ for name in _WAITING):
        _shorten_spinning()


def user_chose_threads() -> bool:
    return any(os.environ.get(name) for name in _COUNTS) and not _set_by_torchrun()


def _set_by_torchrun() -> bool:
    """It sets OMP_NUM_THREADS to 1 for its processes if it was itself started without."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("OMP_NUM_THREADS") != "1":
        return False
    try:
        return not psutil.Process(os.getppid()).environ().keys() & set(_COUNTS)
    except psutil.Error:
        return False


@functools.cache
def _shorten_spinning() -> None:
    """Make GNU OpenMP's threads sleep when they wait, so that they do not take the core of the one they wait for.

    They spin 300,000 times by default, which on a busy machine costs several times the work itself. The variables
    that change this are read as torch is imported, which the caller may have done. But libgomp's manual (at
    GOMP_SPINCOUNT) gives 100 spins while there are more OpenMP threads than processors, so we park that many.
    """
    if sys.platform != "linux":
        return
    library = ctypes.CDLL(torch._C.__file__)  # a symbol is also sought in what it links to
    if not hasattr(library, "GOMP_parallel"):
        return
    parked = threading.Event()

    def park() -> None:
        try:
            library.GOMP_parallel(library.getpid, None, len(os.sched_getaffinity(0)) + 1, 0)  # any harmless function
        finally:
            parked.set()
        threading.Event().wait()  # a team lives as long as the thread that started it

    threading.Thread(target=park, name="parked OpenMP team", daemon=True).start()
    parked.wait()

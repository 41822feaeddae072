"""Putting the pretend GPU in the driver's place, and giving its host a size."""

import atexit
import ctypes
import os
import threading
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil
import torch

from . import attention, graphs, kernels, streams
from .dispatch import PretendCuda
from .memory import GIB, allocate, block_of, usage

NAME = "Pretend GPU"
_host = SimpleNamespace(cores=None, gib=None)
_kept: list[Any] = []  # what C++ points to


def installed() -> bool:
    return bool(_kept)


def install(gib: float = 79, cores: int | None = None, host_gib: float | None = None) -> None:
    """Give this process and its later threads a cuda:0. The arguments are those of `resize`."""
    resize(gib, cores, host_gib)
    if installed():
        return
    if not torch.backends.cuda.is_built():
        raise RuntimeError(f"The pretend GPU needs a CUDA build of PyTorch, not {torch.__version__}: `make install`.")
    _replace_driver()
    _replace_host()
    _claim_a_context()
    start_thread = threading.Thread._bootstrap_inner
    threading.Thread._bootstrap_inner = lambda thread: (_enter_thread(), start_thread(thread))
    _enter_thread()
    atexit.register(torch._C._pop_torch_dispatch_stack, None)


def resize(gib: float = 79, cores: int | None = None, host_gib: float | None = None) -> None:
    """Set the GPU's memory, and the cores and host memory that the process sees. None leaves the real ones."""
    usage.total, _host.cores, _host.gib = int(gib * GIB), cores, host_gib


def _enter_thread() -> None:
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)  # so that `torch.tensor(..., device="cuda")` is an upload that we see
    torch.autograd.set_multithreading_enabled(False)
    PretendCuda().__enter__()


def _replace_driver() -> None:
    answers = {
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported", "is_tf32_supported"), True),
        **dict.fromkeys(("init", "_lazy_init", "empty_cache", "set_device"), None),
        **dict.fromkeys(("_exchange_device", "_maybe_exchange_device"), -1),
        "device_count": 1,
        "current_device": 0,
        "get_device_name": NAME,
        "get_device_capability": (9, 0),
        "default_stream": streams.DEFAULT,
    }
    replacements = {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()}
    replacements |= {
        "get_device_properties": lambda *_: SimpleNamespace(name=NAME, total_memory=usage.total, major=9, minor=0),
        "mem_get_info": lambda *_: (usage.total - usage.allocated, usage.total),
        **dict.fromkeys(("memory_allocated", "memory_reserved"), lambda *_: usage.allocated),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), lambda *_: usage.peak),
        "reset_peak_memory_stats": lambda *_: setattr(usage, "peak", usage.allocated),
        **dict.fromkeys(("manual_seed", "manual_seed_all"), kernels.generator.manual_seed),
        "get_rng_state": lambda *_: kernels.generator.get_state(),
        "set_rng_state": lambda state, *_: kernels.generator.set_state(state),
    }
    for name in (
        "Stream",
        "Event",
        "current_stream",
        "set_stream",
        "synchronize",
        "get_sync_debug_mode",
        "set_sync_debug_mode",
    ):
        replacements[name] = getattr(streams, name)
    for name in ("CUDAGraph", "graph_pool_handle", "is_current_stream_capturing"):
        replacements[name] = getattr(graphs, name)
    for name, replacement in replacements.items():
        setattr(torch.cuda, name, replacement)

    torch._C._host_emptyCache = lambda: None
    torch.backends.cudnn.enabled = False
    torch.nn.functional.scaled_dot_product_attention = attention.scaled_dot_product_attention
    torch.Tensor.record_stream = lambda tensor, stream: block_of(tensor).recorded.add(stream)
    clone = torch.UntypedStorage.clone  # which `copy.deepcopy` calls
    torch.UntypedStorage.clone = lambda self: allocate(clone(self.block.host)) if self.is_cuda else clone(self)


def _replace_host() -> None:
    affinity, cpu_count, sysconf = os.sched_getaffinity, os.cpu_count, os.sysconf
    memory, set_threads = psutil.virtual_memory, torch.set_num_threads

    def configured(name: str | int) -> int:
        pretended = name == "SC_PHYS_PAGES" and _host.gib is not None
        return int(_host.gib * GIB) // sysconf("SC_PAGE_SIZE") if pretended else sysconf(name)

    def virtual_memory() -> Any:
        real = memory()
        if _host.gib is None:
            return real
        total = int(_host.gib * GIB)
        return real._replace(total=total, available=max(0, total - psutil.Process().memory_info().rss))

    os.sched_getaffinity = lambda pid: set(range(_host.cores)) if _host.cores else affinity(pid)
    os.cpu_count = lambda: _host.cores or cpu_count()
    os.sysconf, psutil.virtual_memory = configured, virtual_memory
    torch.set_num_threads = lambda threads: set_threads(min(threads, len(affinity(0))))


def _claim_a_context() -> None:
    """`backward` asks the driver whether the device has a context. Say yes, in a copy of the CUDA hooks' vtable."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    get_hooks = library._ZN2at6detail12getCUDAHooksEv
    get_hooks.restype = ctypes.c_void_p
    vtable = ctypes.c_void_p.from_address(get_hooks())
    header, entries, word = 2, 128, ctypes.sizeof(ctypes.c_void_p)
    copy = (ctypes.c_void_p * entries).from_buffer_copy(ctypes.string_at(vtable.value - header * word, entries * word))
    yes = ctypes.CFUNCTYPE(ctypes.c_bool)(lambda: True)
    # AcceleratorHooksInterface.h: two destructors, isBuilt, isAvailable, hasPrimaryContext.
    copy[header + 4] = ctypes.cast(yes, ctypes.c_void_p)
    atexit.register(setattr, vtable, "value", vtable.value)  # before Python frees the copy
    vtable.value = ctypes.addressof(copy) + header * word
    _kept.extend((copy, yes))

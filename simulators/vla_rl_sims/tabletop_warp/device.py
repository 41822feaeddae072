"""Warp's device, and the ways of data to and from it."""

import sys
from collections.abc import Callable

import warp as wp

from vla_rl.contracts import Array, InputError
from vla_rl_sims.devices import choose_device


def find_device(name: str) -> wp.Device:
    """The device that `sim.device` means."""
    if wp.config.log_level == wp.LOG_INFO:  # its default, at which it prints a line for each of many kernels
        wp.config.log_level = wp.LOG_WARNING
    device = wp.get_device(choose_device(name, wp.get_cuda_device_count(), "Warp", cuda="13"))
    if device.is_cuda and not device.is_mempool_enabled:
        raise InputError(
            f"{device.name} has no CUDA memory pools, without which MuJoCo Warp cannot be recorded as a graph. "
            "Use another GPU, or sim=tabletop."
        )
    return device


def record(work: Callable[[], None]) -> wp.Graph:
    """`work` on the current device as a graph, which replays without Python. It is also run once, to compile it."""
    work()
    with wp.ScopedCapture() as capture:
        work()
    return capture.graph


def new_frames(shape: tuple[int, ...], device: wp.Device, draw: Callable[[wp.array], None]) -> Array:
    """What `draw` writes into fresh bytes: a tensor on `device` in the trainer's process, NumPy in a worker."""
    torch = sys.modules.get("torch")
    if torch is None or (device.is_cuda and not torch.cuda.is_available()):
        frames = wp.empty(shape, dtype=wp.uint8, device=device)
        draw(frames)
        return frames.numpy()
    tensor = torch.empty(shape, dtype=torch.uint8, device=wp.device_to_torch(device))
    wp.synchronize_device(device)  # torch recycles memory in the order of its own stream, which is not Warp's
    draw(wp.from_torch(tensor, dtype=wp.uint8))
    wp.synchronize_device(device)
    return tensor

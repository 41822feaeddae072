"""A pretend cuda:0 on CPU memory, for a CUDA build of PyTorch on a machine with no GPU.

    python -m tests.gpu.pretend train policy=pi0_tiny     # any vla-rl command
    pytest -p tests.gpu.pretend.plugin -m gpu             # tests
    install()                                             # a script, before it makes any tensor

Its tensors are plain `torch.Tensor`s with the CUDA dispatch key, so `.numpy()`, autocast, backward and
`device.type == "cuda"` behave as on a GPU. Kernels run on the CPU, and `counting()` counts them. It raises where CUDA
would, and also where CUDA would silently race.

It does not model time, cuDNN, the allocator's fragmentation, several GPUs or child processes. It rests on private parts
of the pinned PyTorch and cannot be removed again, so it needs a process of its own.
"""

from .counts import Counts, counting
from .machine import install, installed, resize

__all__ = ["Counts", "counting", "install", "installed", "resize"]

"""Which GPU the policy is on, so that simulators take the same one, also in other processes."""

import os

_VARIABLE = "VLA_RL_GPU"


def policy_gpu() -> int:
    """CUDA's number of it, among the visible devices."""
    return int(os.environ.get(_VARIABLE) or 0)


def set_policy_gpu(index: int) -> None:
    if index:
        os.environ[_VARIABLE] = str(index)
    else:
        os.environ.pop(_VARIABLE, None)

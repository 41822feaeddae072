import os
import subprocess
import sys

import pytest


@pytest.mark.libero
@pytest.mark.slow
def test_egl_may_number_the_gpus_otherwise_than_cuda():
    """Stock robosuite refuses to be imported with an EGL device that is not among the visible CUDA devices."""
    code = (
        "import os; from vla_rl_sims.osc.opengl import import_robosuite\n"
        "import_robosuite(None); print(os.environ['CUDA_VISIBLE_DEVICES'], os.environ['MUJOCO_EGL_DEVICE_ID'])"
    )
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": "3", "MUJOCO_EGL_DEVICE_ID": "0"}
    assert subprocess.check_output([sys.executable, "-c", code], env=variables, text=True) == "3 0\n"

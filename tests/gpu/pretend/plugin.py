"""`pytest -p tests.gpu.pretend.plugin` gives the tests the pretend GPU, unless the machine has a real one."""

import torch

from . import install


def pytest_configure() -> None:
    if not torch.cuda.is_available() and torch.backends.cuda.is_built():
        install()


def pytest_report_header() -> str:
    return f"GPU: {torch.cuda.get_device_name() if torch.cuda.is_available() else None}, torch {torch.__version__}"

"""`pytest -p tests.gpu.pretend.plugin` runs every test of that process on the pretend GPU."""

from . import install


def pytest_configure() -> None:
    install()


def pytest_report_header() -> str:
    return "device: the pretend GPU"

import pytest

from tests.hub.server import StandInHub


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with StandInHub(monkeypatch, tmp_path / "cache") as server:
        yield server

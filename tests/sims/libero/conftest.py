import os
import subprocess
import sys

import pytest

from vla_rl_sims.libero import LiberoConfig


@pytest.fixture(scope="session")
def world():
    """Shared on purpose: every test that uses it also shows that earlier episodes leave no trace."""
    shared = LiberoConfig(image_size=64, workers=0, kept_tasks=2).make_world()
    yield shared
    shared.close()


@pytest.fixture
def blind():
    """Makes worlds without cameras, whose tasks load in a fraction of the time."""
    worlds = []

    def make(**settings):
        worlds.append(LiberoConfig(**{"renderer": "none", "workers": 0, "kept_tasks": 2, **settings}).make_world())
        return worlds[-1]

    yield make
    for each in worlds:
        each.close()


@pytest.fixture
def python(tmp_path):
    """Runs code in a new interpreter with an empty home folder. A variable given as None is removed."""

    def run(code, **variables):
        home = tmp_path / "home"
        home.mkdir(exist_ok=True)
        unset = dict.fromkeys(("XDG_CACHE_HOME", "HF_HOME", "HF_TOKEN", "LIBERO_CONFIG_PATH"))
        environment = {**os.environ, "HOME": str(home), **unset, **variables}
        return subprocess.run(
            [sys.executable, "-c", code],
            env={name: value for name, value in environment.items() if value is not None},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=180,
        )

    return run

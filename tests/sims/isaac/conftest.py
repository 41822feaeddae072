from functools import partial
from pathlib import Path

import pytest

from tests.sims.isaac.inside import compile_quickly
from tests.sims.isaac.usd import write_assets
from vla_rl.commands.setup import SetupSettings
from vla_rl.config.settings import load_settings
from vla_rl.envs.worker import Worker


@pytest.fixture(scope="session")
def assets(tmp_path_factory):
    """Every test that loads Isaac Lab names this root, so that none asks NVIDIA's server."""
    write_assets(root := tmp_path_factory.mktemp("assets"))
    return root


@pytest.fixture(scope="session")
def gantry(assets):
    return f"recipe={Path(__file__).with_name('gantry.yaml')}", "sim.device=cpu", f"sim.assets={assets}"


@pytest.fixture(scope="session")
def settings():
    return lambda *arguments: load_settings(SetupSettings, arguments).sim


@pytest.fixture(scope="session")
def lab(settings, gantry):
    """Calls functions in one process under Isaac Lab's Python, which takes long to start and has no pytest."""
    sim = settings(*gantry)
    worker = Worker(0, sim, sim.find_interpreter(), {})

    def call(function, *arguments, **named):
        worker.send("ask", partial(function, *arguments, **named), "__call__")
        return worker.receive()

    call(compile_quickly)
    yield call
    worker.hang_up()
    worker.join()

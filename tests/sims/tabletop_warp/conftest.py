import pytest

from vla_rl_sims.tabletop_warp import TabletopWarpConfig


@pytest.fixture(scope="session")
def beside_the_trainer():
    if TabletopWarpConfig.side_environment.lacking():
        pytest.skip("needs MuJoCo Warp in this environment: `pip install '.[warp]'`, without the libero extra")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, beside_the_trainer):
    return request.param

import pytest

from vla_rl.commands.conform import ConformSettings
from vla_rl.config.settings import load_settings
from vla_rl.contracts import InputError


@pytest.mark.parametrize("name", ["tabletop", "tabletop_warp", "libero", "robosuite"])
def test_a_simulator_that_reports_only_success_refuses_to_give_rewards(name):
    with pytest.raises(InputError, match=r"reward=env needs.*only success.*reward._target_"):
        load_settings(ConformSettings, [f"sim={name}"]).sim.with_rewards()

import subprocess
import sys

import pytest

import vla_rl
from vla_rl.commands.conform import ConformSettings
from vla_rl.config.settings import load_settings
from vla_rl.contracts import InputError
from vla_rl_sims import imports
from vla_rl_sims.tabletop import TabletopConfig

EVERYTHING = "colours, lights, camera, friction, mass, delay, noise"


def spec(*arguments):
    return load_settings(ConformSettings, ["sim=tabletop", *arguments]).sim.spec()


@pytest.mark.parametrize(
    ("typed", "stated"),
    [("false", "none"), ("[]", "none"), ("true", EVERYTHING), ("mass", "mass"), ("[noise,lights]", "lights, noise")],
)
def test_the_protocol_states_what_is_randomised(typed, stated):
    found = spec(f"sim.randomise={typed}")
    assert (found.protocol["randomise"], found.protocol["shift"], found.caveats) == (stated, "none", ())


@pytest.mark.parametrize("shift", ["vision", "language", "layout"])
def test_a_shift_is_in_the_protocol_and_has_a_caveat(shift):
    found = spec(f"sim.shift={shift}")
    assert found.protocol["shift"] == shift and f"sim.shift={shift}" in found.caveats[0]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("sim.randomise=[colors]", "Did you mean 'colours'"),
        ("sim.randomise=mass,delay", r"sim.randomise=\[colours,lights\]"),
        ("sim.randomise=0.5", "Give true for all"),
        ("sim.randomise={mass: 2}", "Give true for all"),
        ("sim.shift=true", "vision, language, layout"),
    ],
)
def test_an_unknown_kind_or_shift_is_refused(argument, message):
    with pytest.raises(InputError, match=message):
        spec(argument)


def test_the_settings_import_no_simulator():
    code = "import sys, vla_rl_sims.tabletop as t; t.TabletopConfig(randomise=True); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"mujoco", "numba", "torch"} & set(imported)


def test_a_mixed_mujoco_is_refused_before_it_is_imported(monkeypatch):
    monkeypatch.setattr(imports, "installed_version", {"mujoco": "3.3.2", "mujoco-core": "4.2.0"}.get)
    monkeypatch.setitem(sys.modules, "mujoco", None)  # importing it fails
    with pytest.raises(InputError, match="overwritten each other"):
        TabletopConfig().spec()


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [(), ("sim.randomise=true", "sim.shift=layout")], ids=["plain", "varied"])
def test_it_conforms(arguments):
    outcomes = vla_rl.conform("sim=tabletop", "sim.workers=0", *arguments)
    assert len(outcomes) >= 11 and set(outcomes.values()) == {"passed"}

"""Settings, the spec, and what a user sees when something is missing."""

import ctypes.util
import importlib.metadata
from pathlib import Path

import pytest
from hydra.utils import instantiate
from omegaconf import OmegaConf

from vla_rl.config.values import build
from vla_rl.contracts import ActionSpec, InputError
from vla_rl.envs.side_environment import cache_folder
from vla_rl_sims.libero import LiberoConfig, unavailable
from vla_rl_sims.libero.assets import local_assets

pytestmark = [pytest.mark.libero, pytest.mark.slow]


def test_the_group_file_names_the_class():
    group = OmegaConf.load(Path(__file__).parents[3] / "configs" / "sim" / "libero.yaml")
    assert isinstance(instantiate({"_target_": group.sim._target_}), LiberoConfig)


def test_the_spec_states_the_protocol():
    spec = LiberoConfig(tasks=[3, 1]).spec()
    assert [task.index for task in spec.tasks] == [1, 3]
    assert spec.cameras == {"scene": (256, 256), "wrist": (256, 256)} and spec.action == ActionSpec()
    expected = {"name": "LIBERO standard", "settling_steps": "10", "mujoco": "3.3.2", "image_size": "256"}
    expected["physics"] = "exact"
    assert expected.items() <= spec.protocol.items()
    assert spec.protocol["renderer"].startswith(("EGL", "OSMesa"))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"train_on_test_states": True}, "held-out"),
        ({"max_steps": 30}, "standard 220"),
        ({"physics": "lean"}, "sim.physics=exact"),
        ({"renderer": "fast"}, "sim.renderer=opengl"),
        ({"shift": "layout"}, "not comparable"),
        ({"protocol": "rlinf"}, "RLinf's protocol"),
    ],
)
def test_a_departure_from_the_protocol_is_labelled(settings, words):
    standard, changed = LiberoConfig().spec(), LiberoConfig(**settings).spec()
    (caveat,) = set(changed.caveats) - set(standard.caveats)
    assert words in caveat and changed.protocol != standard.protocol


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"suite": "libero_spacial"}, "Did you mean 'libero_spatial'"),
        ({"tasks": 10}, "index from 0 to 9"),
        ({"image_size": 0}, "sim.image_size is 0"),
        ({"physics": "leen"}, "Did you mean 'lean'"),
        ({"renderer": "egl"}, "opengl, fast, none"),
        ({"kept_tasks": 0}, "sim.kept_tasks is 0"),
        ({"shift": "vision"}, "Choose from: layout"),
        ({"shift": "layuot"}, "Did you mean 'layout'"),
        ({"protocol": "lerobt"}, "Did you mean 'lerobot'"),
        ({"assets": "x" * 5000}, "is not a folder"),
        ({"assets": "no/such/folder"}, "sim.assets=no/such/folder is not a folder"),
    ],
)
def test_bad_settings_are_refused_before_anything_starts(settings, message):
    with pytest.raises(InputError, match=message):
        build(LiberoConfig, settings, "sim.").open()


@pytest.mark.parametrize(
    ("versions", "message"),
    [
        ({"mujoco": "3.4.0"}, r"needs mujoco 3\.3\.2 \(found 3\.4\.0\).*vla-rl setup sim=libero"),
        ({"mujoco-core": "4.2.0"}, "overwritten each other"),
    ],
)
def test_another_mujoco_is_refused(monkeypatch, versions, message):
    assert unavailable() is None
    version = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: versions.get(name) or version(name))
    with pytest.raises(InputError, match=message):
        LiberoConfig().describe()
    assert "mujoco" in unavailable()


def test_an_unsupported_back_end_is_refused(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "glfw")
    with pytest.raises(InputError, match="egl, osmesa or unset"):
        LiberoConfig().spec()


@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs `sudo apt-get install libosmesa6`")
def test_a_broken_egl_falls_back_to_osmesa_unless_it_was_asked_for(python):
    code = """
from vla_rl_sims.libero import LiberoConfig
print(LiberoConfig().spec().protocol["renderer"])
"""
    no_such_device = {"MUJOCO_EGL_DEVICE_ID": "999"}
    free = python(code, MUJOCO_GL=None, **no_such_device)
    assert free.stdout.startswith("OSMesa, software"), free.stderr
    forced = python(code, MUJOCO_GL="egl", **no_such_device)
    assert "apt-get install libegl1" in forced.stderr and "unset MUJOCO_GL=egl" in forced.stderr


def test_an_episode_is_silent_leaves_no_settings_behind_and_can_do_without_opengl(python, tmp_path):
    code = f"""
import os, sys
from vla_rl.contracts import Episode
from vla_rl_sims.libero import LiberoConfig

variables = dict(os.environ)
sys.modules.update(OpenGL=None, glfw=None, cv2=None)  # all that would load libGL
config = LiberoConfig(suite="libero_object", image_size=16, renderer="fast", physics="lean", workers=0)
config.assets = {str(local_assets(None))!r}
config.spec()
assert not {{"mujoco", "robosuite", "libero", "torch"}} & set(sys.modules)
assert config.open().reset([0], [Episode("libero_object", 0, "test", 0)]).images["wrist"].std() > 10
assert not any(name in open("/proc/self/maps").read() for name in ("libGL", "libEGL", "libOSMesa"))
assert "torch" not in sys.modules
assert all(os.environ.get(name) == variables.get(name) for name in ("MUJOCO_GL", "CUDA_VISIBLE_DEVICES"))
"""
    done = python(code, XDG_CACHE_HOME=str(cache_folder().parent))  # keeps what Numba compiled
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert not (tmp_path / "home" / ".libero").exists()


@pytest.mark.parametrize(("workers", "slots", "each"), [(0, 4, 12), (2, 4, 6), (16, 5, 3), (32, 64, 1)])
def test_the_kept_tasks_are_divided_among_the_workers(workers, slots, each):
    assert LiberoConfig(workers=workers, slots=slots, kept_tasks=12).kept_per_process() == each

import subprocess
import sys

import pytest

import vla_rl
from vla_rl.contracts import InputError, RunError
from vla_rl_sims.maniskill import ManiSkillConfig, vulkan

pytestmark = [pytest.mark.maniskill, pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
SETTLING = "tests.sims.maniskill.user_tasks:UserSettling-v0"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"suite": "PushCub-v1"}, "Did you mean 'PushCube-v1'.*MODULE:ID"),
        ({"suite": "no_such_module:Mine-v0"}, "PYTHONPATH"),
        ({"suite": "TwoRobotPickCube-v1"}, "several robots"),
        ({"suite": "Empty-v1"}, "defines no success"),
        ({"suite": SETTLING}, "Set sim.max_steps"),
        ({"suite": SETTLING, "max_steps": 5}, "Set sim.instruction"),
        ({"suite": "tests.sims.maniskill.user_tasks:UserDrawn-v0"}, "changed from 'push to .*set sim.instruction"),
        ({"suite": "PickCubeSO100-v1"}, "Unknown sim.control_mode 'pd_ee_delta_pose'.*pd_joint_delta_pos"),
        ({"robot": "pandas"}, "Did you mean 'panda'"),
        ({"kwargs": {"noise": 0}}, "unexpected keyword argument 'noise'"),
        ({"kwargs": {"num_envs": 4}}, "Set sim.slots"),
        ({"device": "gpu"}, "auto, cpu, cuda or cuda:N"),
        ({"device": "cuda:99"}, r"torch finds \d+ CUDA devices.*sim.device=cpu"),
    ],
)
def test_what_cannot_work_is_refused_with_the_fix(settings, message):
    with pytest.raises(InputError, match=message):
        ManiSkillConfig(**{"device": "cpu", **settings}).spec()


def test_missing_assets_give_the_download_command_and_no_prompt(monkeypatch, tmp_path):
    ManiSkillConfig(device="cpu").spec()  # ManiSkill may be imported only once its driver is chosen
    from mani_skill.agents.registration import REGISTERED_AGENTS
    from mani_skill.utils.assets import DATA_SOURCES

    monkeypatch.setattr(DATA_SOURCES["ycb"], "output_dir", tmp_path)
    monkeypatch.setattr(REGISTERED_AGENTS["xarm6_robotiq"].agent_cls, "urdf_path", str(tmp_path / "absent.urdf"))
    for key, name in (("suite", "PickSingleYCB-v1"), ("robot", "xarm6_robotiq")):
        with pytest.raises(InputError, match=f"-m mani_skill.utils.download_asset {name}`"):
            ManiSkillConfig(device="cpu", **{key: name}).spec()


@pytest.mark.libero
def test_after_opengl_in_the_same_process_it_works_or_says_why_not():
    """Debian 12's OpenGL loads an older libxcb than conda-forge's lavapipe needs."""
    code = """
from vla_rl.contracts import Episode, InputError
from vla_rl_sims.libero import LiberoConfig
from vla_rl_sims.maniskill import ManiSkillConfig
with LiberoConfig(suite="libero_object", workers=0, slots=1).open() as env:
    env.reset([0], [Episode("libero_object", 0, "test", 0)])
try:
    ManiSkillConfig(device="cpu", image_size=64).spec()
except InputError as error:
    assert "another Python process" in str(error)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


def program(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


def test_a_requested_driver_that_fails_is_never_replaced(monkeypatch, tmp_path):
    for name in ("VK_DRIVER_FILES", "VK_ICD_FILENAMES"):
        monkeypatch.setenv(name, str(tmp_path / "absent.json"))
    for command in (vla_rl.setup, vla_rl.conform):
        with pytest.raises(InputError, match=r"absent\.json: RuntimeError.*Correct or unset VK_DRIVER_FILES"):
            command("sim=maniskill", "sim.device=cpu")


@pytest.fixture
def bare(monkeypatch, tmp_path):
    """A machine with an empty cache and no installer, and a Python whose Vulkan driver crashes."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("VK_DRIVER_FILES", "VK_ICD_FILENAMES"):
        monkeypatch.delenv(name, raising=False)
    crash = 'case "$*" in *trial_device*) [ -n "$VK_ICD_FILENAMES" ] || kill -SEGV $$;; esac'
    return program(tmp_path / "python", f'{crash}\nexec {sys.executable} "$@"')


@pytest.mark.parametrize(
    ("device", "fix"),
    [("cpu", "`vla-rl setup sim=maniskill sim.device=cpu`"), ("cuda:0", "NVIDIA_DRIVER_CAPABILITIES=all")],
)
def test_a_driver_that_crashes_gives_the_cause_and_the_fix(bare, device, fix):
    with pytest.raises(InputError, match=f"the driver crashed: Segmentation fault.*{fix}"):
        vulkan.working_vulkan(bare, device)


def test_setup_names_a_missing_installer_and_forgets_a_failed_install(bare, tmp_path):
    arguments = ("sim=maniskill", "sim.device=cpu", f"sim.python={bare}")
    with pytest.raises(InputError, match="needs micromamba, mamba or conda"):
        vla_rl.setup(*arguments)
    half = 'd="$5/share/vulkan/icd.d"; /bin/mkdir -p "$d"; : > "$d/lvp_icd.json"; echo "$@" >&2; exit 1'
    program(tmp_path / "conda", half)
    with pytest.raises(RunError, match=f"--override-channels -c conda-forge {vulkan.LAVAPIPE}"):
        vla_rl.setup(*arguments)
    assert (vulkan.lavapipe_folder() / "share").is_dir() and vulkan.lavapipe_manifest() is None

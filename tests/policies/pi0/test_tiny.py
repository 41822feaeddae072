"""`policy=pi0_tiny` and `policy=pi05_tiny`, and the config groups."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hydra.utils import get_class
from omegaconf import OmegaConf
from safetensors.torch import load_file

from tests.policies.pi0.scene import CPU, SPEC, TABLETOP, act, load, observation
from vla_rl.config.values import build
from vla_rl.contracts import ActionSpec, InputError
from vla_rl_policies.pi0 import Pi0Config, Pi0TinyConfig, Pi05Config, Pi05TinyConfig

pytestmark = [pytest.mark.lerobot, pytest.mark.slow]

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(
    ("group", "kind"),
    [("pi0", Pi0Config), ("pi0_tiny", Pi0TinyConfig), ("pi05", Pi05Config), ("pi05_tiny", Pi05TinyConfig)],
)
def test_the_group_names_its_settings(group, kind):
    target = get_class(OmegaConf.load(ROOT / "configs" / "policy" / f"{group}.yaml").policy._target_)
    assert build(target, {"precision": "float32"}, "policy.") == kind(precision="float32")


@pytest.mark.parametrize(("tiny", "spec"), [(Pi0TinyConfig, SPEC), (Pi0TinyConfig, TABLETOP), (Pi05TinyConfig, SPEC)])
def test_tiny_fits_the_simulator_and_says_that_it_is_random(tiny, spec):
    policy = tiny().load(spec, CPU)
    assert "random" in policy.label
    assert ["random" in caveat for caveat in policy.caveats] == [True]
    assert (policy.horizon, policy.chunk, policy.denoising_steps) == (10, 10, 4)
    assert policy.conventions.action == spec.action
    assert all(camera.mirror and not camera.upside_down for camera in policy.conventions.cameras.values())
    assert 0.1 < act(policy).std() < 1


def test_tiny_fits_another_robot():
    action = ActionSpec(size=14, space="joint", mode="absolute")
    spec = replace(SPEC, simulator="arms", cameras={"top": (48, 80)}, state={"joint_pos": 7}, action=action)
    seen = replace(observation(), images={"top": np.zeros((3, 48, 80, 3), np.uint8)})
    assert act(Pi0TinyConfig().load(spec, CPU), seen).shape == (3, 10, 14)


def test_tiny_is_the_same_in_another_process_for_other_tasks_and_seeds(tmp_path):
    script = (
        "import sys, torch; from tests.policies.pi0.scene import *; from vla_rl_policies.pi0 import *; "
        "torch.manual_seed(5); policy = Pi0TinyConfig().load(replace(SPEC, tasks=SPEC.tasks[:1]), CPU); "
        "save_file({'actions': act(policy)}, sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "actions"], cwd=ROOT, check=True)
    before = torch.get_rng_state()
    policy = Pi0TinyConfig().load(SPEC, CPU)
    assert torch.equal(torch.get_rng_state(), before)
    torch.testing.assert_close(act(policy), load_file(tmp_path / "actions")["actions"], atol=1e-6, rtol=0)


def test_a_saved_tiny_reloads_by_its_path_and_still_says_that_it_is_random(tmp_path):
    policy = Pi0TinyConfig().load(TABLETOP, CPU)
    for weight in policy.trainable().values():
        weight.data.mul_(1.05)
    policy.save(tmp_path)
    for reloaded in (load(tmp_path, TABLETOP), Pi0TinyConfig(path=str(tmp_path)).load(TABLETOP, CPU)):
        assert torch.equal(act(reloaded), act(policy))
        assert reloaded.caveats == policy.caveats
    with pytest.raises(InputError, match="rate_hz"):
        load(tmp_path, SPEC)


def test_building_tiny_leaves_lerobot_as_it_was(upstream):
    before = dict(vars(upstream.modeling_pi0))
    Pi0TinyConfig().load(SPEC, CPU)
    assert vars(upstream.modeling_pi0) == before

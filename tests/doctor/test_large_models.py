"""`doctor` on the families that come from other libraries."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

import vla_rl
from tests.policies.pi0.scene import CPU, SPEC, observation, saved
from vla_rl.config.settings import load_settings
from vla_rl.diagnosis.picture import policy_pictures
from vla_rl.policy import PolicyConfig
from vla_rl.policy.conventions import load_conventions
from vla_rl_sims.tabletop import TabletopConfig

pytestmark = [pytest.mark.lerobot, pytest.mark.slow]

SMALL = ("sim.suite=reach", "sim.tasks=0", "sim.workers=0", "sim.slots=8", "algo.episodes=1", "device=cpu")


@dataclass
class Chosen:
    policy: PolicyConfig


@pytest.mark.parametrize(
    "kind",
    ["mini", "pi0_tiny", "smolvla_tiny", "diffusion_tiny", pytest.param("openvla_tiny", marks=pytest.mark.openvla)],
)
def test_the_picture_is_what_the_first_convolution_gets(kind):
    policy, seen, got = load_settings(Chosen, [f"policy={kind}"]).policy.load(SPEC, CPU), observation().take([0]), []
    for module in policy.modules():
        if isinstance(module, torch.nn.Conv2d) and module.in_channels == 3:
            module.register_forward_pre_hook(lambda _, inputs: got.extend(inputs[0].float().numpy()))
    with torch.no_grad():
        policy.condition(policy.encode(seen))
    pictures = policy_pictures(policy, seen)
    assert len(pictures) == len(policy.conventions.cameras)
    for picture in pictures.values():  # a network may shift and scale each colour
        assert {each.shape for each in got} == {picture.transpose(2, 0, 1).shape}
        likeness = [[np.corrcoef(picture[..., c].flat, each[c].flat)[0, 1] for c in range(3)] for each in got]
        assert np.min(likeness, axis=1).max() > 0.999


def test_an_export_is_healthy_and_without_its_manifest_gets_a_draft_that_loads(tmp_path):
    tiny = load_settings(Chosen, ["policy=pi0_tiny"]).policy.load(TabletopConfig(suite="reach").spec(), CPU)
    exported = saved(tiny, tmp_path / "exported", "export")
    arguments = (*SMALL, "doctor.episodes=2", "doctor.moments=24", f"policy.path={exported}", f"run.dir={tmp_path}/run")
    healthy = vla_rl.doctor(*arguments)
    assert {each.status for each in healthy.findings} == {"ok", "unknown"}

    (exported / "vla_rl.json").unlink()
    foreign = vla_rl.doctor(*arguments, "doctor.expert=false")
    (fault,), draft = foreign.faults, foreign.dir / "conventions.yaml"
    assert fault.check == "conventions" and fault.fix.endswith(f"policy.conventions={draft}")
    assert foreign.findings[-1].check == "time"  # the other checks went on with the draft
    keys = {role: each.key for role, each in load_conventions(str(draft)).cameras.items()}
    assert keys == {role: each.key for role, each in tiny.conventions.cameras.items()}

    # A dataset that the checkpoint could have learnt from says what is missing.
    recording = ("sim.suite=reach", "sim.tasks=0", "sim.workers=0", "data.episodes_per_task=1")
    data = vla_rl.collect(*recording, f"data.path={tmp_path / 'data'}", f"data.conventions={draft}")
    informed = vla_rl.doctor(*arguments, f"data.path={data}")
    (found,) = (each for each in informed.findings if each.check == "conventions")
    assert found.status == "warning" and "the dataset's own" in found.text

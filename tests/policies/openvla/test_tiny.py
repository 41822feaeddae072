import json
from dataclasses import replace

import pytest
import torch

import vla_rl
from tests.policies.openvla.scene import KINDS, act, load, motions
from tests.policies.pi0.scene import CPU, SPEC, TABLETOP, observation
from vla_rl.contracts import ActionSpec, InputError
from vla_rl.policy.folder import policy_kind
from vla_rl_policies.lora import ADAPTERS
from vla_rl_policies.openvla import OFTL1TinyConfig, OFTTinyConfig, OpenVLATinyConfig

pytestmark = [pytest.mark.openvla, pytest.mark.slow]

TINY = dict(zip(KINDS, (OpenVLATinyConfig, OFTTinyConfig, OFTL1TinyConfig), strict=True))


@pytest.mark.parametrize("kind", KINDS)
def test_a_tiny_model_is_always_the_same_and_saves_as_its_kind(tmp_path, kind):
    state = torch.get_rng_state()
    policy = TINY[kind](train="expert").load(TABLETOP, CPU)
    assert torch.equal(state, torch.get_rng_state())
    assert policy.label == f"{kind}_tiny (random weights)"
    torch.manual_seed(5)
    assert torch.equal(act(TINY[kind]().load(TABLETOP, CPU)), act(policy))
    policy.save(tmp_path)
    loaded = load(kind, tmp_path, TABLETOP)
    assert torch.equal(act(loaded), act(policy))
    assert "random weights" in loaded.caveats[0]
    assert torch.equal(act(TINY[kind](path=str(tmp_path)).load(TABLETOP, CPU)), act(policy))


@pytest.mark.parametrize("kind", KINDS)
def test_a_tiny_model_fits_any_simulator_and_spells_any_word(kind):
    spec = replace(SPEC, cameras={"scene": (64, 64)}, state={"joint_pos": 7}, action=ActionSpec(9, "joint"))
    policy = TINY[kind](train="full").load(spec, CPU)
    seen = replace(observation().take([0, 0]), instructions=("lift the mug", "lift the jug"))
    assert act(policy, seen).shape == (2, policy.horizon, 9)
    assert not torch.equal(*policy.encode(seen).text)


def test_a_tiny_model_takes_its_statistics_from_the_demonstrations():
    policy = OpenVLATinyConfig().load_for_sft(TABLETOP, CPU, motions())
    assert policy.to_env(torch.ones(1, 1, 7), None)[0, 0, :2].tolist() == pytest.approx([1.0, 0.0], abs=1e-6)


def test_the_tiny_choice_refuses_a_full_size_checkpoint(upstream, folder):
    (folder / "config.json").write_text(json.dumps(upstream.full_size_config()))
    with pytest.raises(InputError, match=r"full-size model.*policy=openvla"):
        OpenVLATinyConfig(path=str(folder)).load(SPEC, CPU)


@pytest.mark.parametrize("kind", KINDS)
def test_each_tiny_choice_trains_and_its_policy_exports_by_path_alone(tmp_path, kind):
    quick = ("sim.suite=reach", "sim.tasks=[0]", "sim.workers=0", "sim.slots=4", "algo.iterations=2", "eval.videos=0")
    vla_rl.train(f"policy={kind}_tiny", *quick, "device=cpu", f"run.dir={tmp_path / 'run'}")
    exported = vla_rl.export(f"policy.path={tmp_path / 'run/policy'}", f"run.dir={tmp_path / 'export'}")
    assert (tmp_path / "run/policy" / ADAPTERS).exists() == (kind != "openvla_oft_l1")
    assert not (exported / ADAPTERS).exists()
    assert policy_kind(str(exported)) == kind

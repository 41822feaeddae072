"""What we save comes back unchanged, and what we export acts alike in LeRobot."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.policies.lerobot.acting import act, load, nudge
from tests.policies.pi0.scene import CPU, SPEC
from vla_rl.policy.conventions import LIBERO
from vla_rl.policy.folder import policy_kind
from vla_rl_policies.smolvla import SmolVLAConfig, SmolVLATinyConfig

pytestmark = [pytest.mark.lerobot, pytest.mark.slow]

TRAINED = {
    "diffusion": ("diffusion", {}),
    "diffusion, full, few DDIM steps": ("diffusion", {"train": "full", "solver": "ddim", "denoising_steps": 3}),
    "smolvla, another chunk and other steps": ("smolvla", {"chunk": 2, "denoising_steps": 2}),
    "smolvla, LoRA": ("smolvla", {"train": "lora", "lora_rank": 2}),
    "smolvla, full": ("smolvla", {"train": "full"}),
}
OTHERS = ["a fresh expert", "smolvla_tiny", "a bfloat16 VLM, by our copy of it"]
STEPS = 5  # more than a chunk


@pytest.fixture(scope="module")
def trained(published):
    return {name: nudge(load(kind, published[kind], **settings)) for name, (kind, settings) in TRAINED.items()}


@pytest.fixture(scope="module")
def exported(upstream, published, trained, tmp_path_factory):
    """By case: the folder, our actions before exporting, and those of a process that has only LeRobot."""
    root = tmp_path_factory.mktemp("exported")
    rounding = upstream.write_vlm(root / "rounding", "bfloat16")
    others = (
        SmolVLAConfig(vlm=str(published["vlm"]), chunk=STEPS, denoising_steps=2),
        SmolVLATinyConfig(train="lora"),
        SmolVLAConfig(path=str(upstream.write_smolvla(root / "source", rounding))),
    )
    policies = trained | {name: nudge(config.load(SPEC, CPU)) for name, config in zip(OTHERS, others, strict=True)}
    jobs = {}
    for index, (name, policy) in enumerate(policies.items()):
        (folder := root / str(index)).mkdir()
        policy.export(folder)
        keys = {LIBERO.cameras[role].key: camera.key for role, camera in policy.conventions.cameras.items()}
        moments = [{keys.get(key, key): value for key, value in moment.items()} for moment in upstream.inputs(STEPS)]
        jobs[name] = {"folder": str(folder), "moments": moments}
        if name in OTHERS[1:]:
            jobs[name]["vlm_model_name"] = str(folder / "vlm")
    jobs["a bfloat16 VLM, by its name"] = jobs[OTHERS[2]] | {"vlm_model_name": str(rounding)}
    torch.save(jobs, root / "jobs")
    script = [sys.executable, "-P", Path(__file__).with_name("act_in_lerobot.py"), root / "jobs", root / "results"]
    done = subprocess.run(script, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    ours = {name: act(policy, STEPS) for name, policy in policies.items()}
    return {name: job["folder"] for name, job in jobs.items()}, ours, torch.load(root / "results", weights_only=True)


@pytest.mark.parametrize("case", [*TRAINED, *OTHERS])
def test_lerobot_alone_loads_an_export_to_the_same_actions(exported, case):
    _, ours, theirs = exported
    torch.testing.assert_close(ours[case], theirs[case], atol=1e-4, rtol=0)


def test_lerobot_rounds_the_expert_if_the_vlm_that_it_reads_says_bfloat16(exported):
    _, ours, theirs = exported
    assert 1e-3 < (ours[OTHERS[2]] - theirs["a bfloat16 VLM, by its name"]).abs().max() < 0.1


@pytest.mark.parametrize("case", TRAINED)
def test_an_export_is_a_policy_path(exported, case):
    folders, ours, _ = exported
    kind = policy_kind(folders[case])
    torch.testing.assert_close(act(load(kind, folders[case]), STEPS), ours[case], atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", TRAINED)
def test_a_saved_policy_acts_as_before_whatever_is_trained_next(published, trained, case, tmp_path):
    (kind, settings), policy = TRAINED[case], trained[case]
    policy.save(tmp_path)
    expected = act(policy)
    assert (expected - act(load(kind, published[kind], **settings))).abs().max() > 1e-2
    for train in ("expert", "full") if kind == "diffusion" else ("expert", "lora", "full"):
        torch.testing.assert_close(act(load(kind, tmp_path, train=train)), expected, atol=1e-5, rtol=0)


def test_saving_keeps_adapters_apart_from_a_bfloat16_backbone(published, tmp_path):
    policy = nudge(load("smolvla", published["smolvla"], train="lora", precision="bfloat16"))
    policy.save(tmp_path)
    again = load("smolvla", tmp_path, train="lora")
    assert again.reduced_precision
    assert torch.equal(act(again), act(policy))


def test_an_export_with_merged_adapters_is_not_rounded_on_loading(published, tmp_path):
    nudge(load("smolvla", published["smolvla"], train="lora", precision="bfloat16")).export(tmp_path)
    assert not load("smolvla", tmp_path).reduced_precision

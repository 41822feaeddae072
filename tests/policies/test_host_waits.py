"""The host must not wait for the GPU where it could be preparing the next piece of work."""

import numpy as np
import pytest
import torch

from tests.gpu.pretend import counting
from tests.toy_algorithms import fit
from vla_rl.algorithms.sft import SFTConfig
from vla_rl.commands.eval import EvalSettings
from vla_rl.config.settings import load_settings
from vla_rl.contracts import Observation
from vla_rl.data.demonstration import Demonstration
from vla_rl.data.examples import supply_examples
from vla_rl.policy.checks import probe_observation

pytestmark = [pytest.mark.gpu, pytest.mark.pretend]
DIFFUSION = pytest.param("diffusion_tiny", marks=pytest.mark.lerobot)
OPENVLA = pytest.param("openvla_tiny", marks=pytest.mark.openvla)


def load(name):
    settings = load_settings(EvalSettings, [f"policy={name}"])
    spec = settings.sim.spec()
    policy = settings.policy.load(spec, torch.device("cuda"))
    return policy, probe_observation(spec, 4, policy.history)


def second_time(work):
    """Constants go up the first time."""
    work()
    with counting(by_line=True) as counts:
        work()
    return counts


def waits(counts):
    return {line: number for (kind, line), number in counts.lines.items() if kind == "waits"}


@pytest.mark.parametrize("name", ["mini", "mini_diffusion", DIFFUSION])
@torch.no_grad()
def test_a_capturable_head_neither_waits_nor_uploads(name):
    policy, observation = load(name)
    context = policy.condition(policy.encode(observation))
    x = torch.zeros(4, policy.horizon, policy.width, device="cuda")
    time = torch.ones(4, dtype=torch.float32 if name == "mini" else torch.long, device="cuda")
    counts = second_time(lambda: policy(context, x, time))
    assert policy.capturable and counts.kernels
    assert not waits(counts) and not counts.uploaded_bytes


@pytest.mark.parametrize("name", [DIFFUSION, OPENVLA, pytest.param("openvla_oft_tiny", marks=pytest.mark.openvla)])
def test_frames_go_up_as_bytes_without_a_wait(name):
    policy, observation = load(name)
    counts = second_time(lambda: policy.condition(policy.encode(observation)))
    assert not waits(counts) and not counts.downloads
    assert counts.uploaded_bytes < 1.05 * observation.nbytes


@pytest.mark.openvla
@torch.no_grad()
def test_openvla_prepares_the_same_bytes_on_a_gpu_without_a_wait():
    from vla_rl_policies.images import prepare_like_openvla

    frames = torch.from_numpy(np.random.default_rng(0).integers(256, size=(2, 40, 50, 3), dtype=np.uint8))
    on_gpu = frames.cuda()
    assert not waits(second_time(lambda: prepare_like_openvla(on_gpu, 28, True, 0.9)))
    assert torch.equal(prepare_like_openvla(on_gpu, 28, True, 0.9).cpu(), prepare_like_openvla(frames, 28, True, 0.9))


@pytest.mark.parametrize("name", [DIFFUSION, OPENVLA, pytest.param("pi0_tiny", marks=pytest.mark.lerobot)])
def test_sft_waits_as_often_with_four_micro_batches_as_with_one(name):
    policy, seen = load(name)
    cameras = {role: lambda times, each=each: iter(each[times]) for role, each in seen.images.items()}
    actions = np.zeros((4, policy.conventions.action.size), np.float32)
    episode = Demonstration("", Observation({}, seen.state, seen.instructions), actions, cameras)
    found = []
    with supply_examples(policy, [episode], 2**30, draws=0, at_once=4, seed=0, threads=1) as supply:
        for micro_batch in (4, 1):
            steps = fit(policy, supply, SFTConfig(steps=2, batch_size=4, micro_batch=micro_batch), seed=0)
            found.append(waits(second_time(steps.__next__)))
    assert found[0] == found[1]

import json

import pytest
import torch

import vla_rl
from tests.runs.test_training import rows
from tests.toys import rngs
from vla_rl.algorithms.off_policy.replay import Experience
from vla_rl.commands.eval import EvalSettings
from vla_rl.config.settings import load_settings
from vla_rl.policy import Memory
from vla_rl.policy.checks import probe_observation
from vla_rl.sampling.deployment import deploy

pytestmark = pytest.mark.slow
LIBERO = "sim=libero sim.tasks=0 sim.max_steps=12 sim.image_size=128 sim.renderer=fast sim.slots=2 sim.workers=0"
REACH = "sim.suite=reach sim.tasks=0 sim.workers=0"
BRIEF = "algo.iterations=2 algo.episodes=2 algo.warmup_actions=0 algo.critic_only_updates=2 algo.batch_size=8"
BRIEF += " algo.update_ratio=1"


def first_actions(arguments):
    settings = load_settings(EvalSettings, arguments.split())
    spec = settings.sim.spec()
    agent = deploy(settings.policy.load(spec, torch.device("cpu")), settings.sampler)
    return agent.act(probe_observation(spec, 2, agent.history), [Memory(rng) for rng in rngs(2)])


@pytest.mark.parametrize(
    ("sim", "policy", "algo"),
    [
        pytest.param(
            LIBERO, "pi0_tiny", "residual algo.encoder=trained", marks=[pytest.mark.libero, pytest.mark.lerobot]
        ),
        pytest.param(REACH, "openvla_oft_l1_tiny", "residual", marks=pytest.mark.openvla),
        pytest.param(REACH, "pi0_tiny", "dsrl", marks=pytest.mark.lerobot),
        pytest.param(REACH, "diffusion_tiny", "dsrl", marks=pytest.mark.lerobot),
    ],
    ids=lambda value: value.split()[0],
)
def test_iterations_complete_and_the_base_is_saved_unchanged(tmp_path, sim, policy, algo):
    job = f"{sim} policy={policy} algo={algo} {BRIEF} device=cpu eval.videos=0 algo.base_episodes=0"
    job += "" if algo == "dsrl" else " algo.critic_skill=null"  # so the actor learns at once
    folder = vla_rl.train(*job.split(), f"run.dir={tmp_path}").dir
    assert all("policy_loss" in row for row in rows(folder / "metrics.jsonl"))
    assert json.loads((folder / "summary.json").read_text())["kept_iteration"] == 2

    base = first_actions(f"{sim} policy={policy}")
    assert (first_actions(f"{sim} policy.path={folder / 'policy' / 'base'}") == base).all()
    change = abs(first_actions(f"{sim} policy.path={folder / 'policy'}")[:, 0] - base[:, 0].clip(-1, 1))
    assert change.max() > 0
    if algo != "dsrl":
        assert change.max() <= 0.3 and not change[:, -1].any()
    if sim == LIBERO:
        assert Experience.read(folder / "replay/episodes/00000000.safetensors").seen.frames.shape == (13, 2, 96, 96, 3)

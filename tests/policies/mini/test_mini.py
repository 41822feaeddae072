import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import vla_rl
from vla_rl.contracts import Conventions, Episode
from vla_rl.evaluation.evaluate import evaluate
from vla_rl.evaluation.plans import evaluation_plan
from vla_rl.sampling.deployment import deploy
from vla_rl.sampling.flow import FlowSDEConfig
from vla_rl_policies.mini import MiniConfig, MiniDiffusionConfig, MiniTokenConfig
from vla_rl_policies.mini.config import BASE
from vla_rl_policies.mini.policy import new_policy
from vla_rl_policies.mini.rebuild import gather, position_errors, pretrain
from vla_rl_sims.tabletop import TabletopConfig

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def env():
    with TabletopConfig(workers=0, slots=16).open() as opened:
        yield opened


@pytest.fixture
def policy(env):
    return MiniConfig().load(env.spec, CPU)


def test_each_base_is_small_and_only_its_head_trains(policy):
    assert max(sum(path.stat().st_size for path in base.iterdir()) for base in BASE.iterdir()) < 2e6
    assert {name.split(".")[0] for name in policy.trainable()} == {"head"} and not policy.training


def test_the_backbone_finds_the_named_objects_in_new_layouts_from_pixels_and_words(env, policy):
    data = gather(env, 300, "val", np.random.default_rng(0))

    def error(change):
        changed = [replace(part, observation=change(part.observation)) for part in data]
        return np.median(position_errors(policy, changed), axis=0)

    assert (error(lambda seen: seen) < 0.008).all()
    assert error(lambda seen: replace(seen, images={role: f[::-1] for role, f in seen.images.items()})).min() > 0.03
    assert error(lambda seen: replace(seen, instructions=seen.instructions[::-1])).max() > 0.03


def test_a_saved_policy_acts_identically_and_remembers_its_chunk(env, tmp_path):
    policy = MiniConfig(chunk=2, denoising_steps=3).load(env.spec, CPU)
    policy.head.outputs.bias.data += 1.0
    policy.save(tmp_path)
    loaded = MiniConfig(path=str(tmp_path)).load(env.spec, CPU)
    seen = env.reset([0], [Episode("pick_place", 0, "val", 0)])
    ours, theirs = (
        each.to_env(FlowSDEConfig().build(each).act(each.encode(seen), [np.random.default_rng(0)]), None)
        for each in (policy, loaded)
    )
    assert torch.equal(ours, theirs) and (loaded.chunk, loaded.denoising_steps) == (2, 3)


def test_unknown_words_are_reported(env):
    spec = replace(env.spec, tasks=(replace(env.spec.tasks[0], instruction="Put the CRIMSON cube on the mat!"),))
    assert MiniConfig().load(spec, CPU).caveats[0].startswith("This mini policy has never seen the words: crimson.")


def test_an_episode_ends_alike_alone_and_last(env, policy):
    agent, plan = deploy(policy, FlowSDEConfig()), evaluation_plan(env.spec, "val", 4)
    together = evaluate(env, plan, agent, seed=0)
    assert [evaluate(env, [episode], agent, seed=0)[0] for episode in plan[-8:]] == together[-8:]


@pytest.mark.slow
def test_the_base_succeeds_sometimes_and_needs_its_instruction(tmp_path):
    job = "eval.split=val", "eval.episodes=25", "eval.videos=0", "sim.workers=0"
    told, shuffled = (
        vla_rl.eval(*job, f"eval.shuffle_instructions={flag}", f"run.dir={tmp_path / flag}")
        for flag in ("false", "true")
    )
    assert 0.25 < told.eval.success < 0.7 and shuffled.eval.success < 0.4 * told.eval.success
    assert "this is a control" in (shuffled.dir / "report.html").read_text()


@pytest.mark.slow
def test_ppo_improves_the_base_on_reach_and_eval_reproduces_the_score(tmp_path):
    job = ("sim.suite=reach", "eval.episodes=50", "eval.videos=0", "device=cpu", "sim.workers=0")
    summary = vla_rl.train("recipe=reach", *job, f"run.dir={tmp_path / 'train'}")
    assert summary.after.success >= max(0.9, summary.before.success + 0.15)
    assert (
        vla_rl.eval(*job, f"policy.path={summary.dir / 'policy'}", f"run.dir={tmp_path / 'eval'}").eval == summary.after
    )


@pytest.mark.slow
def test_perception_pre_training_learns_and_leaves_the_head_alone(env):
    torch.manual_seed(0)
    rng, losses = np.random.default_rng(0), []
    data = gather(env, 256, "train", rng)
    policy = new_policy([env.spec])
    policy.fit_state_statistics(part.observation for part in data)
    head = policy.head.outputs.weight.clone()
    pretrain(policy, data, 80, rng, lambda step, loss: losses.append(loss))
    assert np.mean(losses[-5:]) < 0.7 * np.mean(losses[:5])
    assert torch.equal(policy.head.outputs.weight, head) and not policy.backbone.training


@pytest.mark.slow
def test_one_command_rebuilds_a_base_from_nothing(env, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "vla_rl_policies.mini.rebuild", tmp_path / "base", "--scale=0.005"], check=True
    )
    bases = {config.kind: config for config in (MiniConfig, MiniDiffusionConfig, MiniTokenConfig)}
    for name, config in (bases | {"mini_insert": MiniConfig}).items():
        folders = tmp_path / "base" / name, BASE / name
        rebuilt, shipped = (json.loads((folder / "vla_rl.json").read_text()) for folder in folders)
        for manifest in (rebuilt, shipped):
            manifest["conventions"] = Conventions.from_dict(manifest["conventions"], name)
        assert rebuilt == shipped
        assert config(path=str(folders[0])).load(env.spec, CPU).has_action_statistics

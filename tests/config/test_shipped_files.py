from dataclasses import fields

import pytest

from vla_rl.algorithms import DPPOConfig, GRPOConfig, PPOConfig, ResidualConfig
from vla_rl.commands.sft import SFTSettings
from vla_rl.config.groups import compose_groups
from vla_rl.config.recipes import find_recipe, options
from vla_rl.config.settings import load_settings
from vla_rl.sampling import FlowNoiseConfig, TokensConfig
from vla_rl.training.settings import TrainSettings
from vla_rl_policies.mini import MiniTokenConfig
from vla_rl_policies.mini.config import BASE


@pytest.mark.parametrize("policy", options("policy"))
def test_no_key_of_a_policys_file_is_lost_under_its_own_algorithm_and_sampler(policy):
    written, settings = compose_groups({"policy": policy}), load_settings(TrainSettings, [f"policy={policy}"])
    for group in ("algo", "sampler"):
        known = {field.name for field in fields(getattr(settings, group))} | {"_target_"}
        assert set(written[group]) <= known


@pytest.mark.parametrize("recipe", options("recipe"))
def test_a_recipe_is_short_and_serves_train_and_sft(recipe):
    assert len(find_recipe(recipe).read_text(encoding="utf-8").splitlines()) <= 30
    arguments = [f"recipe={recipe}", "policy.path=null"]
    trained, tuned = load_settings(TrainSettings, arguments), load_settings(SFTSettings, [*arguments, "data.path=x"])
    assert trained.policy == tuned.policy


def test_another_algorithm_and_sampler_take_what_they_share_with_the_policys_own():
    settings = load_settings(TrainSettings, ["policy=pi0", "algo=grpo", "sampler=flow_noise"])
    assert isinstance(settings.algo, GRPOConfig) and (settings.algo.clip, settings.algo.learning_rate) == (0.2, 1e-6)
    assert settings.sampler == FlowNoiseConfig()
    assert isinstance(load_settings(TrainSettings, ["policy=openvla_oft", "algo=ppo"]).algo, PPOConfig)


@pytest.mark.parametrize(
    ("policy", "algo", "plain"), [("mini_diffusion", "ppo", PPOConfig), ("pi0", "dppo", DPPOConfig)]
)
def test_clips_do_not_carry_over_between_products_and_means(policy, algo, plain):
    found = load_settings(TrainSettings, [f"policy={policy}", f"algo={algo}"]).algo
    assert (found.ratio, found.clip, found.first_step_clip) == (plain.ratio, plain.clip, plain.first_step_clip)


def test_a_recipe_serves_another_algorithm():
    algo = load_settings(TrainSettings, ["recipe=pi0_libero", "policy.path=null", "algo=grpo"]).algo
    assert isinstance(algo, GRPOConfig) and algo.episodes == 512


@pytest.mark.parametrize("typed", [[], ["policy=mini"]])
def test_the_path_tells_the_head_and_brings_its_sampler(typed):
    settings = load_settings(TrainSettings, [*typed, f"policy.path={BASE / 'mini_token'}"])
    assert isinstance(settings.policy, MiniTokenConfig) and isinstance(settings.sampler, TokensConfig)


@pytest.mark.parametrize("start", ["sim=libero policy=pi0", "policy=diffusion", "recipe=pi0_libero policy.path=null"])
def test_no_on_policy_setting_reaches_an_off_policy_algorithm(start):
    assert load_settings(TrainSettings, [*start.split(), "algo=residual"]).algo == ResidualConfig()


def test_no_off_policy_setting_reaches_ppo_and_a_tiny_policy_stays_a_short_trial():
    assert load_settings(TrainSettings, ["recipe=dsrl_pick_place", "algo=ppo"]).algo == PPOConfig()
    trial = load_settings(TrainSettings, ["sim=libero", "policy=pi0_tiny", "algo=residual"]).algo
    assert trial == ResidualConfig(iterations=3, episodes=4, patience=None)


def algo_of(arguments):
    return load_settings(TrainSettings, arguments.split()).algo


@pytest.mark.parametrize("start", ["policy=pi0", "policy=pi05", "policy=smolvla", "recipe=pi05_24gb"])
def test_a_large_flow_policy_has_the_batch_and_rate_of_rlinfs_quick_start(start):
    settings = load_settings(TrainSettings, ["sim=libero", start])
    algo, chunks = settings.algo, 220 // (settings.policy.chunk or 5)  # of LIBERO-Spatial's longest episode
    assert (algo.episodes, algo.epochs, algo.learning_rate, algo.normalise_length) == (64, 4, 1e-6, True)
    assert 230 < algo.episodes * chunks / algo.minibatches <= 256


@pytest.mark.parametrize(("recipe", "epochs", "steps"), [("pi0_libero", 4, 4), ("pi05_libero", 1, 3)])
def test_the_papers_recipes_have_its_rate_and_denoising_steps(recipe, epochs, steps):
    settings = load_settings(TrainSettings, [f"recipe={recipe}"])
    algo = settings.algo
    assert (algo.episodes, algo.epochs, algo.learning_rate, algo.normalise_length) == (512, epochs, 5e-6, True)
    assert (settings.policy.chunk, settings.policy.denoising_steps) == (5, steps)


def test_the_oft_recipe_weighs_episodes_alike_and_leaves_the_checkpoint_to_the_suite():
    settings = load_settings(TrainSettings, ["recipe=oft_libero", "sim.suite=libero_goal"])
    assert (settings.algo.normalise_length, settings.algo.learning_rate) == (True, 1e-4)
    assert (settings.sim.max_steps, settings.policy.path) == (512, None)


def test_learned_noise_brings_its_ratio_and_bonus_to_large_flow_policies_alone():
    for start in ("policy=pi0", "policy=smolvla algo=grpo", "recipe=pi05_libero"):
        algo = algo_of(f"{start} sampler=flow_noise")
        assert (algo.ratio, algo.entropy_weight) == ("denoising_step", 0.005)
    assert (algo_of("policy=pi0").ratio, algo_of("policy=pi0").entropy_weight) == ("chunk", 0)
    assert algo_of("recipe=mini_flow_noise") == PPOConfig(iterations=40)
    assert algo_of("policy=pi0 sampler=flow_noise algo.ratio=action").ratio == "action"
    assert algo_of("policy=pi0 sampler=flow_noise algo=residual") == ResidualConfig()


def test_a_small_flow_policy_takes_nothing_from_the_quick_start():
    algo = algo_of("recipe=reach_pi0")
    assert (algo.minibatches, algo.normalise_length) == (PPOConfig.minibatches, False)

"""A user's class, named by `_target_`, keeps the other settings of its section."""

import sys
from dataclasses import asdict, dataclass, replace

import pytest
import yaml

from vla_rl.algorithms import GRPOConfig, PPOConfig
from vla_rl.algorithms.base import AlgorithmConfig
from vla_rl.config.groups import compose_groups, is_shipped
from vla_rl.config.recipes import options
from vla_rl.config.settings import load_settings, to_values
from vla_rl.contracts import InputError
from vla_rl.rewards import EnvRewardConfig, RewardConfig
from vla_rl.sampling import FlowNoiseConfig, FlowSDEConfig
from vla_rl.training.settings import TrainSettings
from vla_rl_policies.pi0 import Pi0Config
from vla_rl_sims.tabletop import TabletopConfig


@dataclass
class OwnAlgo(PPOConfig):
    bonus: float = 0.0


@dataclass
class OwnGroupAlgo(GRPOConfig):
    pass


@dataclass
class AlgoWithoutClips(AlgorithmConfig):
    learning_rate: float = 1.0

    def start(self, setup):
        raise NotImplementedError


@dataclass
class OwnReward(RewardConfig):
    bonus: float = 0.0


@dataclass
class OwnSampler(FlowSDEConfig):
    bonus: float = 0.0


@dataclass
class OwnNoise(FlowNoiseConfig):
    pass


@dataclass
class OwnSim(TabletopConfig):
    bonus: float = 0.0

    def with_rewards(self):
        return self


@dataclass
class OwnPolicy(Pi0Config):
    bonus: float = 0.0


OWN = {"algo": OwnAlgo, "reward": OwnReward, "sampler": OwnSampler, "sim": OwnSim, "policy": OwnPolicy}
RECIPE = {
    "defaults": [{"policy": "pi0"}, {"reward": "success"}, {"sim": "tabletop"}],
    "algo": {"iterations": 8},
    "reward": {"path": "a/b"},
    "sampler": {"final_noise": 0.1},
    "sim": {"suite": "reach"},
    "policy": {"chunk": 3},
}


def target(cls):
    return f"{__name__}.{cls.__name__}"


def naming(group, cls, **keys):
    return RECIPE | {group: RECIPE[group] | {"_target_": target(cls)} | keys}


@pytest.fixture
def load(tmp_path):
    def load(recipe, *arguments, stored=None):
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        return load_settings(TrainSettings, [f"recipe={tmp_path / 'recipe.yaml'}", *arguments], stored)

    return load


@pytest.mark.parametrize(("group", "cls"), OWN.items())
def test_only_the_class_changes_whether_it_is_typed_or_in_a_recipe(load, group, cls):
    shipped = load(RECIPE)
    assert (shipped.algo.learning_rate, shipped.algo.iterations, shipped.sampler.stochastic) == (1e-6, 8, "one")
    expected = replace(shipped, **{group: cls(**asdict(getattr(shipped, group)), bonus=2.0)})
    assert load(RECIPE, f"{group}._target_={target(cls)}", f"{group}.bonus=2") == expected
    assert load(naming(group, cls, bonus=2)) == expected


@pytest.mark.parametrize(("group", "cls"), OWN.items())
def test_the_same_command_resumes_a_run_with_a_users_class(load, group, cls):
    settings = load(naming(group, cls))
    assert load(naming(group, cls), stored=to_values(settings)) == settings


def test_a_resumed_run_still_refuses_another_choice(load):
    with pytest.raises(InputError, match="not started with algo=grpo"):
        load(RECIPE, "algo=grpo", stored=to_values(load(RECIPE)))


def test_a_run_that_was_stored_without_a_reward_class_resumes():
    settings = load_settings(TrainSettings, [])
    stored = to_values(settings)
    del stored["reward"]["_target_"]
    assert load_settings(TrainSettings, ["reward=success"], stored) == settings


def test_a_subclass_of_another_algorithm_is_tuned_as_that_algorithm(load):
    own = load(RECIPE, f"algo._target_={target(OwnGroupAlgo)}").algo
    assert asdict(own) == asdict(load(RECIPE, "algo=grpo").algo)


@pytest.mark.parametrize("sampler", ["flow_sde", "flow_noise"])
def test_an_algorithm_may_lack_keys_that_the_policys_file_sets(load, sampler):
    algo = load(
        {"defaults": [{"policy": "pi0"}]}, f"sampler={sampler}", f"algo._target_={target(AlgoWithoutClips)}"
    ).algo
    assert (algo.learning_rate, algo.episodes) == (1e-6, 64)


def test_a_subclass_of_a_sampler_gets_the_policys_tuning_for_that_sampler(load):
    algo = load({"defaults": [{"policy": "pi0"}]}, f"sampler._target_={target(OwnNoise)}").algo
    assert (algo.ratio, algo.entropy_weight) == ("denoising_step", 0.005)


@pytest.mark.parametrize(("group", "choice"), [("algo", "ppo"), ("reward", "success"), ("sim", "tabletop")])
def test_a_choice_replaces_a_recipes_class_and_keeps_the_keys_that_apply(load, group, choice):
    assert load(naming(group, OWN[group], bonus=2), f"{group}={choice}") == load(RECIPE)


def test_a_choice_replaces_a_class_that_cannot_be_imported(load):
    recipe = RECIPE | {"algo": {"_target_": "no_such_module.Config", "iterations": 8, "bonus": 2}}
    assert load(recipe, "algo=ppo") == load(RECIPE)


def test_a_choice_of_the_recipes_own_class_drops_nothing(load):
    assert load({"algo": {"_target_": "vla_rl.algorithms.DPPOConfig", "clip": 0.02}}, "algo=dppo").algo.clip == 0.02


def test_a_stored_config_gives_another_class_its_changes_and_not_its_defaults(load):
    stored = to_values(load_settings(TrainSettings, ["algo.iterations=8", "reward.path=a/b"]))
    settings = load(stored, "algo=grpo", "reward=env", f"sim._target_={target(OwnSim)}")
    assert settings.algo == GRPOConfig(iterations=8) and settings.algo.normalise_length
    assert settings.reward == EnvRewardConfig(path="a/b")


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("my_idea.Config", r"my_idea is in the working directory.*export PYTHONPATH=\."),
        ("no_such_module.Config", "holds no_such_module to PYTHONPATH"),
        ("json.Config", "Python finds json, so check the rest of the name"),
    ],
)
def test_a_class_that_is_not_found_gets_advice_that_fits(tmp_path, monkeypatch, name, advice):
    (tmp_path / "my_idea.py").write_text("")
    monkeypatch.setattr("sys.path", [each for each in sys.path if each not in ("", ".")])  # as under `vla-rl`
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=advice):
        load_settings(TrainSettings, [f"algo._target_={name}"])


@pytest.mark.parametrize("group", ["algo", "policy", "robot"])
def test_the_shipped_classes_are_those_that_the_choices_name(group):
    for choice in options(group):
        assert is_shipped(group, compose_groups({group: choice})[group]["_target_"])
    assert not is_shipped(group, target(OwnPolicy)) and not is_shipped(group, "vla_rl_sims.tabletop.TabletopConfig")


class Undecorated(PPOConfig):
    clip: float = 0.1


@dataclass
class Untyped(PPOConfig):
    clip = 0.1


@dataclass
class Misspelt(PPOConfig):
    def policy_losses(self, batch):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Undecorated", "Put @dataclass above"),
        ("Untyped", "`clip: float = 0.1`"),
        ("Misspelt", "policy_losses is never called.*policy_loss"),
        ("Ownalgo", r"Did you mean .*\.OwnAlgo\?"),
    ],
)
def test_a_class_whose_own_part_would_be_ignored_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        load_settings(TrainSettings, [f"algo._target_={__name__}.{name}"])

import pytest
import yaml
from hydra import compose, initialize_config_dir

from vla_rl.commands.eval import EvalSettings
from vla_rl.config.recipes import options
from vla_rl.config.settings import load_settings, to_values
from vla_rl.contracts import InputError
from vla_rl.training.settings import TrainSettings


def load(*arguments):
    return load_settings(TrainSettings, arguments)


@pytest.mark.parametrize("choice", [f"{g}={o}" for g in ("sim", "policy", "logger", "recipe") for o in options(g)])
def test_every_shipped_choice_is_a_complete_command_that_survives_storing(choice):
    settings = load(choice)
    assert settings != load() or choice in ("sim=tabletop", "policy=mini", "logger=none")
    assert load_settings(TrainSettings, [], to_values(settings)) == settings


def test_a_policy_brings_its_sampler_and_arguments_win():
    assert (load().sampler.stochastic, load("sim=libero", "policy=pi0").sampler.stochastic) == ("all", "one")
    assert load("sampler.stochastic=all", "policy=pi0").sampler.stochastic == "all"
    assert load("recipe=reach", "algo.iterations=3").algo.iterations == 3


@pytest.mark.parametrize("text", ["runs/my run é", "a=b,c", "$HOME", "0123", "[x]", "1e3", "yes"])
def test_text_stays_as_typed(text):
    assert load(f"run.dir={text}").run.dir == text


def test_values_are_read_by_their_type():
    settings = load("algo.learning_rate=1e-5", "algo.episodes=1e2", "algo.target_kl=null", "+sim.tasks=[0, 2]")
    assert (settings.algo.learning_rate, settings.algo.episodes, settings.algo.target_kl) == (1e-5, 100, None)
    assert settings.sim.tasks == [0, 2]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("algo.iteration=3", "Unknown key 'algo.iteration'. Did you mean 'algo.iterations'?"),
        ("polcy.path=x", "Did you mean 'policy'?"),
        ("sim=libro", "Did you mean 'libero'?"),
        ("algo.episodes=2.5", "algo.episodes is '2.5', but it must be a whole number"),
        ("algo.episodes=0", "algo.episodes is 0, but it must be at least 1 and at most 100,000"),
        ("algo.gamma=nan", "algo.gamma is 'nan', but it must be a number"),
        ("algo.clip=null", "algo.clip is null"),
        ("algo.ratio=word", "Unknown algo.ratio 'word'"),
        ("run.resume=maybe", "true or false"),
        ("run.resume=true", "run.dir"),
        ("seed.x=1", "seed is"),
        ("eval=3", "eval is a group of keys"),
        ("--seed", "key=value"),
        ("sim.tasks=[0,", "not a valid list"),
        ("sim._target_=no.such.Class", "cannot be imported"),
        ("sim._target_=pathlib.Path", "derived from SimConfig"),
        ("recipe=absent.yaml", "Cannot read absent.yaml"),
    ],
)
def test_a_bad_argument_is_named(argument, message):
    with pytest.raises(InputError) as refusal:
        load(argument)
    assert message in str(refusal.value)


@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_a_recipe_file_chooses_groups_and_sets_values_for_any_command(tmp_path, start, newline):
    lines = ["defaults:", "  - override /policy: pi0_tiny", "seed: 4", "algo:", "  learning_rate: 1e-5"]
    lines += ["sampler:", "run:", "  max_hours: 2", "eval:", "  split: val", ""]
    recipe = tmp_path / "mon résumé.yaml"
    recipe.write_bytes((start + newline.join(lines)).encode())
    settings = load(f"recipe={recipe}")
    assert (type(settings.policy).__name__, settings.seed, settings.algo.learning_rate) == ("Pi0TinyConfig", 4, 1e-5)
    assert load_settings(EvalSettings, [f"recipe={recipe}"]).seed == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("algos:\n  clip: 1", "Did you mean 'algo'"),
        ("run:\n  hours: 1", "Unknown key 'run.hours'"),
        ("a: [", "not valid YAML"),
        ("- 1", "keys and values"),
        ("defaults: [reach]", "Each entry is a choice"),
    ],
)
def test_a_bad_recipe_file_is_named(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load(f"recipe={tmp_path / 'recipe.yaml'}")


def test_the_path_alone_chooses_the_kind_of_policy_and_its_defaults(tmp_path):
    (tmp_path / "config.json").write_text('{"type": "pi0"}')
    assert load(f"policy.path={tmp_path}") == load("policy=pi0", f"policy.path={tmp_path}")
    (tmp_path / "config.json").write_text('{"type": "act"}')
    with pytest.raises(InputError, match="holds a act policy"):
        load(f"policy.path={tmp_path}")


def test_a_stored_config_is_a_recipe_that_the_command_line_can_overrule(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "start").mkdir()
    values = to_values(load("policy=mini", "policy.path=start", "sim.suite=stack", "seed=5"))
    assert values["policy"]["path"] == str(tmp_path / "start")
    assert values["algo"]["_target_"] == "vla_rl.algorithms.PPOConfig"
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(values))
    settings = load("recipe=config.yaml", "sim=libero", "policy=pi0")
    assert (settings.sim.suite, settings.policy.path, settings.seed) == ("libero_spatial", None, 5)


def test_it_works_inside_another_hydra_application(tmp_path):
    (tmp_path / "theirs.yaml").write_text("answer: 42")
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert load("seed=3").seed == 3
        assert compose("theirs").answer == 42

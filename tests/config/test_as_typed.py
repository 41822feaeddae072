"""Settings mean what was typed, in arguments, recipes and conventions alike."""

import json
from dataclasses import dataclass, replace

import pytest

from vla_rl.algorithms import PPOConfig
from vla_rl.commands.deploy import DeploySettings
from vla_rl.commands.eval import EvalSettings
from vla_rl.commands.sft import SFTSettings
from vla_rl.config.arguments import as_argument
from vla_rl.config.settings import load_settings, to_values
from vla_rl.contracts import InputError
from vla_rl.evaluation.plans import evaluation_plan
from vla_rl.policy.conventions import LIBERO, load_conventions
from vla_rl.training.settings import TrainSettings
from vla_rl_sims.tabletop import TabletopConfig

GYMNASIUM = "defaults: [sim: gymnasium]\n"


@pytest.fixture
def load(tmp_path):
    def load(recipe, *arguments, command=TrainSettings):
        (tmp_path / "recipe.yaml").write_text(recipe, encoding="utf-8")
        return load_settings(command, [f"recipe={tmp_path / 'recipe.yaml'}"] * bool(recipe) + list(arguments))

    return load


def laughs(levels):
    """Nine times as many values for each level."""
    rows = [f"    - &a{level + 1} [{', '.join([f'*a{level}'] * 9)}]" for level in range(levels)]
    return "\n".join(["algo:", "  iterations:", "    - &a0 [x]", *rows])


@pytest.mark.parametrize("name", ["0123", "1.10", "12:30", "no", "2024_01_15", "2024-13-45", "5e-2", "0x1F", "true"])
def test_a_name_in_a_recipe_stays_its_text(load, name):
    assert load(f"run:\n  dir: {name}").run.dir == name
    if name != "true":
        assert load(f"data:\n  path: {name}", command=SFTSettings).data.path == name


def test_a_number_is_decimal_and_a_switch_takes_yes_and_no(load):
    written = load(
        "seed: 010\nalgo: {learning_rate: 5e-2, episodes: '1_000', normalise_length: yes}\nsim: {tasks: [00, 010]}"
    )
    typed = "seed=010 algo.learning_rate=5e-2 algo.episodes=1_000 algo.normalise_length=yes sim.tasks=[00,010]"
    assert written == load("", *typed.split())
    assert (written.seed, written.algo.learning_rate, written.algo.episodes) == (10, 0.05, 1000)
    assert written.algo.normalise_length is True and written.sim.tasks == [0, 10]
    assert load("", f"algo.iterations={2**62 + 1}").algo.iterations == 2**62 + 1


def test_a_tables_entries_are_typed_only_where_their_look_is_clear(load):
    kwargs = load(
        GYMNASIUM + "sim:\n  kwargs:\n    {a: 1_000, b: '1:30', c: 'no', d: 5e-2, e: '5e-2', 'on': 2024-01-15}"
    ).sim.kwargs
    assert kwargs == {"a": 1000, "b": "1:30", "c": "no", "d": 0.05, "e": "5e-2", "on": "2024-01-15"}
    assert type(kwargs["a"]) is int and load("", "sim=gymnasium", "sim.kwargs.b=1:30").sim.kwargs == {"b": "1:30"}


def test_anchors_and_merged_tables_work(load):
    settings = load("val: &few {episodes: 3}\neval: {<<: *few, videos: 0}\nalgo: {<<: *few, episodes: 5}")
    assert (settings.val.episodes, settings.eval.episodes, settings.algo.episodes) == (3, 3, 5)


@pytest.mark.parametrize(
    ("recipe", "arguments", "message"),
    [
        ("algo: {iterations: 1}\nseed: 1\nalgo: {epochs: 2}", [], "'algo' twice, on lines 1 and 3"),
        ("algo:\n  epochs: 1\n  'epochs': 2", [], "'epochs' twice"),
        ("defaults: [sim: libero, sim: tabletop]", [], "chooses a sim twice"),
        (GYMNASIUM + "sim: {kwargs: {a: 1}, kwargs.a: 2}", [], "sets 'kwargs.a' twice"),
        ("seed: 1", ["recipe=reach"], "recipe is given twice"),
        ("# nothing yet\n", [], "holds none"),
        ("policy:\n  path:\n", [], "policy.path is empty"),
        ("policy: {path: ''}", [], "policy.path is empty"),
        ("seed:", [], "seed is empty"),
        *(("", [f"{key}="], f"{key} is empty") for key in ("policy.path", "run.dir", "sim.tasks", "data.path", "seed")),
        ("", ["sim=gymnasium", "sim.kwargs.a="], "sim.kwargs.a is empty"),
        ("", ["policy="], "Unknown policy ''"),
        ("run: {max_hours: '1:30'}", [], "run.max_hours is '1:30', but it must be a number"),
        ("run:\n  max_hours: 1:30", [], "run.max_hours is '1:30', but it must be a number"),
        ("algo: {learning_rate: .inf}", [], "must be a number"),
        ("algo: {epochs: true}", [], "must be a whole number"),
        ("", ["sim=gymnasium", "sim.kwargs.a=no"], "sim.kwargs.a is no, which could be text or not"),
        (GYMNASIUM + "sim: {kwargs: {a: [010]}}", [], "without its leading zero"),
        ("sim: libero", [], r"Write `defaults: \[sim: libero\]`"),
        ("sim: {_target_: 5}", [], "the import path of a class"),
        ("sim: {_target_: [a]}", [], "the import path of a class"),
        ("sim: {_target_: os.getcwd}", [], "must be a dataclass"),
        ("seed: 1\nalgo:\N{NO-BREAK SPACE}{epochs: 2}\nsim: {}", [], "no-break space"),
        ("algo:\n\tepochs: 2", [], "Indent with spaces"),
        ("run: {dir: $HOME/runs}", [], r"Write \$\{oc.env:HOME\}"),
        ("", ["sim=gymnasium", "sim.kwargs.n=1", "sim.kwargs={n: 9}"], "Put sim.kwargs first"),
        ("", ["run.dir=runs/${algo}"], "a whole section"),
        ("", ["--seed=1"], "such as seed=1"),
    ],
)
def test_what_is_unclear_is_refused_by_name(load, recipe, arguments, message):
    with pytest.raises(InputError, match=message):
        load(recipe, *arguments)


@pytest.mark.parametrize(
    ("recipe", "arguments", "message"),
    [
        (laughs(10), [], "more than 20,000 values"),
        (GYMNASIUM + "sim: {kwargs: &a {b: *a}}", [], "an alias holds itself"),
        ("seed: " + "[" * 2000 + "]" * 2000, [], "more than 20 levels"),
        ("", ["sim.tasks=" + "[" * 2000 + "]" * 2000], "more than 20 levels"),
        ("", ["sim=gymnasium", "sim.kwargs" + ".a" * 2000 + "=1"], "more than 20 levels"),
        ("#" * 2**21, [], "at most 1 MiB"),
        ("", ["seed=" + "9" * 100], "at most"),
        ("", ["run.dir=" + "${" * 400 + "seed" + "}" * 400], "cannot be resolved"),
        (
            GYMNASIUM
            + "sim:\n  kwargs:\n    a0: x\n"
            + "".join(f"    a{n + 1}: {f'${{.a{n}}}' * 9}\n" for n in range(12)),
            [],
            "more than 2,000 characters",
        ),
        *(
            ("", [f"{key}=1000000000"], f"{key} is 1000000000, but it must be .* at most")
            for key in (
                *("eval.episodes", "val.episodes", "algo.episodes", "algo.epochs", "algo.minibatches"),
                *("sim.slots", "sim.workers", "sim.groups", "sim.max_steps", "sim.image_size"),
                *("policy.denoising_steps", "policy.chunk"),
            )
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_input_past_a_limit_is_refused_briefly(load, recipe, arguments, message):
    with pytest.raises(InputError, match=message) as refusal:
        load(recipe, *arguments)
    assert len(str(refusal.value)) < 600


def test_a_second_safety_block_cannot_drop_a_dry_run(load):
    recipe = "defaults: [robot: franka_ros1]\nrobot:\n  safety: {dry_run: true}\n"
    with pytest.raises(InputError, match="'safety' twice, on lines 3 and 4"):
        load(recipe + "  safety: {max_force: 10}", command=DeploySettings)
    assert load(recipe, "robot.safety={max_force: 10}", command=DeploySettings).robot.safety.dry_run


def test_an_argument_wins_over_a_recipes_dotted_key(load):
    recipe = "defaults: [robot: virtual]\nrobot: {safety.dry_run: false}"
    assert load(recipe, "robot.safety={dry_run: true}", command=DeploySettings).robot.safety.dry_run
    assert load(GYMNASIUM + "sim: {kwargs.a: 1}", "sim.kwargs={a: 2}").sim.kwargs == {"a": 2}


@pytest.mark.parametrize(
    ("command", "recipe", "arguments"),
    [
        (TrainSettings, "", ["algo.curriculum_temperature=2"]),
        (TrainSettings, "algo: {value_max: 2}", ["algo.iterations=3"]),
        (TrainSettings, "", ["algo.value_head=hl_gauss", "algo.value_clip=0.2"]),
        (TrainSettings, "", ["sim.max_delay_s=0.2"]),
        (TrainSettings, "", ["val.episodes=0", "val.every=5"]),
        (EvalSettings, "", ["sampler.noise=0.1"]),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(load, command, recipe, arguments):
    with pytest.raises(InputError, match="would have no effect, since"):
        load(recipe, *arguments, command=command)


def test_a_recipe_may_hold_what_an_argument_or_another_command_leaves_unused(load):
    recipe = "algo: {curriculum: failure, curriculum_temperature: 2}\nsampler: {noise: 0.3}"
    assert load(recipe, "algo.curriculum=null").algo.curriculum is None
    assert load(recipe, command=EvalSettings).sampler.noise == 0.3
    assert load("val: {every: 5}", "val.episodes=0").val.episodes == 0
    assert load("", "val.episodes=4", "val.every=5", "val.episodes=0").val.episodes == 0


@dataclass
class OwnAlgorithm(PPOConfig):
    bonus: float = 0.0
    clip: float = 0.1


@dataclass
class OwnSimulator(TabletopConfig):
    pass


def test_a_class_of_ones_own_keeps_the_rest_of_its_section(load, monkeypatch):
    for cls in (OwnAlgorithm, OwnSimulator):
        monkeypatch.setattr(f"tests.toy_sims.{cls.__name__}", cls, raising=False)
    own = "algo._target_=tests.toy_sims.OwnAlgorithm", "sim._target_=tests.toy_sims.OwnSimulator"
    settings = load("defaults: [policy: pi0]\nsim: {suite: reach}\nalgo: {iterations: 8}", *own, "algo.bonus=1")
    assert (type(settings.sim), settings.sim.suite) == (OwnSimulator, "reach")
    assert (settings.algo.iterations, settings.algo.learning_rate, settings.algo.bonus) == (8, 1e-6, 1)
    with pytest.raises(InputError, match=r"algo\.clip is -1\.0, but it must be above 0"):
        load("", own[0], "algo.clip=-1")
    with pytest.raises(InputError, match=r"Unknown key 'algo\.gamma'"):
        load("algo: {gamma: 0.9}", "algo._target_=vla_rl.algorithms.GRPOConfig")


def test_interpolations_name_arguments_recipes_defaults_and_variables(load, monkeypatch):
    monkeypatch.setenv("RESULTS", "/data/010")
    recipe = "run:\n  dir: ${oc.env:RESULTS}/${sim.suite}-${seed}-${val.episodes}\nval: {episodes: '${eval.episodes}'}"
    assert load(recipe).run.dir == "/data/010/pick_place-0-100"
    settings = load(recipe, "seed=7", "eval.episodes=${seed}", "algo.clip_high=${.clip}", "sim.tasks=[0,${seed}]")
    assert (settings.run.dir, settings.algo.clip_high, settings.sim.tasks) == ("/data/010/pick_place-7-7", 0.3, [0, 7])
    assert load("", "sim=gymnasium", "sim.kwargs.size=${seed}").sim.kwargs == {"size": 0}
    assert load("", "run.dir=${now:%Y}").run.dir.isdecimal()


def test_quoted_text_stays_text_when_it_is_interpolated(load, monkeypatch):
    monkeypatch.setenv("VERSION", "1.10")
    recipe = GYMNASIUM + "sim:\n  kwargs: {a: '1.10', b: '${.a}', c: '${sim.kwargs.b}', n: 1.10, m: '${.n}'}"
    kwargs = load(recipe, "sim.kwargs.d='${oc.env:VERSION}'").sim.kwargs
    assert kwargs == {"a": "1.10", "b": "1.10", "c": "1.10", "d": "1.10", "n": 1.1, "m": 1.1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run.dir=${sed}", "run.dir=.*'sed' not found"),
        ("run.dir=${oc.env:NO_SUCH_VARIABLE}", "'NO_SUCH_VARIABLE' not found"),
        ("policy.path=${oc.env:EMPTY}", "policy.path is empty"),
        ("run.dir=${seed", "cannot be resolved"),
        ("seed=${eval.videos} eval.videos=${seed}", "in a circle"),
        ("seed=${seed}", "seed"),
    ],
)
def test_a_bad_interpolation_is_named(load, monkeypatch, arguments, message):
    monkeypatch.setenv("EMPTY", "")
    with pytest.raises(InputError, match=message):
        load("", *arguments.split())


@pytest.mark.parametrize("text", ["runs/${seed}", "a\\${b}", "null", "'x'", "[a"])
def test_text_is_resolved_neither_when_escaped_nor_when_stored(load, text):
    settings = load("", as_argument("run.dir", text))
    assert settings.run.dir == text
    assert load_settings(TrainSettings, ["eval.videos=${seed}"], to_values(settings)).run.dir == text


def conventions(tmp_path, text, name="conventions.yaml"):
    (tmp_path / name).write_text(text, encoding="utf-8")
    return load_conventions(str(tmp_path / name))


def test_conventions_are_read_by_type(tmp_path):
    cameras = "cameras:\n  scene: {key: observation.images.image, mirror: 'true'}\n"
    cameras += "  wrist: {key: observation.images.image2, mirror: yes, upside_down: 'false'}"
    assert conventions(tmp_path, "action: {size: '7', metres_per_unit: 5e-2}\n" + cameras) == LIBERO
    assert conventions(tmp_path, json.dumps(LIBERO.to_dict(), indent="\t"), "c.json") == LIBERO
    assert conventions(tmp_path, "action: {}\n" + cameras + "\nstate: [joint_pos]") == replace(
        LIBERO, state=("joint_pos",)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("action: {size: 7}\naction: {size: 8}", "'action' twice"),
        ("action: {space: joint, mode: Absolute}", "Did you mean 'absolute'"),
        ("action: {space: cartesian.}", "Did you mean 'cartesian'"),
        ("action:\n  space:\n", "action.space is empty"),
        ("action: {rate: 10}", "Did you mean 'action.rate_hz'"),
        ("action: {}\ncameras: {scene: {key: a, mirrored: true}}", "Did you mean 'cameras.scene.mirror'"),
        ("action: {}\ncameras: {scene: {mirror: true}}", "cameras.scene.key is missing"),
        ("action: {}\nstate: joint_pos", "a list such as"),
        ("cameras: {}", "action is missing"),
        ("action: {size: 1000000000}", "action.size"),
    ],
)
def test_bad_conventions_are_refused_with_their_file_and_key(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"conventions\.yaml.*{message}"):
        conventions(tmp_path, text)


def test_unknown_conventions_are_refused_under_the_callers_key():
    with pytest.raises(InputError, match=r"^data\.conventions is 'libro'"):
        load_conventions("libro", key="data.conventions")


def test_an_evaluation_of_too_many_episodes_in_all_is_refused():
    spec = TabletopConfig().spec()
    with pytest.raises(InputError, match=r"more than the 1,000,000 .* Lower val\.episodes"):
        evaluation_plan(replace(spec, tasks=spec.tasks * 2), "val", 100_000)

"""Hydra's flags, and the index by which a mistyped key is refused before PyTorch loads."""

import json
import subprocess
import sys

import pytest
import yaml

import vla_rl
from tools.key_index import index_text
from vla_rl.cli.main import main
from vla_rl.config.arguments import sweep
from vla_rl.config.key_index import INDEX, check_keys
from vla_rl.config.recipes import options
from vla_rl.contracts import InputError

SMALL = ["sim.suite=reach", "sim.tasks=0", "sim.workers=0", "sim.max_steps=2", "eval.episodes=1", "eval.videos=0"]


def test_the_index_is_current():
    assert INDEX.read_text(encoding="utf-8") == index_text(), "run `make format`"


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("algo.iteratons=1", "Did you mean 'algo.iterations'?"),
        ("recipe=typo.yaml", "Did you mean 'algo.iterations'?"),
        ("val.episodes=1e9", "must be at most 100,000"),
    ],
)
def test_a_mistyped_key_or_an_absurd_size_is_refused_before_any_heavy_import(tmp_path, argument, message):
    (tmp_path / "typo.yaml").write_text("algo: {iteratons: 1}")
    code = f"import sys; from vla_rl.cli.main import main; print(main(['train', '{argument}']), 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=tmp_path)
    assert done.stdout == "2 False\n" and message in done.stderr


@pytest.mark.parametrize(
    ("command", "arguments", "message"),
    [
        ("train", "sim=libero sim.phisics=lean", "'sim.physics'"),
        ("train", "policy.path=x policy.precission=float32", "'policy.precision'"),
        ("deploy", "robot=virtual robot.safety.max_forse=1", "'robot.safety.max_force'"),
        ("sft", "sft.step=1", "'sft.steps'"),
        ("eval", "evl.episodes=1", "'eval'"),
        ("eval", "policy=pi00", "'pi0'"),
    ],
)
def test_the_index_suggests_the_nearest_key(command, arguments, message):
    with pytest.raises(InputError, match=f"Did you mean {message}"):
        check_keys(command, arguments.split())


def test_the_index_lets_through_what_it_cannot_know():
    for arguments in ("sim._target_=my.Config sim.radius=1", "run.resume=true algo.bonus=1", "sim.kwargs.a.b=1"):
        check_keys("train", arguments.split())
    for command in json.loads(INDEX.read_text(encoding="utf-8"))["commands"]:
        for recipe in options("recipe"):
            check_keys(command, [f"recipe={recipe}"])


def test_help_lists_the_keys_of_a_choice(capsys):
    assert main(["train", "sim=libero", "--help"]) == 0
    assert "sim.train_on_test_states" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "arguments"),
    [
        *((name, []) for name in ("train", "eval", "doctor", "classifier", "serve", "setup", "conform", "export")),
        ("sft", ["data.path=x"]),
        ("collect", ["data.path=x"]),
        ("deploy", ["robot=virtual"]),
        ("calibrate", ["robot=virtual"]),
    ],
)
def test_cfg_job_prints_a_recipe_that_gives_the_same_settings(tmp_path, monkeypatch, capsys, command, arguments):
    monkeypatch.chdir(tmp_path)
    assert main([command, *arguments, "--cfg", "job"]) == 0
    assert not list(tmp_path.iterdir())
    (tmp_path / "shown.yaml").write_text(shown := capsys.readouterr().out)
    assert main([command, "-c", "job", "recipe=shown.yaml", "--resolve"]) == 0
    assert capsys.readouterr().out == shown and len(yaml.safe_load(shown)) > 0


def test_a_sweep_splits_at_commas_outside_brackets_and_quotes():
    shared, jobs = sweep(["seed=range(0,2)", "a=[0,1],[2]", "b='x,y'", "c=010", "d=${oc.env:A,b}", "e=Ann's"])
    assert shared == ["b='x,y'", "c=010", "d=${oc.env:A,b}", "e=Ann's"]
    assert jobs == [[f"seed={seed}", f"a={a}"] for seed in (0, 1) for a in ("[0,1]", "[2]")]
    with pytest.raises(InputError, match="more than 1,000 jobs"):
        sweep(["seed=range(0,1000000000)"])


@pytest.mark.parametrize(("folder", "expected"), [("out", ["out/0", "out/1"]), ("s${seed}", ["s3", "s4"])])
def test_each_job_of_a_sweep_has_its_folder(tmp_path, monkeypatch, folder, expected):
    monkeypatch.chdir(tmp_path)
    assert main(["eval", "-m", "seed=3,4", f"run.dir={folder}", *SMALL]) == 0
    assert [yaml.safe_load((tmp_path / each / "config.yaml").read_text())["seed"] for each in expected] == [3, 4]


def test_a_sweep_is_checked_whole_before_it_starts(tmp_path, capsys):
    assert main(["eval", "--multirun", *SMALL, "eval.episodes=1,0", f"run.dir={tmp_path}"]) == 2
    assert "eval.episodes is 0" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_resumed_sweep_starts_the_jobs_that_it_never_reached(tmp_path):
    vla_rl.eval(*SMALL, "seed=3", f"run.dir={tmp_path / '0'}")
    played = (tmp_path / "0" / "episodes.jsonl").read_bytes()
    assert main(["eval", "-m", "seed=3,4", *SMALL, f"run.dir={tmp_path}", "run.resume=true"]) == 0
    assert (tmp_path / "0" / "episodes.jsonl").read_bytes() == played and (tmp_path / "1" / "summary.json").exists()

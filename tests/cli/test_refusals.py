import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from vla_rl.cli.main import main
from vla_rl_policies.mini.config import BASE


@pytest.fixture
def refused(tmp_path, monkeypatch, capsys):
    """Runs a command in `tmp_path`, expects one line and status 2 with no file touched, and returns the line."""
    monkeypatch.chdir(tmp_path)

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def run(*arguments):
        before = contents()
        assert main(arguments) == 2
        assert contents() == before
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "Did you mean 'train'?"),
        ("train algo.iteration=1", "Unknown key 'algo.iteration'"),
        ("eval algo.iterations=1", "Unknown key 'algo'"),
        ("train sim.suite=pickplace", "Did you mean 'pick_place'?"),
        ("train sim.tasks=[0,6]", "index from 0 to 5"),
        ("eval sim.tasks=put_the_red_cube_on_the_yelow_mat", "Did you mean 'put_the_red_cube_on_the_yellow_mat'?"),
        ("train device=cuda:99", "device=auto"),
        ("train policy.path=nowhere", "'nowhere' does not exist"),
        ("train policy.path=.", "not a checkpoint"),
        ("train policy.chunk=5", "at most the 4 actions"),
        ("train sim.image_size=48", "Set sim.image_size=64"),
        ("train run.dir=nowhere run.resume=true", "no `train` run to resume"),
        (f"train run.dir={'x' * 300}", "too long"),
        ("train policy.path=~nobody-here/x/y", "does not exist"),
        ("collect", "data.path"),
        ("train data.episodes_per_task=3", "no demonstrations"),
        ("sft data.path=nowhere", "vla-rl collect"),
    ],
)
def test_bad_input_gets_one_message(refused, arguments, message):
    assert message in refused(*arguments.split())


@pytest.mark.parametrize("arguments", ["train run.dir=mine", "eval run.dir=mine", "collect data.path=mine"])
def test_an_occupied_folder_is_left_alone(refused, arguments):
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("keep me")
    assert "is in use" in refused(*arguments.split())
    assert "is in use" in refused(*f"{arguments}/notes.txt".split())
    assert "cannot be made" in refused(*f"{arguments}/notes.txt/deeper".split())


@pytest.mark.parametrize(
    ("choice", "module", "extra"),
    [
        ("sim=libero", "libero", "libero"),
        ("policy=pi0_tiny", "lerobot", "lerobot"),
        ("logger=wandb", "wandb", "wandb"),
        ("logger=tensorboard", "tensorboard", "tensorboard"),
    ],
)
def test_a_missing_extra_is_named(refused, monkeypatch, choice, module, extra):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *a: None if name == module else find_spec(name, *a))
    assert f"needs the '{extra}' extra" in refused("train", choice)


def test_a_truncated_checkpoint_is_refused(refused):
    weights = Path(shutil.copytree(BASE / "mini", "policy")) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1000])
    assert "model.safetensors is missing, truncated or damaged" in refused("train", "policy.path=policy")


def test_mismatched_tensors_are_refused_by_name(refused):
    file = Path(shutil.copytree(BASE / "mini", "policy")) / "model.safetensors"
    weights = load_file(BASE / "mini" / "model.safetensors")
    weights["stray"] = weights.pop("head.outputs.bias")
    weights["action_mean"] = weights["action_mean"][:3]
    save_file(weights, file)
    line = refused("eval", "policy.path=policy")
    assert all(
        part in line for part in ("missing (head.outputs.bias)", "unused (stray)", "action_mean is [3], not [7]")
    )


def test_a_checkpoint_for_other_actions_or_of_another_kind_is_refused(refused):
    file = Path(shutil.copytree(BASE / "mini", "policy")) / "vla_rl.json"
    manifest = json.loads(file.read_text())
    manifest["conventions"]["action"]["mode"] = "absolute"
    file.write_text(json.dumps(manifest))
    assert "action mode is absolute for the policy and delta" in refused("train", "policy.path=policy")
    file.write_text(json.dumps(manifest | {"denoising_steps": 0}))
    assert "denoising_steps is 0" in refused("train", "policy.path=policy")
    file.write_text(json.dumps(manifest | {"kind": "pi0"}))
    assert "holds a pi0 policy, not mini" in refused("train", "policy=mini", "policy.path=policy")


@pytest.mark.parametrize("command", ["train", "eval", "collect", "sft"])
def test_each_script_is_its_command(command):
    script = [sys.executable, Path(__file__).parents[2] / "scripts" / f"{command}.py"]
    assert f"Example: vla-rl {command}" in subprocess.check_output([*script, "--help"], text=True)


def test_the_installed_command_exits_with_status_2_and_no_traceback():
    result = subprocess.run([Path(sys.executable).with_name("vla-rl"), "trian"], capture_output=True, text=True)
    assert result.returncode == 2 and result.stderr.startswith("Error: ") and result.stderr.count("\n") == 1

import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.torch import load_file

import vla_rl
from tests.data import layouts, script
from tests.toys import ARGUMENTS
from vla_rl.data.demonstration import Demonstration
from vla_rl.data.lerobot.writer import DatasetWriter, plain_conventions

TOY = ARGUMENTS[1:]


@pytest.fixture(scope="module")
def demonstrations(tmp_path_factory):
    """The toy policy's successes."""
    path = tmp_path_factory.mktemp("sft") / "data"
    return vla_rl.collect(*ARGUMENTS, "sim.goal=0.9", "data.episodes_per_task=20", f"data.path={path}")


def train(data, folder, *arguments):
    short = ("sft.steps=100", "sft.batch_size=16", "sft.learning_rate=0.05", "sft.weight_decay=0", "policy.mean=-1")
    vla_rl.sft(*TOY, *short, f"data.path={data}", f"run.dir={folder}", *arguments)
    return load_file(folder / "policy/toy.safetensors")["mean"]


@pytest.mark.parametrize("budget", ["2", "0.0000025"], ids=["cached", "streamed"])
@pytest.mark.slow
def test_sft_learns_the_demonstrated_mean_repeatably_and_leaves_the_source_alone(
    demonstrations, tmp_path, budget, capsys
):
    before, key = script.fingerprint(demonstrations), f"sft.host_cache_gib={budget}"
    first, again = (train(demonstrations, tmp_path / name, key) for name in "ab")
    assert ("streamed" in capsys.readouterr().out) == (budget != "2")
    actions = [action for each in script.read(demonstrations).episodes for action in each.actions.tolist()]
    means = [sum(column) / len(actions) for column in zip(*actions, strict=True)]
    assert first[0].tolist() == pytest.approx([*means, 0.0], abs=0.1) and first.equal(again)
    assert script.fingerprint(demonstrations) == before


def test_sft_imitates_neither_a_robots_failures_nor_its_last_observation(demonstrations, tmp_path, capsys):
    data = script.read(demonstrations)
    spec, shown = replace(data.spec, group="robot"), data.episodes[0]
    journal = DatasetWriter(tmp_path / "recorded", spec, plain_conventions(spec), video=False)
    for success in (True, False):
        seen, actions = shown.observations().take([0] * 6), np.full((5, spec.action.size), 0.5 if success else -0.5)
        journal.add(Demonstration.in_memory("", seen, actions, episode=shown.episode, success=success))
    assert train(tmp_path, tmp_path / "run")[0, :2].tolist() == pytest.approx([0.5, 0.5], abs=0.1)
    assert "5 examples" in capsys.readouterr().out


def test_a_list_takes_the_first_episodes_of_each_path(demonstrations, tmp_path):
    train([str(demonstrations)] * 2, tmp_path, "data.episodes_per_task=3", "sft.steps=1")
    assert json.loads((tmp_path / "summary.json").read_text())["demonstrations"] == 12


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("sft.micro_batch=0", "sft.micro_batch"),
        ("sft.token_spread=-1", "sft.token_spread"),
        ("data.path=[]", "data.path"),
        ("data.state_sizes=7", "data.state_sizes"),
        ("data.episodes_per_task=21", "has 20 episodes of"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(demonstrations, tmp_path, argument, message):
    with pytest.raises(vla_rl.InputError, match=message):
        train(demonstrations, tmp_path / "run", argument)
    assert not (tmp_path / "run").exists()


def test_a_policy_is_refused_data_whose_actions_mean_something_else(tmp_path):
    path = layouts.maniskill(tmp_path / "stack.h5")
    with pytest.raises(vla_rl.InputError, match=r"gripper_close is 1\.0 for the policy and -1\.0"):
        vla_rl.sft(f"data.path={path}", "data.instruction=stack", f"run.dir={tmp_path / 'run'}")

"""`eval` plays a saved policy where it was trained, and runs no code that its files name."""

import json
import shlex
import shutil
import sys

import pytest
import yaml

import vla_rl
from vla_rl.contracts import InputError

pytestmark = pytest.mark.slow
BRIEF = "eval.episodes=1", "eval.videos=0", "sim.workers=0", "sim.slots=2"
TASK = {"suite": "reach", "tasks": [1], "max_steps": 4, "randomise": ["camera"]}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    task = [f"sim.{key}={json.dumps(value)}" for key, value in TASK.items()]
    learning = "algo.iterations=1", "algo.episodes=2", "val.episodes=0"
    return vla_rl.train(*task, *BRIEF, *learning, f"run.dir={tmp_path_factory.mktemp('run')}").dir


def with_sim(policy, change):
    """`change` None: as a release that stored no settings wrote it."""
    values = json.loads((policy / "vla_rl_env.json").read_text())
    sim = values.pop("sim")
    (policy / "vla_rl_env.json").write_text(json.dumps(values | ({} if change is None else {"sim": sim | change})))
    return policy


def played(policy, folder, *arguments):
    vla_rl.eval(f"policy.path={policy}", *BRIEF, *arguments, f"run.dir={folder}")
    return json.loads((folder / "summary.json").read_text())["suites"]


@pytest.mark.parametrize("stored", ["with settings", "in its run", "with its spec alone"])
def test_a_saved_policy_is_evaluated_where_it_was_trained(run, tmp_path, stored):
    policy = shutil.copytree(run, tmp_path / "run") / "policy"
    policy = with_sim(policy if stored == "in its run" else policy.rename(tmp_path / "alone"), {})
    if stored != "with settings":
        with_sim(policy, None)
    assert played(policy, tmp_path / "eval") == json.loads((run / "summary.json").read_text())["suites"]


def test_other_keys_apply_on_top_and_a_named_suite_replaces_it_all(run, tmp_path, capsys):
    (shifted,) = played(run / "policy", tmp_path / "shifted", "sim.shift=language")
    assert (shifted["name"], shifted["shift"], shifted["tasks"][0]["max_steps"]) == ("reach", "language", 4)
    (named,) = played(run / "policy", tmp_path / "named", "sim.suite=reach")
    assert len(named["tasks"]) > 1 and named["tasks"][0]["max_steps"] == 10 and named["protocol"]["randomise"] == "none"
    assert "was trained in" not in capsys.readouterr().out
    played(run / "policy", tmp_path / "other", "sim.suite=stack", "sim.tasks=0", "sim.max_steps=2")
    assert "The policy was trained in tabletop/reach" in capsys.readouterr().out


@pytest.mark.parametrize(
    "change",
    [
        {"_target_": "planted.Config"},
        {"_target_": "vla_rl_sims.gymnasium.GymnasiumConfig", "suite": "planted:make"},
        {"_target_": "vla_rl_sims.isaac.IsaacConfig", "factory": "planted"},
        {"_target_": "vla_rl_sims.isaac.IsaacConfig", "overrides": {"scene.class_type": "planted:Scene"}},
        {"suite": "${oc.env:HOME}"},
    ],
)
def test_code_that_a_policys_file_names_is_not_imported(run, tmp_path, monkeypatch, change):
    (tmp_path / "planted.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    policy = with_sim(shutil.copytree(run / "policy", tmp_path / "downloaded"), change)
    with pytest.raises(InputError, match="code is imported only if you ask for it"):
        played(policy, tmp_path / "refused")
    assert played(policy, tmp_path / "named", "sim.suite=reach", "sim.max_steps=2") and "planted" not in sys.modules


def test_the_arguments_that_the_refusal_lists_give_the_training_environment(tmp_path):
    own = "sim._target_=tests.toy_sims.LineConfig", "sim.goal=0.75", "sim.instruction=no, go: right", "sim.tasks=[0]"
    learning = "policy=mini_blind", "algo.iterations=1", "algo.episodes=2", "val.episodes=0"
    trained = vla_rl.train(*own, *BRIEF, *learning, f"run.dir={tmp_path / 'run'}").dir
    with pytest.raises(InputError) as refusal:
        played(trained / "policy", tmp_path / "eval")
    played(trained / "policy", tmp_path / "eval", *shlex.split(str(refusal.value).partition("these arguments: ")[2]))
    ours, theirs = (yaml.safe_load((each / "config.yaml").read_text())["sim"] for each in (tmp_path / "eval", trained))
    assert ours == theirs

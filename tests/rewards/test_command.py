import json
import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import vla_rl
from tests.off_policy.toys import COUNTING, DARTS
from tests.rewards.made import picture
from tests.toys import ARGUMENTS
from vla_rl.algorithms.classifier import ClassifierTraining
from vla_rl.cli.main import main
from vla_rl.commands.classifier import ClassifierSettings
from vla_rl.config.settings import load_settings, to_values
from vla_rl.contracts import Observation
from vla_rl.evaluation.plans import evaluation_plan
from vla_rl.rewards.classifier import Classifier
from vla_rl.rewards.config import RewardConfig
from vla_rl.rewards.label_files import read_pictures
from vla_rl.rewards.labels import ClassifierConfig, split
from vla_rl.rollout.play import play
from vla_rl.rollout.recording import Expert
from vla_rl_sims.tabletop import TabletopConfig

CPU = torch.device("cpu")
SMALL = ("classifier.image_size=16", "classifier.steps=60", "classifier.batch_size=16", "device=cpu")
LAMPS = {"red": (200, 0, 0), "green": (0, 200, 0)}


def summary(run):
    return json.loads((run.dir / "summary.json").read_text())


@pytest.fixture
def lamps(tmp_path):
    """Two tasks of 8 episodes, each of two dark frames and one in the task's colour."""
    for task, colour in LAMPS.items():
        for episode in range(8):
            for name, shown in (("failure/{}/1", (0, 0, 0)), ("failure/{}/2", (9, 9, 9)), ("success/{}/3", colour)):
                picture(tmp_path / task / f"{name.format(episode)}.png", tuple(each + episode for each in shown))
        (tmp_path / task / "instruction.txt").write_text(f"light {task}")
    return [tmp_path / task for task in LAMPS]


def train(lamps, name, *arguments):
    paths = f"labels.path=[{lamps[0]},{lamps[1]}]"
    return vla_rl.classifier(paths, f"run.dir={lamps[0].parent / name}", *SMALL, *arguments)


def test_pictures_train_a_classifier_that_heeds_the_instruction_on_frames_of_any_size(lamps):
    run = train(lamps, "run")
    found = summary(run)
    assert found["parts"]["test"] == {"episodes": 4, "frames": 12, "successes": 4}
    counts = [(found[name]["count"], found[name]["of"]) for name in ("precision", "recall", "other_task_accepted")]
    assert counts == [(4, 4), (4, 4), (0, 4)]
    assert (run.rates["recall"].value, run.rates["other_task_accepted"].of) == (1.0, 4)
    assert Image.open(run.dir / "mistakes.png").format == "PNG"

    frames = np.array([np.full((30, 50, 3), colour, np.uint8) for colour in (*LAMPS.values(), (0, 0, 0))])
    stored = Classifier.load(str(run.dir), CPU)
    for task, verdicts in (("red", [True, False, False]), ("green", [False, True, False])):
        assert stored.verdicts(Observation({"scene": frames}, {}, (f"light {task}",) * 3)).tolist() == verdicts


def test_the_test_episodes_change_the_report_and_nothing_that_is_stored(lamps):
    first = train(lamps, "first")
    config = ClassifierConfig(image_size=16)
    for episode in split(read_pictures(lamps, config).episodes, config, seed=0)["test"]:
        task, name = Path(episode.name).parent, Path(episode.name).name
        picture(task / "success" / name / "3.png", (0, 0, 0))
        picture(task / "failure" / name / "1.png", LAMPS[task.name])
    second = train(lamps, "second")
    before, after = (Classifier.load(str(run.dir), CPU) for run in (first, second))
    torch.testing.assert_close(before.network.state_dict(), after.network.state_dict(), rtol=0, atol=0)
    assert before.threshold == after.threshold
    rates = [summary(second)[name]["value"] for name in ("precision", "recall", "false_positive_frames")]
    assert rates == [0.0, 0.0, 0.5]
    assert Image.open(second.dir / "mistakes.png").height > 2 * Image.open(first.dir / "mistakes.png").height


def test_a_policy_can_play_the_labelled_episodes(tmp_path):
    run = vla_rl.classifier(*ARGUMENTS, *SMALL, "policy.mean=0.5", "labels.episodes=60", f"run.dir={tmp_path}")
    found = summary(run)
    assert sum(part["episodes"] for part in found["parts"].values()) == 60
    assert found["rewarded_failures"]["of"] > 0 and found["recall"]["of"] > 0
    assert json.loads((tmp_path / "classifier/classifier.json").read_text())["inputs"]["state"] == {"x": 1}


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("sim.suite=insert", "sim.suite would have no effect"),
        ("classifier.cameras=wrist", "Unknown classifier.cameras entry 'wrist'"),
        ("classifier.state=eef_pos", "these labels have none"),
        ("classifier.batch_size=7", "must be even"),
        ("classifier.val=0.8", "classifier.val is 0.8"),
        ("labels.path=nowhere", "Cannot list nowhere"),
    ],
)
def test_refused_input_leaves_no_run(lamps, tmp_path, capsys, argument, message):
    assert main(["classifier", f"labels.path={lamps[0]}", f"run.dir={tmp_path / 'run'}", argument]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_the_manual_gives_every_key_with_its_default():
    page = (Path(__file__).parents[2] / "docs" / "classifier.md").read_text(encoding="utf-8")
    documented = {key: yaml.safe_load(text) for key, text in re.findall(r"^\| `(\w+\.\w+)` \| `(.*?)` \|", page, re.M)}
    values = to_values(load_settings(ClassifierSettings, []))
    sections = ("labels", "classifier")
    assert documented == {f"{section}.{key}": value for section in sections for key, value in values[section].items()}


@pytest.mark.slow
def test_a_classifier_from_the_experts_episodes_rewards_new_insertions(tmp_path):
    keys = ("sim.suite=insert", "sim.tasks=0", "sim.workers=0", "sim.image_size=32", "classifier.image_size=32")
    brief = (
        "labels.actor=expert",
        "labels.episodes=120",
        "labels.disturbed=0",
        "classifier.steps=300",
        "classifier.batch_size=32",
    )
    vla_rl.classifier(*keys, *brief, "device=cpu", f"run.dir={tmp_path}")
    with TabletopConfig(suite="insert", tasks=0, workers=0, image_size=32).open() as env:
        judged = RewardConfig(str(tmp_path)).with_detector(env, CPU)
        plan = evaluation_plan(env.spec, "test", 20)
        own, said = (play(each, plan, Expert(each, 0.5), seed=0) for each in (env, judged))
    timely = [a.success and b.success and a.steps - b.steps <= 1 for a, b in zip(own, said, strict=True)]
    assert sum(timely) > 10  # accepting every frame, or none, is never timely


def test_the_recipes_policy_plays_and_scarce_successes_are_noted(tmp_path):
    recipe = tmp_path / "line.yaml"
    sections = {"sim": {"_target_": "tests.toy_sims.LineConfig"}, "policy": {"_target_": "tests.toys.ToyConfig"}}
    recipe.write_text(yaml.safe_dump(sections))
    rare = "labels.episodes=90", "sim.goal=3.2"
    run = vla_rl.classifier(f"recipe={recipe}", *SMALL, *rare, f"run.dir={tmp_path / 'run'}")
    assert re.match(r"toy succeeded in only \d+ of 90 episodes\. ", summary(run)["caveats"][0])  # it has no expert


def test_the_expert_supplies_the_successes_that_a_policy_lacks(tmp_path):
    missing = COUNTING, "policy.speed=1", "labels.disturbed=0"  # beyond most dots
    found = summary(vla_rl.classifier(DARTS, *missing, *SMALL, "labels.episodes=40", f"run.dir={tmp_path}"))
    assert "0 of 40 episodes, so the scripted expert played 30 more" in found["caveats"][0]
    assert [sum(part[key] for part in found["parts"].values()) for key in ("episodes", "successes")] == [70, 30]


def test_a_policy_that_often_succeeds_is_scored_on_its_own_episodes_alone(tmp_path):
    central = COUNTING, "policy.speed=0", "labels.disturbed=0"  # it hits a third of the dots
    found = summary(vla_rl.classifier(DARTS, *central, *SMALL, "labels.episodes=80", f"run.dir={tmp_path}"))
    assert found["parts"]["test"]["episodes"] == pytest.approx(20, abs=1) and not found["caveats"]
    assert sum(part["successes"] for part in found["parts"].values()) == 60


@pytest.mark.parametrize("chosen", [(), ("labels.actor=expert",)], ids=["no policy fits", "chosen"])
def test_labels_from_the_expert_alone_come_with_a_caveat(tmp_path, chosen):
    run = vla_rl.classifier(DARTS, *chosen, *SMALL, "labels.episodes=40", f"run.dir={tmp_path}")
    assert summary(run)["caveats"][0].startswith("Only the scripted expert played")


@pytest.mark.parametrize("ending", ["SIGTERM", "crash"])
@pytest.mark.slow
def test_an_interrupted_fit_resumes_to_the_same_classifier(lamps, monkeypatch, ending):
    whole, step, taken = train(lamps, "whole", "classifier.steps=130"), ClassifierTraining.update, []

    def step_until_stopped(self, data, number):
        taken.append(number)
        if len(taken) == 110 and ending == "SIGTERM":  # after the first mining of hard failures
            os.kill(os.getpid(), signal.SIGTERM)
        if len(taken) == 110 and ending == "crash":  # before any checkpoint, and with no chance to write one
            raise KeyboardInterrupt
        return step(self, data, number)

    monkeypatch.setattr(ClassifierTraining, "update", step_until_stopped)
    with pytest.raises(KeyboardInterrupt):
        train(lamps, "stopped", "classifier.steps=130")
    resumed = vla_rl.classifier("run.resume=true", f"run.dir={lamps[0].parent / 'stopped'}")
    assert taken[110] == (110 if ending == "SIGTERM" else 0)
    ours, theirs = (Classifier.load(str(run.dir), CPU).network.state_dict() for run in (resumed, whole))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert vla_rl.classifier("run.resume=true", f"run.dir={resumed.dir}") == resumed and resumed.rates == whole.rates

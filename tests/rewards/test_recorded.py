import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import vla_rl
from tests.data import layouts, script
from tests.toys import ARGUMENTS
from vla_rl.contracts import Episode, InputError, Observation
from vla_rl.data.demonstration import Demonstration
from vla_rl.data.lerobot.writer import DatasetWriter, plain_conventions
from vla_rl.rewards.classifier import Classifier
from vla_rl.rewards.config import RewardConfig
from vla_rl.rewards.label_files import read_labels
from vla_rl.rewards.labels import ClassifierConfig, LabelsConfig

SPEC = replace(script.spec("robot"), tasks=script.spec().tasks[:1], cameras={"scene": (24, 32)}, state={"x": 1})
ROWS = 14


def lamp(lit, rng):
    frames = rng.integers(80, size=(len(lit), 24, 32, 3), dtype=np.uint8)
    frames[np.array(lit), 4:16, 4:16, 1] = 255
    return Observation({"scene": frames}, {"x": np.arange(len(lit))[:, None] / 1.0}, (script.TEXTS[0],) * len(lit))


def recording(root, successes, split="train"):
    """In a success the lamp is lit for 0.3 s, which is 6 frames, before the key is pressed. `x` is the time."""
    journal, rng = DatasetWriter(root, SPEC, plain_conventions(SPEC), video=False), np.random.default_rng(0)
    for number, success in enumerate(successes):
        seen = lamp(success & (np.arange(ROWS) >= ROWS - 7), rng)
        facts = {"episode": Episode("script", 0, split, number), "intervened": np.arange(ROWS - 1) >= 10}
        journal.add(Demonstration.in_memory("", seen, np.zeros((ROWS - 1, 7)), success=success, **facts))
    return root


def read(*paths, **keys):
    return read_labels(LabelsConfig(path=[str(path) for path in paths], **keys), ClassifierConfig(image_size=16))


@pytest.mark.parametrize(("reaction_s", "failures"), [(0.0, 13), (0.35, 6), (0.5, 3), (9.0, 0)])
def test_a_success_is_its_last_frame_and_those_just_before_are_left_out(tmp_path, reaction_s, failures):
    labels = read(recording(tmp_path / "a", [True]), recording(tmp_path / "b", [False]), reaction_s=reaction_s)
    solved, failed = labels.episodes
    assert solved.frames.state["x"].ravel().tolist() == [*range(failures), 13]
    assert solved.success.tolist() == [False] * failures + [True] and failed.success.tolist() == [False] * ROWS
    assert labels.inputs.state == {"x": 1} and bool(labels.notes) == bool(reaction_s)


@pytest.mark.slow
def test_a_recording_trains_a_classifier_that_separates_new_frames_and_loads_as_a_reward(tmp_path):
    recording(tmp_path / "run/recorded", [True, True, False] * 5)
    small = ("classifier.image_size=16", "classifier.steps=60", "classifier.batch_size=16", "classifier.state=[]")
    run = vla_rl.classifier(f"labels.path={tmp_path / 'run'}", f"run.dir={tmp_path / 'judge'}", "device=cpu", *small)
    summary = json.loads((run.dir / "summary.json").read_text())
    assert summary["precision"]["value"] == summary["recall"]["value"] == 1
    RewardConfig(path=str(run.dir)).check(SPEC)
    lit = [True, False] * 10
    judge = Classifier.load(str(run.dir), torch.device("cpu"))
    assert judge.verdicts(lamp(lit, np.random.default_rng(1))).tolist() == lit


def test_labels_can_be_chosen_by_outcome_and_by_who_acted(tmp_path):
    recording(tmp_path, [True, False])
    assert [each.success.any() for each in read(tmp_path, failures=False).episodes] == [True]
    by_person, by_policy = (read(tmp_path, acted_by=who, reaction_s=0).episodes[0] for who in ("person", "policy"))
    assert by_person.frames.state["x"].ravel().tolist() == [11, 12, 13] and by_person.success.tolist() == [0, 0, 1]
    assert by_policy.frames.state["x"].ravel().tolist() == list(range(11)) and not by_policy.success.any()


def test_a_training_runs_test_episodes_are_left_out_and_a_deployments_are_used(tmp_path):
    recording(tmp_path / "run/recorded", [True])
    recording(tmp_path / "run/recorded-held-out", [True, False], "test")
    recording(tmp_path / "deployed/recorded", [True, False], "test")
    assert len(read(tmp_path / "run").episodes) == 1 and len(read(tmp_path / "run", split="all").episodes) == 3
    assert len(read(tmp_path / "run", tmp_path / "deployed/recorded").episodes) == 3


def test_a_simulators_recording_labels_every_frame_since_nobody_reacts_late(tmp_path):
    simulated = vla_rl.collect(*ARGUMENTS, "sim.goal=0.9", "data.episodes_per_task=1", f"data.path={tmp_path / 'sim'}")
    for each in read(simulated).episodes:
        assert each.success.tolist() == (each.frames.state["x"][:, 0] > 0.9).tolist() and each.success[-1]
        assert each.frames.images["scene"][:, 0, 0, 0].tolist() == list(range(len(each.success)))
    with pytest.raises(InputError, match="reaction_s would have no effect"):
        read(simulated, reaction_s=0.1)


def test_datasets_without_last_observations_and_mixed_or_repeated_paths_are_refused(tmp_path):
    ours = recording(tmp_path / "run/recorded", [True])
    for paths, message in (
        ([layouts.lerobot_v2(tmp_path / "foreign", video=False)], "does not hold the last observation"),
        ([ours, tmp_path], "only recordings"),
        ([ours, ours.parent], "twice"),
    ):
        with pytest.raises(InputError, match=message):
            read(*paths)

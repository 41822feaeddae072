"""Whether evaluated start states were met in training, along a checkpoint's whole descent."""

import json
import shutil
from dataclasses import replace

import pytest

import vla_rl
from tests.toy_sims import LineConfig
from vla_rl.evaluation.plans import evaluation_plan, training_plan
from vla_rl.policy.start_states import UNKNOWN, SeenStartStates

SPEC = LineConfig().spec()
BORROWING = replace(SPEC, protocol={"train_states": "official test states"})
UNSEEDED = replace(SPEC, protocol={"start_states": "not seeded"})


def trained(spec):
    return SeenStartStates.of(spec, training_plan(spec, 0, range(1)))  # on task 0


@pytest.mark.parametrize(
    ("exposure", "spec", "split", "expected"),
    [
        (trained(SPEC), SPEC, "test", "none"),
        (trained(SPEC), SPEC, "train", "none"),  # RL takes other indices than an evaluation does
        (trained(BORROWING), SPEC, "test", "some"),
        (trained(BORROWING), SPEC, "val", "none"),
        (trained(BORROWING), BORROWING, "train", "some"),
        (trained(BORROWING), replace(SPEC, tasks=SPEC.tasks[1:]), "test", "none"),
        (trained(BORROWING), replace(SPEC, suite="another"), "test", "none"),
        (trained(SPEC) | UNKNOWN, SPEC, "test", "unknown"),
        (trained(BORROWING) | UNKNOWN, SPEC, "test", "some"),
        (SeenStartStates.of(SPEC, [None]), SPEC, "test", "unknown"),
        (trained(SPEC), UNSEEDED, "test", "unknown"),
        (trained(SPEC), replace(SPEC, group="robot"), "test", "unknown"),
    ],
)
def test_the_verdict(exposure, spec, split, expected):
    found, caveats = exposure.overlap([(spec, evaluation_plan(spec, split, 5))])
    assert found == expected and len(caveats) == (expected != "none")


@pytest.mark.slow
def test_a_checkpoint_carries_its_start_states_through_sft_training_and_export(tmp_path):
    sim = "sim.suite=reach", "sim.tasks=0", "sim.workers=0", "sim.slots=2"
    brief = *sim, "sim.max_steps=4", "eval.episodes=1", "eval.videos=0", "device=cpu"
    data = vla_rl.collect(*sim, f"data.path={tmp_path / 'data'}", "data.episodes_per_task=1")
    tuned = vla_rl.sft(f"data.path={data}", "sft.steps=1", "device=cpu", f"run.dir={tmp_path / 'sft'}").dir
    learning = "algo.iterations=1", "algo.episodes=4", "val.episodes=1", f"policy.path={tuned / 'policy'}"
    run = vla_rl.train(*brief, *learning, f"run.dir={tmp_path / 'train'}").dir
    exported = vla_rl.export(f"policy.path={run / 'policy'}", f"run.dir={tmp_path / 'export'}")
    foreign = shutil.copytree(exported, tmp_path / "foreign", ignore=shutil.ignore_patterns("vla_rl_env.json"))

    def scored(policy, split):
        folder = tmp_path / f"{policy.name}-{split}"
        vla_rl.eval(*brief, f"policy.path={policy}", f"eval.split={split}", f"run.dir={folder}")
        return json.loads((folder / "summary.json").read_text())

    found = {split: scored(exported, split) for split in ("train", "val", "test")} | {"": scored(foreign, "test")}
    assert [each["overlap"] for each in found.values()] == ["some", "some", "none", "unknown"]
    assert "(val of reach)" in found["val"]["caveats"][0] and not found["test"]["caveats"]
    own = json.loads((run / "summary.json").read_text())
    assert own["overlap"] == "none" and own["policy"]["hash"] == found["test"]["policy"]["hash"]

"""Files that the first release wrote still open, act and resume as they did with it. `make.py` made them."""

import json
import re
import tarfile
from pathlib import Path

import pytest

import vla_rl
from tests.stored import readings
from vla_rl.config.recipes import read_stored
from vla_rl.config.settings import load_settings
from vla_rl.training.settings import TrainSettings

HERE = Path(__file__).parent
LEROBOT, OPENVLA = [pytest.mark.lerobot, pytest.mark.slow], [pytest.mark.openvla, pytest.mark.slow]


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """What the release read. The working folder holds a fresh copy of its files."""
    with tarfile.open(HERE / "b542c8a.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(HERE)
    return json.loads(Path("expected.json").read_text())


def assert_holds(found, expected, tolerance=1e-4, place=""):
    """`found` may have further keys. The tolerance allows for the rounding of other processors."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in found, f"{place}/{key}"
            assert_holds(found[key], value, tolerance, f"{place}/{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), place
        for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            assert_holds(ours, theirs, tolerance, f"{place}/{index}")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=10 * tolerance, abs=tolerance), place
    else:
        assert found == expected, place


@pytest.mark.parametrize(
    "path",
    [
        *(f"{run}/policy" for run in ("sft", "ppo_finished", "ppo_stopped", "residual_stopped", "dsrl", "rlpd")),
        *(pytest.param(name, marks=LEROBOT) for name in ("pi0", "pi05", "smolvla", "diffusion")),
        *(pytest.param(name, marks=OPENVLA) for name in ("openvla", "openvla_oft_l1")),
    ],
)
def test_a_policy_gives_the_same_actions(expected, path):
    assert_holds(readings.actions(path), expected["actions"][path])


@pytest.mark.parametrize("run", ["box_stopped", "box_residual"])
def test_a_gymnasium_environment_receives_the_same_actions_in_its_own_units(expected, run):
    assert_holds(readings.received(f"{run}/policy", "eval"), expected["received"][run])


def with_targets(*runs):
    """As they would be with `sim.action.mode=absolute`, which changed nothing of what the release sent."""
    for run in runs:
        for file in Path(run).rglob("*.json"):
            file.write_text(re.sub(r'"mode": "\w+"', '"mode": "absolute"', file.read_text()))
        config = Path(run, "config.yaml")
        config.write_text(config.read_text().replace("action: {}", "action: {mode: absolute}"))


@pytest.mark.parametrize("run", ["box_stopped", "box_residual"])
def test_absolute_targets_are_still_stretched_over_the_box(expected, run, monkeypatch):
    with_targets(run)
    monkeypatch.setattr(readings, "SLIDE", (*readings.SLIDE, "sim.action.mode=absolute"))
    assert_holds(readings.received(f"{run}/policy", "eval"), expected["received"][run])


@pytest.mark.slow
def test_a_run_with_absolute_targets_resumes(expected, monkeypatch):
    with_targets("box_stopped", "box_residual")
    monkeypatch.setattr("vla_rl.training.checkpoints.same_hash", lambda stored, now: True)  # the mode counts in it
    assert "absolute" in Path("box_residual/config.yaml").read_text()
    found = readings.resumed("train", "box_residual", "policy.path=box_stopped/policy", "algo.iterations=3")
    assert_holds(found, expected["resumed"]["box_residual"], 1e-3)


def test_stored_settings_lack_the_state_that_their_networks_never_read(expected):
    stored = read_stored(Path("rlpd/config.yaml"))
    stored["policy"]["_target_"] = "vla_rl_policies.mini.MiniBlindConfig"
    settings = load_settings(TrainSettings, [], stored)
    assert not settings.algo.task_state and not settings.policy.task_state


def test_a_classifier_gives_the_same_scores(expected):
    assert_holds(readings.scores("classifier", "dataset"), expected["scores"])


def test_a_dataset_holds_the_same_episodes(expected):
    assert_holds(readings.demonstrations("dataset"), expected["demonstrations"], 1e-7)


@pytest.mark.parametrize("run", ["residual_stopped", "dsrl", "rlpd"])
def test_a_replay_holds_the_same_episodes(expected, run):
    assert_holds(readings.replay(f"{run}/replay"), expected["replay"][run])


SFT, LONGER = "policy.path=sft/policy", "algo.iterations=3"
RESUMED = {  # the paths are given as for any run that has been moved
    "eval_stopped": ("eval", SFT),
    "ppo_stopped": ("train", SFT),
    "ppo_finished": ("train", SFT, LONGER),
    "residual_stopped": ("train", SFT, "reward.path=classifier", "data.path=dataset"),
    "dsrl": ("train", SFT, LONGER),
    "rlpd": ("train", "data.path=dataset", LONGER),
    "box_stopped": ("train", "policy.path=box_untrained"),
    "box_residual": ("train", "policy.path=box_stopped/policy", LONGER),
    "pi0_stopped": ("train", "policy.path=pi0"),
}


@pytest.mark.slow
@pytest.mark.parametrize("run", [pytest.param(run, marks=LEROBOT if "pi0" in run else ()) for run in RESUMED])
def test_a_run_resumes_to_the_same_metrics_and_episodes(expected, run):
    command, *arguments = RESUMED[run]
    for row in expected["resumed"][run]["metrics"]:
        row.pop("blocks", None)  # an update has none
        row.pop("explained_variance", None)  # with no reward it is a ratio of rounding errors
    assert_holds(readings.resumed(command, run, *arguments), expected["resumed"][run], 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("policy", "data"), [("sft/policy", "dataset"), ("box_stopped/policy", "box_dataset")])
def test_a_policy_learns_further_from_a_dataset(expected, policy, data):
    vla_rl.sft(f"policy.path={policy}", f"data.path={data}", "sft.steps=2", "sft.batch_size=4", "run.dir=further")
    assert readings.actions("further/policy") != readings.actions(policy)


def test_an_old_run_can_be_compared_with_a_new_one(expected):
    sim = ("sim.suite=reach", "sim.tasks=0", "sim.image_size=32", "sim.max_steps=20", "sim.workers=0", "sim.slots=4")
    vla_rl.eval(*sim, "policy.path=ppo_finished/policy", "eval.episodes=4", "eval.videos=0", "run.dir=new")
    (difference,) = vla_rl.compare("runs=[ppo_finished,new]", "run.dir=compared").differences
    assert (difference.gained, difference.lost) == (0, 0)

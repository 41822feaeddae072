"""From nothing to a corrected policy, on the virtual Franka in real time."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import vla_rl
from vla_rl.data.config import DataConfig
from vla_rl.data.reading import read_demonstrations
from vla_rl_sims.tabletop.world import TabletopWorld

PATIENT = [f"robot.safety.{name}_timeout=5" for name in ("state", "frame", "policy", "tick")]
REACH = "robot.suite=reach", "robot.tasks=0", "robot.max_steps=40", *PATIENT


def recorded(path):
    return read_demonstrations(DataConfig(str(path), split="all")).episodes


def miss(shown):
    """The metres from the tool's last position to its goal."""
    world = TabletopWorld("reach", 64)
    world.reset(shown.episode)
    return np.linalg.norm(shown.final_low_dim.state["eef_pos"][0] - world.landmarks()[1, :3])


@pytest.mark.slow
@pytest.mark.ros1
def test_teleoperate_then_sft_then_deploy_then_residual_rl(tmp_path):
    robot = "robot=virtual_ros1", *REACH
    data = vla_rl.collect(*robot, f"data.path={tmp_path / 'shown'}", "data.episodes_per_task=2")
    vla_rl.collect(*robot, f"data.path={data}", "data.episodes_per_task=5")  # a second sitting
    shown = [each for each in recorded(data) if each.success]
    assert len({each.episode for each in shown}) == len(shown) == 5
    assert all(each.final_low_dim.state["eef_pos"][0, 2] < 0.12 for each in shown)  # the goal is 9 cm up

    tuned = vla_rl.sft(f"data.path={data}", "sft.steps=300", f"run.dir={tmp_path / 'sft'}")
    policy = f"policy.path={tuned.dir / 'policy'}"
    deployed = vla_rl.deploy(*robot, policy, "eval.episodes=5", f"run.dir={tmp_path / 'deployed'}")
    # Whether five demonstrations reach the task's 12 mm depends on the machine's timing.
    assert np.median([miss(each) for each in recorded(deployed.dir / "recorded")]) < 0.025
    assert "<video" in (deployed.dir / "report.html").read_text()
    assert np.mean([each.success for each in recorded(deployed.dir / "recorded")]) == deployed.eval.success

    quick = "algo.iterations=2", "algo.episodes=3", "algo.warmup_actions=10", "algo.critic_only_updates=10"
    quick += "algo.learner_timeout_s=30", "eval.episodes=2", f"data.path={data}"
    quick += "algo.base_episodes=0", "algo.critic_skill=null"  # so the actor learns at once
    trained = vla_rl.train(*robot, policy, *quick, f"run.dir={tmp_path / 'residual'}")
    weights = load_file(trained.dir / "policy" / "actor.safetensors")
    assert json.loads((trained.dir / "policy" / "vla_rl.json").read_text())["algorithm"] == "residual"
    assert weights["trained"] and trained.after.episodes == 2
    episodes = recorded(trained.dir)
    assert len(episodes) == 2 + 6 + 2
    assert sum(len(each) for each in episodes if each.episode.split == "train") == trained.env_steps


@pytest.mark.slow
def test_rlpd_and_a_classifier_learn_from_teleoperation_without_ros(tmp_path):
    robot = "robot=virtual", *REACH
    data = vla_rl.collect(*robot, f"data.path={tmp_path / 'shown'}", "data.episodes_per_task=4")
    judge = vla_rl.classifier(
        f"labels.path={data}", "labels.reaction_s=0.2", "classifier.steps=40", f"run.dir={tmp_path / 'judge'}"
    )
    quick = "algo.iterations=1", "algo.episodes=1", "algo.warmup_actions=0", "algo.batch_size=8", "eval.episodes=1"
    quick += "algo.learner_timeout_s=30", "robot.max_steps=10", f"reward.path={judge.dir}", "reward.threshold=0.999"
    trained = vla_rl.train(*robot, "algo=rlpd", f"data.path={data}", *quick, f"run.dir={tmp_path / 'rlpd'}")
    assert load_file(trained.dir / "policy" / "actor.safetensors")["trained"]
    assert [each.episode.split for each in recorded(trained.dir)] == ["train", "test", "test"]
    (explored,) = recorded(trained.dir / "recorded")  # which is all that LeRobot sees there
    assert (explored.actor, explored.version) == ("policy", 0) and recorded(data)[0].actor == "person"
    assert [each.episode for each in read_demonstrations(DataConfig(str(trained.dir))).episodes] == [explored.episode]


@pytest.mark.slow
def test_ogpo_trains_on_the_arm_from_teleoperation_and_its_critics_choose_in_a_deployment(tmp_path):
    robot = "robot=virtual", *REACH, "robot.scene.clock=simulated"
    data = vla_rl.collect(*robot, f"data.path={tmp_path / 'shown'}", "data.episodes_per_task=1")
    quick = "algo.iterations=2", "algo.episodes=1", "algo.warmup_actions=0", "algo.critic_only_updates=10"
    quick += "algo.minibatch=8", "robot.max_steps=10", "eval.episodes=1", f"data.path={data}"
    trained = vla_rl.train(*robot, "algo=ogpo", *quick, f"run.dir={tmp_path / 'run'}")
    metrics = [json.loads(line) for line in (trained.dir / "metrics.jsonl").read_text().splitlines()]
    assert all(row["grad_norm"] > 0 and row["window_steps"] > row["replay_steps"] for row in metrics)
    chosen = f"policy.path={trained.dir / 'policy'}", "policy.best_of=4", "robot.max_steps=10", "eval.episodes=1"
    deployed = vla_rl.deploy(*robot, *chosen, f"run.dir={tmp_path / 'deployed'}")
    assert deployed.eval.episodes == 1 and "best of 4" in (deployed.dir / "report.html").read_text()

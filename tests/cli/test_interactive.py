import json
from dataclasses import dataclass

import numpy as np
import pytest

import vla_rl
from tests.cli.eval_toys import PaidLineConfig
from tests.rewards.dense import DistanceConfig
from tests.serving.served import served
from tests.toy_sims import ACTION, LineConfig, LinesConfig
from tests.toys import ToyConfig
from vla_rl import InputError
from vla_rl.contracts import Camera, Conventions
from vla_rl.policy import Agent, PolicyConfig
from vla_rl.serving import Client

ACTED = []  # every chunk of a `Remembering`


class Remembering(Agent):
    """Its actions depend on its history, its noise, its memory and a state field that it does not declare."""

    label, chunk, history = "remembering", 2, 3
    conventions = Conventions(ACTION, {"scene": Camera("scene")}, state=())

    def act(self, observation, memories):
        (memory,) = memories
        memory.kept[self] = memory.kept.get(self, 0) + 1
        counts = [each.images["scene"][0, 0, 0, 0] for each in (*observation.earlier, observation)]
        shift = 0.01 * np.dot(counts, [1, 2, 4]) + 0.1 * memory.kept[self] + 0.1 * observation.state["x"][0, 0]
        ACTED.append(memory.rng.uniform(-0.5, 0.5, (1, 2, 2)) + shift)
        return ACTED[-1]

    def save(self, folder):
        raise NotImplementedError


@dataclass
class RememberingConfig(PolicyConfig):
    def load(self, spec, device):
        return Remembering()


def play(env, policy, **episode):
    observation, info = env.reset(**episode)
    terminated, truncated, total = False, False, 0.0
    while not (terminated or truncated):
        observation, reward, terminated, truncated, info = env.step(policy.infer(observation)["actions"])
        total += reward
    return info | {"return": total}


def assert_plays_as_in_eval(policy, folder, *arguments):
    vla_rl.eval(*policy.arguments, *arguments, "sim.slots=1", eval={"episodes": 3, "videos": 0}, run={"dir": folder})
    rows = [json.loads(line) for line in (folder / "episodes.jsonl").read_text().splitlines()]
    with vla_rl.make_env(policy) as env:
        played = [play(env, policy, task=row["task"], index=row["index"]) for row in rows]
    assert [(each["success"], each["steps"]) for each in played] == [(row["success"], row["steps"]) for row in rows]


@pytest.mark.parametrize(
    "sim", [LineConfig, (LineConfig, {"workers": 1}), (LinesConfig, {"tensors": True})], ids=["here", "worker", "batch"]
)
def test_a_policy_with_history_noise_and_memory_takes_the_very_actions_of_eval(sim, tmp_path):
    ACTED.clear()
    assert_plays_as_in_eval(vla_rl.load_policy(policy=RememberingConfig, sim=sim, seed=3), tmp_path / "run")
    np.testing.assert_array_equal(*np.split(np.array(ACTED), 2))


@pytest.mark.slow
def test_a_residual_loads_by_its_path_alone_and_plays_as_in_eval(tmp_path):
    small = {"eval": {"episodes": 1, "videos": 0}, "val": {"episodes": 0}, "run": {"dir": tmp_path / "run"}}
    sim = {"suite": "reach", "tasks": 1, "workers": 0}
    run = vla_rl.train(algo=("residual", {"iterations": 1, "episodes": 1}), sim=sim, **small)
    policy = vla_rl.load_policy(run.dir / "policy")
    assert (policy.spec.suite, [task.index for task in policy.spec.tasks]) == ("reach", [1])
    assert_plays_as_in_eval(policy, tmp_path / "eval")


def test_a_policy_of_your_own_simulator_loads_without_importing_it(tmp_path):
    small = {"eval": {"episodes": 1, "videos": 0}, "val": {"episodes": 0}, "run": {"dir": tmp_path / "run"}}
    run = vla_rl.train(sim=LineConfig, policy=ToyConfig, algo={"iterations": 1, "episodes": 2}, **small)
    policy = vla_rl.load_policy(run.dir / "policy", policy=ToyConfig)
    assert policy.spec.simulator == "line"
    with pytest.raises(InputError, match="code is imported only if you ask"):
        vla_rl.make_env(policy)
    with vla_rl.make_env(policy, sim=LineConfig) as env:
        assert play(env, policy)["steps"] > 0


def test_a_served_policy_takes_the_same_observations():
    policy = vla_rl.load_policy(policy=ToyConfig, sim=LineConfig)
    with vla_rl.make_env(policy) as env, served(policy.agent, policy.spec) as url:
        observation, client = env.reset()[0], Client(url, 10)
        client.send(observation)
        np.testing.assert_array_equal(client.receive()["actions"], ACTION.clip(policy.infer(observation)["actions"]))
        client.close()


def test_resets_go_through_the_start_states_and_a_step_may_be_one_action():
    with vla_rl.make_env(sim=(LineConfig, {"slots": 3})) as env:
        indices = [env.reset(**each)[1]["episode"].index for each in ({}, {}, {"task": 1}, {"index": 7}, {})]
        assert indices == [0, 1, 0, 7, 8] and env.batched.slots == 3
        before = env.reset()[0]["state/x"]
        observation, _, _, _, info = env.step([1, 0])
        assert observation["state/x"] == pytest.approx(before + 1) and info["steps"] == 1
        _, reward, terminated, truncated, info = env.step(np.ones((5, 2)))
        assert (reward, terminated, truncated, info["steps"], info["success"]) == (1, True, False, 3, True)
        with pytest.raises(InputError, match="Call `reset` first"):
            env.step([1, 0])


@pytest.mark.parametrize(("reward", "expected"), [("success", 0.0), ("env", 1.0), (DistanceConfig, 0.25)])
def test_the_reward_is_the_one_that_training_would_use(reward, expected):
    with vla_rl.make_env(sim=PaidLineConfig, reward=reward) as env:
        env.reset()
        assert env.step([[0.125, 0]] * 2)[1] == pytest.approx(expected)


def test_mistakes_are_refused_with_their_remedy():
    policy = vla_rl.load_policy(policy=RememberingConfig, sim=LineConfig)
    with pytest.raises(InputError, match=r"other instructions\. Give these `sim` settings to `load_policy`"):
        vla_rl.make_env(policy, sim={"instruction": "go left"})
    with pytest.raises(InputError, match="since the policy is loaded"):
        vla_rl.make_env(policy, policy={"chunk": 1})
    with pytest.raises(InputError, match="chooses its own actions"):
        vla_rl.load_policy(policy=RememberingConfig, sim=LineConfig, sampler="gaussian")
    with vla_rl.make_env(sim=LineConfig) as env:
        for episode, message in (({"task": 5}, "task"), ({"split": "x"}, "split"), ({"index": 500}, "below 500")):
            with pytest.raises(InputError, match=message):
                env.reset(**episode)
        with pytest.raises(InputError, match="lacks the history axis"):
            policy.infer(env.reset()[0])
        for actions in ({"actions": [0, 0]}, [0, 0, 0], np.zeros((0, 2))):
            with pytest.raises(InputError, match=r"\[C, 2\]"):
                env.step(actions)

import numpy as np
import pytest
import torch

import vla_rl
from tests.toys import GaussianFlow
from vla_rl.algorithms.flow_matching import Examples, SFTConfig, encode_examples, fit
from vla_rl.contracts import Episode, Observation
from vla_rl.data.demonstrations import Demonstration, read_demonstrations
from vla_rl_sims.tabletop import TabletopConfig


def collect(folder, *arguments):
    return vla_rl.collect(
        "sim.workers=0", "sim.tasks=[1,2]", "data.episodes_per_task=2", f"data.path={folder}", *arguments
    )


def test_replaying_the_actions_reproduces_the_observation_before_each_and_succeeds(tmp_path):
    spec, demonstrations = read_demonstrations(collect(tmp_path / "data", "expert.imperfection=1"))
    assert [(each.episode.task, each.episode.split) for each in demonstrations] == [(1, "train")] * 2 + [
        (2, "train")
    ] * 2
    with TabletopConfig(workers=0, tasks=[1, 2]).open() as env:
        assert spec == env.spec
        for each in demonstrations:
            seen = env.reset([0], [each.episode])
            for time, action in enumerate(each.actions):
                assert np.array_equal(seen.images["wrist"][0], each.observation.images["wrist"][time])
                assert np.array_equal(seen.state["eef_pos"][0], each.observation.state["eef_pos"][time])
                step = env.step([0], action[None, None])
                seen = step.observation
            assert step.success[0]


def test_an_expert_that_cannot_succeed_stops_and_writes_nothing(tmp_path):
    with pytest.raises(vla_rl.RunError, match="0 times in 40 attempts"):
        collect(tmp_path / "data", "sim.max_steps=2")
    assert not (tmp_path / "data").exists()


def test_too_few_or_damaged_episodes_are_refused_by_name(tmp_path):
    folder = collect(tmp_path / "data", "sim.suite=reach")
    assert len(read_demonstrations(folder, per_task=1)[1]) == 2
    with pytest.raises(vla_rl.InputError, match="has 2 episodes of 'move_above_the_green_cube'"):
        read_demonstrations(folder, per_task=3)
    (folder / "episode_000003.safetensors").write_bytes(b"")
    with pytest.raises(vla_rl.InputError, match="episode_000003"):
        read_demonstrations(folder)


def test_an_example_holds_the_actions_that_follow_its_observation():
    times = np.arange(20.0, dtype=np.float32)[:, None]
    shown = Demonstration(Episode("line", 0, "train", 0), Observation({}, {"x": times}, ("",) * 20), times.repeat(2, 1))
    examples = encode_examples(GaussianFlow(), [shown, shown])
    assert examples.context.x[:, 0].tolist() == [*range(20)] * 2
    assert examples.actions[[5, 18, 20], :, 0].tolist() == [[5, 6, 7], [18, 19, 19], [0, 1, 2]]
    assert examples.demonstrated[[5, 18]].tolist() == [[True] * 3, [True, True, False]]


def test_flow_matching_recovers_the_mean_of_the_demonstrated_actions():
    actions = 0.8 + 0.5 * torch.randn(4000, 3, 3, generator=torch.Generator().manual_seed(0))
    demonstrated = torch.ones(4000, 3, dtype=torch.bool)
    actions[:2000, 2], demonstrated[:2000, 2] = -9.0, False
    policy = GaussianFlow(mean=0.0)
    context = policy.encode(Observation({}, {"x": np.zeros((4000, 1))}, ("",) * 4000))
    list(fit(policy, Examples(context, actions, demonstrated), SFTConfig(300, 256, 0.03, 0.0), seed=0))
    assert policy.mean.flatten().tolist() == pytest.approx([0.8] * 9, abs=0.05)

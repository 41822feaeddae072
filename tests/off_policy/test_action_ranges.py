"""Residual RL and RLPD where actions do not run from -1 to 1."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from tests.off_policy.test_acting import executed, explored
from tests.off_policy.toys import UNGUARDED, CountingConfig, start
from tests.toy_sims import LineConfig
from vla_rl.algorithms import ResidualConfig
from vla_rl.algorithms.off_policy import demonstrations
from vla_rl.algorithms.off_policy.agent import AgentSpec, InputSpec, own_conventions
from vla_rl.algorithms.off_policy.residual import gains
from vla_rl.algorithms.off_policy.residual_guard import bounds_for
from vla_rl.algorithms.off_policy.rlpd import RLPDAgent
from vla_rl.contracts import ActionPart, ActionSpec, InputError, Observation
from vla_rl.data.config import DataConfig
from vla_rl.data.demonstration import Demonstration
from vla_rl.data.reading import Demonstrations

TARGETS = ActionSpec(2, "other", mode="absolute")
PIXELS = replace(TARGETS, low=0, high=512)


@dataclass
class OtherLine(LineConfig):
    action: ActionSpec = PIXELS
    goal: float = 1e6

    def describe(self):
        return replace(super().describe(), action=self.action)


def standalone(spec, range_scale):
    agent = RLPDAgent(AgentSpec(own_conventions(spec), InputSpec.own(spec, 8), 16, {}), None)
    agent.range_scale = range_scale
    return agent


@pytest.mark.parametrize(("action", "reach"), [(PIXELS, 25.6), (TARGETS, 0.1)])
def test_a_residual_corrects_targets_within_a_share_of_their_range(tmp_path, action, reach):
    sim, config = OtherLine(action=action), ResidualConfig(**UNGUARDED, bound=0.1, noise=5.0, episodes=8)
    algorithm = start(config, sim.spec(), tmp_path, CountingConfig(speed=300))
    for actions in executed(sim, algorithm.agent, 1).values():
        assert np.array(actions)[:, 0] == pytest.approx(300)
    episodes = explored(algorithm, sim)[1]
    targets = torch.cat([each.executed[:, 0, 0] for each in episodes])
    assert (targets.min(), targets.max()) == pytest.approx((300 - reach, 300 + reach))
    assert max((each.choices - each.seen.base[:-1]).abs().max() for each in episodes) == pytest.approx(0.1, abs=1e-4)


def test_the_gain_leaves_targets_alone(tmp_path):
    mixed = ActionSpec(parts=(ActionPart("lift", "other", mode="absolute"), ActionPart("drive", "other")))
    network = start(ResidualConfig(gain_bound=0.5), OtherLine(action=mixed).spec(), tmp_path).agent.network
    network.head.gain.data.fill_(10)
    assert gains(network).tolist() == [0, 0.5]


def test_each_of_two_grippers_has_the_grippers_bound():
    parts = [ActionPart("left", "joints", 2), ActionPart("hand", "gripper", close=0, open=1)]
    parts += [replace(part, name=f"other_{part.name}") for part in parts]
    spec = OtherLine(action=ActionSpec(parts=parts)).spec()
    assert bounds_for(ResidualConfig(bound=3, gripper_bound=1), spec) == [3, 3, 1] * 2


@pytest.mark.parametrize(
    ("action", "range_scale", "ends"),
    [(PIXELS, None, [[0, 0], [512, 512]]), (PIXELS, 2, [[50, 250], [250, 512]]), (TARGETS, 2, [[50, 250], [250, 1e3]])],
)
def test_rlpd_explores_in_the_actions_own_units(action, range_scale, ends):
    agent = standalone(OtherLine(action=action).spec(), range_scale)
    agent.adapt_to(torch.tensor([[100, 437.5], [200, 812.5]] if action is TARGETS else [[100, 330.0], [200, 490]]))
    choices = torch.tensor([[-1.0, -1.0], [1.0, 1.0]])
    actions = agent.execute(None, choices)
    assert actions[:, 0].tolist() == ends
    assert agent.as_choice(choices, torch.tensor(actions)).tolist() == choices.tolist()


def test_rlpd_cannot_explore_an_unbounded_range_without_a_scale():
    with pytest.raises(InputError, match=r"algo\.range_scale .* unbounded"):
        standalone(OtherLine(action=replace(TARGETS, low=0)).spec(), None).adapt_to(torch.ones(2, 2))


def test_demonstrations_with_other_gripper_ends_are_converted(monkeypatch):
    spec = replace(OtherLine(action=ActionSpec(2, gripper_close=-1, gripper_open=1)).spec(), cameras={})
    theirs = replace(spec, action=ActionSpec(2, gripper_close=100, gripper_open=0))
    seen = Observation({}, {"x": np.zeros((2, 1))}, ("go right",) * 2)
    episode = Demonstration("one", seen, np.float32([[0.5, 0], [0.5, 75]]), {}, success=True)
    monkeypatch.setattr(demonstrations, "read_demonstrations", lambda data: Demonstrations(theirs, (episode,)))
    (found,), _ = demonstrations.usable_demonstrations(DataConfig(path="any"), spec, standalone(spec, 1))
    assert found.actions == pytest.approx(np.array([[0.5, 1], [0.5, -0.5]]))


def test_a_goal_beside_the_tools_pose_is_part_of_the_state():
    state = {"eef_pos": 3, "eef_quat": 4, "finger_pos": 2, "joint_pos": 7, "goal_pos": 3}
    spec = replace(LineConfig().spec(), state=state)
    assert own_conventions(spec).state == ("eef_pos", "eef_axis_angle", "finger_pos", "goal_pos")
    assert own_conventions(spec, task_state=False).state == ("eef_pos", "eef_axis_angle", "finger_pos")

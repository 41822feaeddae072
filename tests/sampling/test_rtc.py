import numpy as np
import pytest
import torch

from tests.off_policy.toys import Counting
from tests.toy_sims import LineConfig
from tests.toys import GaussianFlow, nowhere, rngs
from vla_rl.policy import Memory, Overlap
from vla_rl.policy.checks import probe_observation
from vla_rl.sampling import FlowSDEConfig
from vla_rl.sampling.deployment import deploy

SEEN = probe_observation(LineConfig().spec(), 2)


class Long(GaussianFlow):
    horizon = 16


class Leading(Long):
    lead = 2


class Relative(Long):
    def to_env(self, actions, context):
        return super().to_env(actions, context) + 20 * context.x[:, None]

    def from_env(self, actions, context):
        return super().from_env(actions - 20 * context.x[:, None], context)


def memories():
    return [Memory(rng) for rng in rngs(2)]


@pytest.mark.parametrize(("policy", "length"), [(Long, 16), (Leading, 14)])
def test_a_plan_is_the_horizon_from_the_present_on_and_begins_with_the_chunk(policy, length):
    agent = deploy(policy(), FlowSDEConfig())
    plan = agent.plan(SEEN, memories())
    assert plan.shape == (2, length, 2)
    np.testing.assert_array_equal(plan[:, :2], agent.act(SEEN, memories()))


def test_the_plan_of_an_agent_that_only_acts_is_its_chunk():
    agent = Counting(0.3)
    assert not agent.takes_overlaps
    np.testing.assert_array_equal(agent.plan(SEEN, memories()), agent.act(SEEN, memories()))


@pytest.mark.parametrize("policy", [Long, Leading, Relative])
@pytest.mark.parametrize(("length", "executed", "guided"), [(5, 3, 5), (40, 3, 10), (40, 12, 12)])
def test_guidance_holds_the_executed_actions_and_leaves_other_actions_and_rows_alone(policy, length, executed, guided):
    """The toy's coordinates are independent. The last of ten steps has the gain 9.1, and so leaves 9% of a gap."""
    agent = deploy(policy(steps=10), FlowSDEConfig())
    free = agent.plan(SEEN, memories())
    earlier = np.resize(free[0], (length, 2)) + 1
    plan = agent.plan(SEEN, memories(), [Overlap(earlier, executed), None])
    np.testing.assert_allclose(plan[0, :executed], earlier[:executed], atol=0.1)
    assert (plan[0, :guided] > free[0, :guided]).all()
    np.testing.assert_array_equal(plan[0, guided:], free[0, guided:])
    np.testing.assert_array_equal(plan[1], free[1])


def test_a_single_denoising_step_takes_no_guidance():
    agent, overlap = deploy(Long(steps=1), FlowSDEConfig()), Overlap(np.ones((4, 2)), 2)
    assert not agent.takes_overlaps
    np.testing.assert_array_equal(agent.plan(SEEN, memories(), [overlap] * 2), agent.plan(SEEN, memories()))


@pytest.mark.lerobot
@pytest.mark.slow
@pytest.mark.parametrize("steps", [4, 10, 25])
@pytest.mark.parametrize(("length", "executed"), [(2, 2), (6, 0), (6, 2), (14, 3), (14, 10)])
def test_guidance_equals_lerobots(steps, length, executed):
    from lerobot.policies.rtc.configuration_rtc import RTCConfig
    from lerobot.policies.rtc.modeling_rtc import RTCProcessor

    policy, theirs = Long(steps=steps), RTCProcessor(RTCConfig())
    earlier = np.random.default_rng(1).standard_normal((2, length, 2), np.float32)
    x = torch.from_numpy(np.stack([rng.standard_normal((16, 3), np.float32) for rng in rngs(2)]))
    for time in (1 - step / steps for step in range(steps)):

        def velocity(x, time=time):
            return policy(nowhere(2), x, torch.full((2,), time))

        x = x - theirs.denoise_step(x, torch.from_numpy(earlier), executed, time, velocity).detach() / steps
    plan = deploy(policy, FlowSDEConfig()).plan(SEEN, memories(), [Overlap(each, executed) for each in earlier])
    np.testing.assert_allclose(plan, x[..., :2], atol=1e-5)

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from tests.off_policy.toys import UNGUARDED, Counting, CountingConfig, start
from tests.toy_heads import Bins, Constant, GaussianDiffusion
from tests.toy_sims import LineConfig, LinesConfig
from tests.toys import GaussianFlow, nowhere
from vla_rl.algorithms import DSRLConfig, ResidualConfig
from vla_rl.algorithms.off_policy.agent import AgentSpec, Circumstances, InputSpec, own_conventions
from vla_rl.algorithms.off_policy.algorithm import Explorer
from vla_rl.algorithms.off_policy.replay import Experience
from vla_rl.algorithms.off_policy.residual_guard import bounds_for
from vla_rl.algorithms.off_policy.rlpd import RLPDAgent
from vla_rl.contracts import ActionSpec, RunError
from vla_rl.evaluation.evaluate import evaluate
from vla_rl.evaluation.plans import evaluation_plan
from vla_rl.policy import Memory, PolicyConfig, probe_observation
from vla_rl.rollout.play import EpisodeState
from vla_rl.runs.hashes import hash_policy
from vla_rl.sampling import DiffusionSamplerConfig, FlowSDEConfig, GaussianConfig, TokensConfig
from vla_rl.sampling.deployment import deploy
from vla_rl.training.loop import run_iteration
from vla_rl_policies.mini import MiniConfig
from vla_rl_sims.tabletop import TabletopConfig


class Remembering(GaussianFlow):
    history = 3

    def encode(self, observation):
        return super().encode(observation.earlier[0])

    def forward(self, context, x, time):
        return super().forward(context, x, time) + context.x[:, None]


class Late(GaussianFlow):
    lead = 1


HEADS = {
    "lead": (Late, FlowSDEConfig()),
    "flow": (GaussianFlow, FlowSDEConfig()),
    "history": (Remembering, FlowSDEConfig()),
    "ddpm": (lambda: GaussianDiffusion(solver="ddpm"), DiffusionSamplerConfig()),
    "tokens": (Bins, TokensConfig(eval_temperature=1.0)),
    "regression": (Constant, GaussianConfig()),
}


@dataclass
class HeadConfig(PolicyConfig):
    head: str = "flow"

    def load(self, spec, device):
        return HEADS[self.head][0]()


def executed(sim, agent, episodes):
    """Every action of every episode."""
    found = {}
    with sim.open() as env:
        reset, submit, wait, playing, submitted = env.reset, env.submit, env.wait, {}, []

        def noting_reset(slots, plan, film):
            playing.update(zip(slots, plan, strict=True))
            return reset(slots, plan, film)

        def noting_submit(slots, actions, frames):
            submitted.append(slots)
            submit(slots, actions, frames)

        def noting_wait():
            slots, outcome = submitted.pop(0), wait()
            for slot, done, count in zip(slots, outcome.actions, outcome.steps, strict=True):
                found.setdefault(playing[slot], []).extend(done[:count].tolist())
            return outcome

        env.reset, env.submit, env.wait = noting_reset, noting_submit, noting_wait
        evaluate(env, evaluation_plan(env.spec, "val", episodes), agent, seed=3)
        assert len(found) == episodes * len(env.spec.tasks)
    return found


def explored(algorithm, sim, change=lambda step: step):
    with sim.open() as env:
        wait = env.wait
        env.wait = lambda: change(wait())
        result = run_iteration(algorithm, env, 0)
    return result, [Experience.read(algorithm.buffers.online.path(n)) for n in range(len(result.outcomes))]


@pytest.mark.parametrize("encoder", ["frozen", "trained"])
@pytest.mark.parametrize("head", HEADS)
def test_a_fresh_residual_reproduces_its_base_exactly(tmp_path, head, encoder):
    sim, (make, sampler) = LineConfig(slots=3, goal=1.5), HEADS[head]
    fresh = start(ResidualConfig(encoder=encoder), sim.spec(), tmp_path, HeadConfig(head=head), sampler=sampler).agent
    assert executed(sim, fresh, 6) == executed(sim, deploy(make(), sampler), 6)


@pytest.mark.parametrize("algo", [ResidualConfig(), ResidualConfig(encoder="trained"), DSRLConfig()])
def test_a_fresh_agent_over_mini_takes_minis_actions_on_the_tabletop(tmp_path, algo):
    sim = TabletopConfig(suite="insert", workers=0, slots=1)
    base = deploy(MiniConfig().load(sim.spec(), torch.device("cpu")), FlowSDEConfig())
    assert executed(sim, start(algo, sim.spec(), tmp_path, MiniConfig()).agent, 1) == executed(sim, base, 1)


@pytest.mark.parametrize(("goal", "steps", "terminated"), [(0.5, 2, True), (9.0, 6, False)], ids=["success", "timeout"])
def test_the_bases_queue_is_cleared_at_both_kinds_of_ending(tmp_path, goal, steps, terminated):
    sim, counted = LineConfig(slots=1, goal=goal), [0.0, 0.01, 0.02, 0.03, 0.1, 0.11, 0.12]
    algorithm = start(ResidualConfig(episodes=3, noise=0), sim.spec(), tmp_path, CountingConfig())
    for episode in explored(algorithm, sim)[1]:
        assert episode.executed[:, 0, 1].tolist() == pytest.approx(counted[:steps])
        assert episode.seen.base[:, 1].tolist() == pytest.approx(
            counted[: steps + 1]
        )  # the next one too, for the target
        assert episode.seen.frames[:, 0, 0, 0, 0].tolist() == list(range(steps + 1))
        assert episode.terminated == episode.success == terminated
    assert algorithm.agent.base.asked == 3 * (1 + steps // 4)
    for actions in executed(sim, algorithm.agent, 2).values():
        assert [action[1] for action in actions] == pytest.approx(counted[:steps])


@pytest.mark.parametrize("sim", [LineConfig(), LinesConfig(tensors=True, slots=3)], ids=["scenes", "lockstep"])
def test_exploration_stays_within_the_bounds_and_the_actions_range(tmp_path, sim):
    config = ResidualConfig(**UNGUARDED, episodes=16, bound=0.2, noise=5.0)
    episodes = explored(start(config, sim.spec(), tmp_path, CountingConfig(speed=1.4)), sim)[1]
    actions = torch.cat([each.choices for each in episodes])
    corrections = actions - torch.cat([each.seen.base[:-1] for each in episodes])
    assert (actions[:, 0].min(), actions[:, 0].max()) == pytest.approx((0.8, 1.0))
    assert (corrections[:, 1].min(), corrections[:, 1].max()) == pytest.approx((-0.2, 0.2))


@pytest.mark.parametrize(
    ("action", "state", "expected"),
    [
        (ActionSpec(), {}, [3, 3, 3, 2, 2, 2, 1]),
        (ActionSpec(size=4), {"finger_pos": 2}, [3, 3, 3, 1]),
        (ActionSpec(size=6), {}, [3, 3, 3, 2, 2, 2]),
        (ActionSpec(size=8, space="joint"), {"finger_pos": 2}, [3] * 7 + [1]),
        (ActionSpec(size=7, space="joint"), {}, [3] * 7),
    ],
)
def test_rotations_and_the_gripper_have_bounds_of_their_own(action, state, expected):
    spec = replace(LineConfig().spec(), action=action, state=state)
    assert bounds_for(ResidualConfig(bound=3, rotation_bound=2, gripper_bound=1), spec) == expected
    assert bounds_for(ResidualConfig(bounds=[0.5] * action.size), spec) == [0.5] * action.size


def take_over_after_two(step):
    """As a person would, who pulls back from the third action on."""
    late = step.observation.images["scene"][:, 0, 0, :1] > 2
    return replace(step, actions=np.where(late[..., None], np.float32(-0.9), step.actions), intervened=late)


def test_replay_holds_what_a_person_did_and_draws_it_as_a_demonstration(tmp_path):
    sim = LineConfig(goal=9.0)
    algorithm = start(ResidualConfig(), sim.spec(), tmp_path, CountingConfig())
    result, episodes = explored(algorithm, sim, take_over_after_two)
    for episode in episodes:
        assert episode.intervened.tolist() == (episode.choices[:, 0] == -0.9).tolist() == [False] * 2 + [True] * 4
    assert result.metrics["intervened"] == pytest.approx(4 / 6)
    batch = algorithm.buffers.draw(4000, torch.Generator().manual_seed(0))
    # The first of the four steps holds the choice that was overruled.
    assert (batch.choice[:, 0] == -0.9).float().mean() == pytest.approx(0.5 + 0.5 * 3 / 6, abs=0.02)


def test_only_a_residuals_base_runs_ahead_and_not_for_demonstrations(tmp_path):
    sim = LineConfig(slots=1)
    agent = start(ResidualConfig(), sim.spec(), tmp_path, CountingConfig(speed=0.25)).agent
    before = hash_policy(agent), list(agent.modules())
    assert agent.running_ahead(lambda base: Counting(-base.speed)) is agent
    assert (hash_policy(agent), list(agent.modules())) == before
    with agent.offline():
        assert {actions[0][0] for actions in executed(sim, agent, 1).values()} == {0.25}
    assert {actions[0][0] for actions in executed(sim, agent, 1).values()} == {-0.25}


def test_a_residual_chooses_by_its_critics_only_where_its_actor_plays(tmp_path):
    agent = start(ResidualConfig(best_of=16), LineConfig().spec(), tmp_path).agent
    agent.network.trained.fill_(True)
    agent.network.critics.forward = lambda features, shares: features[None, :, 1]  # the base's first coordinate
    observation = probe_observation(LineConfig().spec(), 2)

    def proposed(*known):
        memories = [Memory(np.random.default_rng(4)) for _ in range(2)]
        return agent.observe(observation, memories, *known).encoded.base[:, 0]

    plain = float(agent.base.act(observation.take([0]), [Memory(np.random.default_rng(4))])[0, 0, 0])
    assert proposed().tolist() == pytest.approx([plain] * 2)  # its guard has not enabled it
    by_base, by_actor = proposed(Circumstances(by_actor=torch.tensor([False, True]))).tolist()
    assert by_base == pytest.approx(plain) and by_actor > plain + 0.1


def test_an_episode_that_starts_over_keeps_nothing_of_its_lost_attempt(tmp_path):
    sim, kept = LineConfig(slots=1, goal=0.5), []
    agent = start(ResidualConfig(**UNGUARDED, noise=0), sim.spec(), tmp_path, CountingConfig()).agent
    explorer = Explorer(agent, sim.spec(), lambda playing, episode: kept.append(episode), lambda: None)
    with sim.open() as env:
        episode = evaluation_plan(env.spec, "val", 1)[0]
        for lost in (True, False):
            playing, observation = EpisodeState(0, episode, 0, np.random.default_rng(0)), env.reset([0], [episode], [])
            for playing.chunks in range(2):
                step = env.step([0], explorer.act(observation, [playing]), 1)
                if not (lost and playing.chunks):
                    explorer.on_step(step, [playing])
                observation = step.observation
    assert [each.seen.base[:, 1].tolist() for each in kept] == [pytest.approx([0.0, 0.01, 0.02])]


def test_rlpd_keeps_to_the_demonstrated_range_and_learns_in_its_units():
    spec = LineConfig().spec()
    agent = RLPDAgent(AgentSpec(own_conventions(spec), InputSpec.own(spec, 8), 8, {}), None)
    agent.range_scale = 1.5
    agent.adapt_to(torch.tensor([[-0.2, 1.0], [0.6, 1.0]]))
    choices = torch.tensor([[-1.0, -1.0], [0.5, 0.0], [1.0, 1.0]])
    actions = agent.execute(None, choices)
    np.testing.assert_allclose(actions[:, 0], [[-0.4, 0.95], [0.5, 0.975], [0.8, 1.0]], atol=1e-6)
    torch.testing.assert_close(agent.as_choice(None, torch.from_numpy(actions)), choices)


@pytest.mark.parametrize("lacking", ["cameras", "state"])
def test_the_trained_encoder_makes_do_with_pictures_alone_or_with_state_alone(tmp_path, lacking):
    class Bare(LineConfig):
        def describe(self):
            return replace(super().describe(), **{lacking: {}})

    config = ResidualConfig(**UNGUARDED, warmup_actions=0, critic_only_updates=0, replay_on_disk=True)
    result, episodes = explored(start(config, Bare().spec(), tmp_path, CountingConfig()), Bare())
    assert result.metrics["correction"] > 0
    seen = episodes[0].seen
    assert (seen.frames.shape[1], seen.vector.shape[1]) == ((0, 3) if lacking == "cameras" else (1, 2))


def test_a_dense_reward_is_not_taken_for_success(tmp_path):
    algorithm = start(ResidualConfig(), LineConfig().spec(), tmp_path)
    with pytest.raises(RunError, match=r"not 1 for a success.*reward=env"):
        explored(algorithm, LineConfig(), lambda step: replace(step, rewards=step.rewards - 0.1))


@pytest.mark.parametrize("tied", [True, False])
def test_dsrl_stores_the_noise_that_led_to_the_executed_chunk(tmp_path, tied):
    sim = LineConfig(goal=9.0)
    episode = explored(start(DSRLConfig(episodes=1, noise_bound=2.0, tied_noise=tied), sim.spec(), tmp_path), sim)[1][0]
    noise = 2.0 * episode.choices.view(3, -1, 3).expand(-1, 3, -1)
    # Four Euler steps of the toy's flow scale the noise by 0.3405, around its mean of 0.3.
    torch.testing.assert_close(episode.executed, (0.3 + 0.3405 * noise[:, :2, :2]).clamp(-1, 1), atol=1e-3, rtol=0)
    assert (len(episode), episode.actions) == (3, 6)


@pytest.mark.parametrize("solver", ["ddim", "ddpm"])
def test_steering_a_diffusion_policy_adds_no_noise_on_the_way(solver):
    noise = torch.randn((5, 5, 3, 3), generator=torch.Generator().manual_seed(0))
    expected = DiffusionSamplerConfig().build(GaussianDiffusion()).denoise(nowhere(5), noise)
    found = DiffusionSamplerConfig().build(GaussianDiffusion(solver=solver)).steer(nowhere(5), noise[:, 0])
    torch.testing.assert_close(found, expected)

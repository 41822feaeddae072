"""What keeps learning from doing harm: measured bounds, the limit on drift, the search, and the return to the base."""

import json
import re
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

import vla_rl
from tests.off_policy.test_acting import executed, explored
from tests.off_policy.test_action_ranges import OtherLine
from tests.off_policy.test_concurrent import running
from tests.off_policy.toys import COUNTING, DARTS, LINE, CountingConfig, DartsConfig, start
from tests.toy_sims import LineConfig
from vla_rl.algorithms import DSRLConfig, ResidualConfig, RLPDConfig
from vla_rl.algorithms.off_policy.guard import Role, has_fallen
from vla_rl.algorithms.off_policy.replay import Experience
from vla_rl.algorithms.off_policy.residual import Corrections
from vla_rl.algorithms.off_policy.residual_guard import SuccessModel, bounds_for, squared_motion
from vla_rl.contracts import ActionSpec
from vla_rl.data.config import DataConfig
from vla_rl.storage import read_tensors
from vla_rl.training.loop import run_iteration

PROOF = ResidualConfig.search_proof
SMALL = {"hidden": 16, "batch_size": 16, "warmup_actions": 0, "critic_only_updates": 0, "update_ratio": 0.1}


def earned(iteration):
    return sum(outcome.reward for outcome in iteration.outcomes)


def iterate(algorithm, env, numbers):
    return [run_iteration(algorithm, env, number) for number in numbers]


def roles(algorithm, numbers):
    return {Experience.read(algorithm.buffers.online.path(number)).role for number in numbers}


def test_bounds_follow_the_bases_motion_unless_they_are_given():
    spec = OtherLine(action=ActionSpec()).spec()
    proposed = np.array([[0.1, 0.1, 0.2, 0.01, 0.0, 0.5, 1.0]]) * np.array([[1], [-1], [1]])
    motion = squared_motion(spec.action, proposed).mean(axis=0)
    expected = [0.02**0.5] * 3 + [0.01, 0.002, 0.1, 0.0]  # a position's are alike; then the least, and the most
    assert bounds_for(ResidualConfig(), spec, motion) == pytest.approx(expected)
    assert bounds_for(ResidualConfig(bound=0.5), spec, motion) == pytest.approx([0.5] * 3 + expected[3:])


def test_the_motion_of_a_target_is_its_change():
    action = ActionSpec(2, "other", mode="absolute")
    assert squared_motion(action, np.array([[5.0, 0.0], [5.5, 0.0]])).tolist() == [[0.25, 0.0]]


def test_a_steady_correction_adds_up_only_as_far_as_the_base_steers():
    bounds, drift, total = torch.full((7,), 0.1), torch.zeros(1, 7), torch.zeros(7)
    corrections = Corrections(ActionSpec(), bounds.tolist(), drift_steps=3, rotation_drift_steps=2)
    proposed = torch.tensor([[0.0, -0.1, -0.04, 0.0, -0.1, 0.0, 0.0]])
    for _ in range(50):
        allowed, drift = corrections.limited(torch.ones(1, 7), proposed, drift, bounds)
        total += allowed[0]
    assert total.tolist() == pytest.approx([0.3, 5.0, 0.3 + 49 * 0.04, 0.2, 0.2, 0.2, 5.0], abs=1e-4)


def test_a_deployed_residual_cannot_walk_an_idle_base_away(tmp_path):
    sim = LineConfig(slots=2)
    agent = start(ResidualConfig(bound=0.2), sim.spec(), tmp_path, CountingConfig(speed=0.0)).agent
    agent.network.head[-1].bias.data[0] = 100
    agent.network.enabled.fill_(True)
    for actions in executed(sim, agent, 2).values():
        assert [each[0] for each in actions] == pytest.approx([0.2, 0.2, 0.2, 0, 0, 0], abs=1e-6)


def test_the_affine_term_is_an_offset_a_gain_and_a_damping():
    corrections, bounds = Corrections(ActionSpec(), [0.3] * 6 + [0.0], None, None), torch.tensor([0.3] * 6 + [0.0])
    proposed, previous = torch.tensor([[0.1, 0.2, 0.9, 0.1, 0.1, 0.1, 1.0]]), torch.full((1, 7), 0.5)
    affine = torch.tensor([[2.0, 0, 0, 4 * np.log(2), 1.0]]).float()  # half a bound, twice the motion, 0.2 of the last
    expected = [2 * (0.1 + 0.15) - 0.1 - 0.1, 0.2 - 0.1, 0.9 - 0.1, 0, 0, 0, 0]
    assert corrections.affine_term(proposed, previous, affine, bounds)[0].tolist() == pytest.approx(expected, abs=1e-6)


def fitted(seed, best, episodes):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(episodes, 5))
    logits = 2 - 0.3 * ((points - best) ** 2).sum(axis=1)
    return SuccessModel.fit(points, (rng.logistic(size=episodes) < logits).astype(float))


def test_the_search_finds_a_better_point_and_seldom_claims_one_where_the_base_is_best():
    best = np.array([0, 2.0, 0, -1.0, 0])
    assert fitted(0, best, 600).proven(PROOF) == pytest.approx(best, abs=0.5)
    assert sum(fitted(seed, np.zeros(5), 100).proven(PROOF).any() for seed in range(60)) <= 6


def test_a_few_dozen_lucky_episodes_prove_nothing():
    """Where the numbers have no effect at all, so that every claim is a false one."""
    rngs = map(np.random.default_rng, range(60))
    models = [SuccessModel.fit(rng.normal(size=(40, 5)), rng.random(40).round()) for rng in rngs]
    assert sum(each.proven(PROOF).any() for each in models) <= 1


def first_alarm(rng, rate):
    base, later = list(rng.random(40) < 0.6), list(rng.random(160) < rate)
    return next((count for count in range(8, 161, 8) if has_fallen(base, later[:count])), np.inf)


def test_a_collapse_is_found_soon_and_the_bases_own_rate_hardly_ever_passes_for_one():
    rng = np.random.default_rng(0)
    assert np.median([first_alarm(rng, 0.0) for _ in range(20)]) <= 24
    assert sum(first_alarm(rng, 0.6) < np.inf for _ in range(20)) <= 1


def test_the_base_plays_first_and_its_motion_sets_the_bounds_that_are_saved(tmp_path):
    sim = LineConfig(goal=9.0)
    algorithm = start(ResidualConfig(), sim.spec(), tmp_path / "replay", CountingConfig(speed=0.1))
    for episode in explored(algorithm, sim)[1]:
        assert episode.role == Role.BASE and episode.choices[:, 0].tolist() == pytest.approx([0.1] * 6)
    algorithm.agent.save(tmp_path)
    second = np.array([0.0, 0.01, 0.02, 0.03, 0.1, 0.11])
    rms = np.sqrt((0.1**2 + np.mean(second**2)) / 2)
    assert read_tensors(tmp_path / "actor.safetensors")["bounds"].tolist() == pytest.approx([rms] * 2)


def test_the_actor_waits_for_critics_that_have_seen_no_success(tmp_path):
    sim = LineConfig(goal=9.0)
    for skill in (3.0, None):
        config = ResidualConfig(**SMALL, search_episodes=16, critic_skill=skill)
        algorithm = start(config, sim.spec(), tmp_path / str(skill), CountingConfig())
        with sim.open() as env:
            metrics = iterate(algorithm, env, range(6))[-1].metrics
        assert metrics["updates"] > 30 and ("policy_loss" in metrics) == (skill is None)


def ruin(algorithm):
    """As if the actor had learnt to go backwards."""
    algorithm.agent.network.head[-1].bias.data[0] = -100
    algorithm.agent.network.trained.fill_(True)


@pytest.mark.parametrize(
    ("config", "policy"),
    [(ResidualConfig(**SMALL, search_episodes=0), CountingConfig(speed=0.5)), (DSRLConfig(**SMALL, episodes=16), None)],
    ids=["residual", "dsrl"],
)
def test_an_actor_that_ruins_the_task_is_dropped_for_the_base(tmp_path, config, policy):
    sim = LineConfig(goal=2.5 if policy else 0.2)
    algorithm = start(config, sim.spec(), tmp_path, policy)
    with sim.open() as env:
        (first,) = iterate(algorithm, env, [0])
        ruin(algorithm)
        fallen, returned = iterate(algorithm, env, [1]), algorithm.agent.changed
        (last,) = iterate(algorithm, env, [2])
    assert earned(first) >= 14 and earned(fallen[0]) <= 5 and "returned to the base" in algorithm.caveats()[0]
    assert not returned and roles(algorithm, range(32, 48)) == {Role.BASE}
    assert earned(last) >= 14 and last.metrics["returns_to_base"] == 1


@pytest.mark.slow
def test_on_a_robot_the_return_comes_within_an_iteration_and_reaches_the_learner(tmp_path):
    config = ResidualConfig(**SMALL | {"warmup_actions": 10**4}, episodes=40, search_episodes=0, learner_timeout_s=60)
    with running(config, tmp_path, policy=CountingConfig(speed=0.5)) as (algorithm, env, _):
        ruin(algorithm)  # the learner's process starts from these weights
        (result,) = iterate(algorithm, env, [0])
        algorithm.finish_updates()
        assert result.metrics["returns_to_base"] == 1 and earned(result) >= 30
        assert not algorithm.agent.network.head[-1].bias.any()


@pytest.mark.parametrize(("validates", "deployed"), [(False, False), (True, True)])
def test_without_validation_an_actor_is_deployed_only_once_it_has_beaten_the_base(tmp_path, validates, deployed):
    sim, config = LineConfig(goal=0.5), ResidualConfig(**SMALL, search_episodes=0, critic_skill=None)
    algorithm = start(config, sim.spec(), tmp_path, CountingConfig(speed=0.5), validates=validates)
    with sim.open() as env:
        iterate(algorithm, env, range(5))
    assert algorithm.agent.network.trained and algorithm.agent.changed == deployed
    assert (executed(sim, algorithm.agent, 1) == executed(sim, algorithm.agent.base, 1)) != deployed


@pytest.mark.slow
def test_with_default_settings_the_search_alone_mends_a_base_that_falls_short(tmp_path):
    job = f"{LINE} {COUNTING} algo=residual algo.max_actions=600 val.episodes=0 eval.episodes=20 eval.videos=0"
    summary = vla_rl.train(*job.split(), "device=cpu", f"run.dir={tmp_path / 'run'}")
    assert summary.before.success == 0 and summary.after.success == 1
    assert json.loads((summary.dir / "metrics.jsonl").read_text().splitlines()[-1])["updates"] == 0
    again = vla_rl.eval(LINE, f"policy.path={summary.dir / 'policy'}", "eval.videos=0", f"run.dir={tmp_path / 'eval'}")
    assert again.eval.success == 1


@pytest.mark.slow
def test_recalibrating_spends_its_few_episodes_on_offsets_and_mends_a_base_with_them(tmp_path, capsys):
    job = f"algo=recalibrate {LINE} {COUNTING} val.episodes=0 eval.episodes=20 eval.videos=0"
    summary = vla_rl.train(*job.split(), "device=cpu", f"run.dir={tmp_path / 'run'}")
    assert summary.before.success == 0 and summary.after.success == 1
    played = [Experience.read(path) for path in (summary.dir / "replay" / "episodes").iterdir()]
    searched = torch.stack([each.affine for each in played if each.role == Role.SEARCH])
    assert len(played) == 56 and len(searched) >= 46
    assert searched[:, :2].all() and not searched[:, 2:].any()
    saved = read_tensors(summary.dir / "policy" / "actor.safetensors")
    told = json.loads(re.search(r"gets an offset of (\[.*\])\.", capsys.readouterr().out)[1])
    assert told[0] > 0 and told == pytest.approx((saved["affine"][:2] / 4 * saved["bounds"]).tolist(), abs=1e-3)


def test_a_search_that_proves_nothing_is_not_blamed_on_the_warm_up(tmp_path):
    sim = LineConfig(goal=9.0)
    algorithm = start(ResidualConfig(), sim.spec(), tmp_path, CountingConfig())
    with sim.open() as env:
        iterate(algorithm, env, range(2))
    assert "search" in algorithm.warming_up(2)


@dataclass
class Feeling(LineConfig):
    def describe(self):
        return replace(super().describe(), state={"x": 1, "eef_force": 3, "eef_torque": 3, "eef_vel": 6})


def test_a_warm_up_without_contact_leaves_later_forces_apart(tmp_path):
    encoder = start(ResidualConfig(), Feeling().spec(), tmp_path, CountingConfig()).agent.network.encoder
    encoder.fit(torch.zeros(9, 15), torch.zeros(9, 2))
    assert encoder.scale[:13].tolist() == pytest.approx([0.01] + [2.0] * 3 + [0.3] * 3 + [0.02] * 6)


@pytest.mark.slow
def test_demonstrations_without_forces_serve_and_the_run_remembers_to_read_none(tmp_path):
    data = vla_rl.collect(DARTS, f"data.path={tmp_path / 'data'}", "data.episodes_per_task=1")
    spec, config = DartsConfig().spec(), RLPDConfig()
    spec = replace(spec, state={**spec.state, "eef_force": 3})
    agent = start(config, spec, tmp_path / "replay", data=DataConfig(path=str(data))).agent
    assert agent.conventions.state == ("x",) and config.contact_state is False

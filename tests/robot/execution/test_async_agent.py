import subprocess
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest

from tests.robot.execution.rig import PERIOD, Numbered, Rig, episode, seen
from tests.toy_sims import LineConfig
from tests.toys import GaussianFlow
from vla_rl.contracts import ActionSpec, InputError, RunError
from vla_rl.policy import Memory
from vla_rl.policy.checks import probe_observation
from vla_rl.sampling import FlowSDEConfig
from vla_rl.sampling.deployment import deploy
from vla_rl_robot.execution.async_agent import AsyncAgent

GRACE = 0.3 * PERIOD + 1e-9


def failing_at(bad):
    def before(step):
        if step == bad:
            raise RunError("lost")

    return before


@pytest.mark.parametrize("chunk", [1, 2, 3])
def test_a_fast_policy_acts_as_in_a_simulator(chunk):
    policy = GaussianFlow()
    policy.chunk = chunk
    agent, observation, memories = deploy(policy, FlowSDEConfig()), probe_observation(LineConfig().spec(), 1), episode()
    expected = np.concatenate([agent.act(observation, memories)[0] for _ in range(6 // chunk)])
    np.testing.assert_array_equal(Rig(agent, 0.02).play(6, lambda _: observation), expected)
    threaded, memories = AsyncAgent(agent, 1000.0, 1000.0, pytest.fail), episode()
    np.testing.assert_array_equal([threaded.act(observation, memories)[0, 0] for _ in range(6)], expected)


@pytest.mark.parametrize(("chunk", "horizon"), [(2, 4), (1, 2), (5, 6), (5, 10), (8, 15), (10, 12), (10, 50)])
def test_inference_of_six_tenths_of_a_chunk_never_blocks_and_skips_what_was_executed(chunk, horizon):
    rig = Rig(Numbered(chunk, horizon), 0.6 * chunk * PERIOD - 1e-6)
    assert rig.play(60)[:, 1].tolist() == list(range(60))
    assert max(rig.waits[1:]) <= GRACE and not rig.late


def test_a_plan_takes_over_at_the_first_step_after_its_arrival():
    agent = Numbered(4, 8)
    assert Rig(agent, 0.12).play(12)[:, 0].tolist() == [0] * 6 + [4] * 4 + [8] * 2
    assert agent.asked == [0, 4, 8]


def test_it_asks_early_where_the_plan_would_run_out():
    agent = Numbered(6, 6)
    Rig(agent, 0.15).play(16)  # an answer takes two steps, so it asks when two actions are left
    assert agent.asked == [0, 4, 8, 12]


def test_with_nothing_left_it_waits_and_neither_repeats_nor_drops_an_action():
    rig = Rig(Numbered(), 0.01, 0.9, 0.01)
    assert rig.play(5).tolist() == [[0, 0], [0, 1], [0, 2], [0, 3], [4, 4]]
    assert rig.waits[4] == pytest.approx(0.9 - 2 * PERIOD + 0.01) and not rig.late


@pytest.mark.parametrize(("horizon", "told_at"), [(4, 0.46), (20, 0.51)])
def test_an_overdue_request_is_reported_once_and_stops_the_old_plan(horizon, told_at):
    """It goes out at 0.21 s. A step that is waiting notices at the deadline, and otherwise the next step does."""
    rig = Rig(Numbered(2, horizon), 0.01, 3.0, 0.01, deadline_s=0.25)
    actions = rig.play(10)
    assert rig.late == [(pytest.approx(told_at), "numbered has not answered within 0.25 s")]
    assert (actions[:, 0] == 0).sum() == min(horizon, 5) and actions[:, 1].tolist() == list(range(10))


def test_the_agents_error_reaches_the_caller():
    with pytest.raises(RunError, match="lost"):
        Rig(Numbered(before=failing_at(2)), 0.12).play(6)


@pytest.mark.parametrize("bad", [2, None])
def test_the_answer_or_error_of_an_abandoned_episode_is_dropped(bad):
    rig = Rig(Numbered(before=failing_at(bad)), 0.01, 0.5, 0.01)
    memories = episode()
    for step in range(3):
        rig.ahead.act(seen(step), memories)
    assert rig.play(2, lambda step: seen(100 + step)).tolist() == [[100, 100], [100, 101]]


def test_an_ended_episode_is_not_kept_alive_and_its_queued_request_is_not_run():
    rig = Rig(agent := Numbered(), 0.01, 0.5)
    memories = episode()
    for step in range(3):
        rig.ahead.act(seen(step), memories)
    remembered = weakref.ref(memories.pop())
    rig.clock.advance(10.0)
    assert remembered() is None and agent.asked == [0]


def test_rtc_is_given_the_rest_of_the_plan_and_the_expected_delay():
    Rig(agent := Numbered(2, 6), 0.12, rtc=True).play(4)
    first, second = agent.overlaps
    assert first is None and second.executed == 2
    assert second.actions.tolist() == [[0, 2], [0, 3], [0, 4], [0, 5]]
    Rig(agent := Numbered(2, 6), 0.12).play(4)
    assert agent.overlaps == [None, None]


@pytest.mark.parametrize(
    ("action", "field", "unit", "moved"),
    [(ActionSpec(), "eef_pos", 0.05, 3), (ActionSpec(size=8, space="joint"), "joint_pos", 0.5, 7)],
)
def test_a_chunks_path_starts_at_its_own_observation_however_the_arm_lags(action, field, unit, moved):
    """The arm gains 0.1 units per step of the 0.2 that are planned, and the plan of step 2 takes over at step 4."""
    agent = Numbered(action=action, actions=[[0.2] * action.size] * 4)

    def observe(step):
        return seen(step, **{field: [0.3 + 0.1 * unit * step] * moved})

    actions = Rig(agent, 0.12, anchor="chunk", rtc=True).play(6, observe)
    np.testing.assert_allclose(actions[:, :moved].T, [[0.2, 0.3, 0.4, 0.5, 0.4, 0.5]] * moved, atol=1e-6)
    np.testing.assert_allclose(actions[:, moved:], 0.2)
    np.testing.assert_allclose(agent.overlaps[1].actions[:, 0], [0.4, 0.2], atol=1e-6)
    np.testing.assert_allclose(Rig(agent, 0.12).play(6, observe), 0.2)


def test_a_path_is_made_of_the_deltas_that_a_robot_would_execute():
    agent = Numbered(4, action=ActionSpec(), actions=[[3.0] * 7, *[[0.0] * 7] * 3])
    actions = Rig(agent, 0.01, anchor="chunk").play(2, lambda step: seen(step, eef_pos=[0.05 * step] * 3))
    np.testing.assert_allclose(actions[:, 0], [1, 0], atol=1e-6)


def test_a_path_does_not_lead_back_to_where_a_person_took_over():
    agent, steered = Numbered(4, action=ActionSpec(), actions=[[0.0] * 7] * 4), iter([False, True, False, False])
    rig = Rig(agent, 0.01, anchor="chunk", steered=lambda: next(steered))
    assert not rig.play(4, lambda step: seen(step, eef_pos=[0.04 * (step > 1)] * 3)).any()


def test_what_the_agent_cannot_do_is_refused_by_its_key():
    agent = Numbered(action=ActionSpec(mode="velocity"))
    agent.takes_overlaps = False
    for settings, key in (({"rtc": True}, "rtc"), ({"anchor": "chunk"}, "anchor")):
        with pytest.raises(InputError, match=rf"robot\.{key}"):
            Rig(agent, 0.01, **settings)


def test_it_stands_for_its_agent(tmp_path):
    ahead = (agent := Numbered()).running_ahead(lambda inner: Rig(inner, 0.01).ahead)
    ahead.save(tmp_path)
    assert (ahead.label, ahead.conventions, ahead.chunk) == ("numbered", agent.conventions, 1)
    assert (tmp_path / "numbered").exists()


def test_the_warm_up_and_every_plan_run_on_one_thread_which_ends_with_the_agent():
    threads = []
    agent = Numbered(before=lambda _: threads.append(threading.current_thread()))
    ahead = AsyncAgent(agent, 1000.0, 1000.0, pytest.fail, rtc=True)
    ahead.warm_up(seen(0))
    ahead.act(seen(0), episode())
    assert [each is not None for each in agent.overlaps] == [False, True, False]
    assert len(set(threads)) == 1 and threads[0] is not threading.current_thread()
    del ahead
    threads[0].join(30)
    assert not threads[0].is_alive()


def test_on_late_runs_while_the_real_thread_is_still_busy():
    release, reasons = threading.Event(), []
    ahead = AsyncAgent(
        Numbered(before=lambda _: release.wait(30)), PERIOD, 0.01, lambda why: (reasons.append(why), release.set())
    )
    assert ahead.act(seen(0), episode()).tolist() == [[[0, 0]]] and len(reasons) == 1


@pytest.mark.slow
def test_a_frozen_job_does_not_keep_the_process_alive():
    code = "import threading, vla_rl_robot.execution.async_agent as a\n"
    code += "thread = a.InferenceThread(); thread.submit(threading.Event().wait)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60, cwd=Path(__file__).parents[3])


def test_the_first_action_after_a_takeover_comes_from_what_is_seen_then():
    agent, steps = Numbered(50, 50), [0]
    rig = Rig(agent, 0.25, steered=lambda: 2 <= steps[-1] < 22)
    planned_at = rig.play(30, lambda step: steps.append(step) or seen(step))[:, 0]
    assert planned_at[:2].tolist() == [0, 0] and planned_at[22:].tolist() == [22] * 8


def test_a_request_outlives_the_memory_that_its_caller_made_for_one_call():
    rig, kept = Rig(Numbered(2, 4), 0.15), {}
    for step in range(8):
        assert rig.ahead.act(seen(step), [Memory(np.random.default_rng(0), kept)])[0, 0, 1] == step
        rig.clock.advance(rig.clock.time + PERIOD)


def test_at_the_arms_pace_a_slow_policy_takes_the_actions_of_a_simulator():
    actions = Rig(Numbered(2, 4), 0.25, synchronous=True).play(6)
    assert actions.tolist() == [[0, 0], [0, 1], [2, 2], [2, 3], [4, 4], [4, 5]]

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from tests.off_policy.toys import Counting
from tests.serving.served import at, served
from tests.serving.test_remote import LIKE_LIBERO, plain_server, remote
from tests.toy_sims import LineConfig
from tests.toys import GaussianFlow
from vla_rl.contracts import RunError
from vla_rl.policy import Memory, Overlap
from vla_rl.policy.checks import probe_observation
from vla_rl.sampling import FlowSDEConfig
from vla_rl.sampling.deployment import deploy
from vla_rl.serving.batching import Batcher, Request
from vla_rl.serving.client import Client

OVERLAP = Overlap(np.full((2, 2), -0.5, np.float32), 1)


def flow(**settings):
    return deploy(GaussianFlow(**settings), FlowSDEConfig())


def memories(count):
    return [Memory(np.random.default_rng(seed)) for seed in range(count)]


def test_a_remote_policy_plans_as_it_does_here():
    agent, seen, here, there = flow(), probe_observation(LineConfig().spec(), 2), memories(2), memories(2)
    with served(agent) as url:
        client = remote(url)
        assert client.takes_overlaps
        for overlaps in (None, [None, OVERLAP]):
            expected = agent.plan(seen, here, overlaps).clip(-1, 1)
            np.testing.assert_allclose(client.plan(seen, there, overlaps), expected, atol=1e-6)
        np.testing.assert_allclose(client.act(seen, there), agent.act(seen, here).clip(-1, 1), atol=1e-6)


def test_one_batch_holds_plain_planning_and_guided_requests():
    agent, seen = flow(), probe_observation(LineConfig().spec(), 1)
    batcher, kinds = Batcher(agent, 3), [(False, None), (True, None), (True, OVERLAP)]
    requests = [Request(seen, *memories(1), *kind) for kind in kinds]
    for request in requests:
        batcher.submit(request)
    batcher.stop()
    batcher.run()
    alone = [agent.act(seen, memories(1)), agent.plan(seen, memories(1)), agent.plan(seen, memories(1), [OVERLAP])]
    for request, expected in zip(requests, alone, strict=True):
        assert request.answer.result().batch == 3
        np.testing.assert_allclose(request.answer.result().actions, expected[0], atol=1e-6)


def test_a_bad_overlap_gets_its_cause():
    good = {"overlap/actions": np.zeros((2, 2)), "overlap/executed": 1}
    cases = [
        ({"plan": "yes"}, "'plan' must hold true or false"),
        ({"overlap/executed": 1}, "must be an array"),
        ({"overlap/actions": np.zeros((2, 2))}, "from 0 to 2"),
        (good | {"overlap/actions": np.zeros((2, 3))}, r"must have \[N, 2\]"),
        (good | {"overlap/actions": np.zeros(2)}, r"must have \[N, 2\]"),
        (good | {"overlap/actions": np.full((2, 2), np.nan)}, "not finite"),
        (good | {"overlap/executed": 3}, "from 0 to 2"),
        (good | {"overlap/executed": -1}, "from 0 to 2"),
    ]
    with served(flow()) as url, closing(Client(url, 60)) as client:
        for keys, cause in cases:
            client.send(at(**keys))
            with pytest.raises(RunError, match=cause):
                client.receive()
    with served(Counting(0.3)) as url, closing(Client(url, 60)) as client:
        assert not remote(url).takes_overlaps
        client.send(at(**good))
        with pytest.raises(RunError, match="Only a flow policy"):
            client.receive()


def test_the_whole_answer_of_openpis_server_is_the_plan():
    spec = LIKE_LIBERO
    with plain_server(lambda _: {"actions": np.ones((10, 7))}) as url:
        agent = remote(url, spec, conventions="libero")
        assert agent.plan(probe_observation(spec, 1), memories(1)).shape == (1, 10, 7) and not agent.takes_overlaps


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"mode": "absolute"}, [2.5, 2.5]),
        ({"mode": "absolute", "low": 0, "high": (2, 512)}, [2, 2.5]),
        ({"mode": "delta"}, [1, 1]),
        ({"mode": "velocity", "low": -3, "high": 3}, [2.5, 2.5]),
    ],
)
def test_actions_are_clipped_only_to_their_own_range(keys, expected):
    agent, spec = flow(mean=2.5, spread=1e-4), LineConfig().spec()
    with served(agent, replace(spec, action=replace(spec.action, **keys))) as url, closing(Client(url, 60)) as client:
        client.send(at())
        np.testing.assert_allclose(client.receive()["actions"], [expected] * 2, atol=1e-2)

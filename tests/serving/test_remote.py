import json
import socket
import threading
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from openpi_client import msgpack_numpy
from websockets.sync.server import serve

import vla_rl
from tests.off_policy.test_acting import Remembering, executed
from tests.off_policy.toys import LINE, Counting, CountingConfig, start
from tests.runs.test_training import rows
from tests.serving.served import served
from tests.toy_sims import LineConfig
from tests.toys import GaussianFlow
from vla_rl.algorithms import ResidualConfig
from vla_rl.contracts import ActionSpec, InputError, RunError
from vla_rl.policy import Memory
from vla_rl.policy.checks import probe_observation
from vla_rl.runs.hashes import hash_policy, same_hash
from vla_rl.sampling import FlowSDEConfig
from vla_rl.sampling.deployment import deploy
from vla_rl_policies.mini import MiniConfig
from vla_rl_policies.remote import RemoteConfig
from vla_rl_sims.tabletop import TabletopConfig

CPU = torch.device("cpu")
LIKE_LIBERO = replace(TabletopConfig().spec(), action=ActionSpec(), state_frame="world")


def remote(url, spec=None, **settings):
    return RemoteConfig(url=url, **settings).load(spec or LineConfig().spec(), CPU)


@contextmanager
def plain_server(answer):
    """Greets with empty metadata, as openpi's does, and encodes with openpi's own code."""

    def converse(connection):
        connection.send(msgpack_numpy.packb({}))
        for data in connection:
            if (found := answer(msgpack_numpy.unpackb(data))) is not None:
                connection.send(msgpack_numpy.packb(found))

    with serve(converse, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"


@pytest.mark.parametrize("kind", ["stateful", "history", "residual"])
def test_a_served_policy_acts_as_it_does_here(tmp_path, kind):
    sim = LineConfig(slots=3, goal=1.5)
    agent = {
        "stateful": lambda: Counting(0.3),
        "history": lambda: deploy(Remembering(), FlowSDEConfig()),
        "residual": lambda: start(ResidualConfig(), sim.spec(), tmp_path, CountingConfig()).agent,
    }[kind]()
    with served(agent) as url:
        there = executed(sim, remote(url), 4)
    here = executed(sim, agent, 4)
    assert here.keys() == there.keys()
    for episode, actions in here.items():
        np.testing.assert_allclose(there[episode], actions, atol=1e-5)


def test_mini_gives_the_same_episodes_through_a_server():
    sim = TabletopConfig(workers=0, slots=1, tasks=0, max_steps=10)
    agent = deploy(MiniConfig().load(sim.spec(), CPU), FlowSDEConfig())
    with served(agent, sim.spec()) as url:
        assert executed(sim, remote(url, sim.spec()), 2) == executed(sim, agent, 2)


def test_a_connection_ends_with_its_episode_and_noise_repeats():
    sim = LineConfig(slots=2)
    with served(deploy(GaussianFlow(), FlowSDEConfig()), clients=8) as url:
        assert executed(sim, remote(url), 15) == executed(sim, remote(url), 15)


@pytest.mark.slow
def test_a_remote_policy_is_a_residuals_base_and_the_result_finds_a_moved_server(tmp_path):
    job = (LINE, "eval.episodes=4", "eval.videos=0", "device=cpu")
    learning = ("algo=residual", "algo.iterations=2", "algo.warmup_actions=0", "algo.critic_only_updates=0")
    learning += "algo.base_episodes=0", "algo.critic_skill=null"  # so that the actor learns at once
    with served(Counting(0.45)) as url:
        summary = vla_rl.train(
            *job, *learning, "val.episodes=0", "policy=remote", f"policy.url={url}", f"run.dir={tmp_path / 'run'}"
        )
        path = f"policy.path={summary.dir / 'policy'}"
        assert vla_rl.eval(*job, path, f"run.dir={tmp_path / 'same'}").eval == summary.after
    assert "policy_loss" in rows(summary.dir / "metrics.jsonl")[-1]
    with served(Counting(0.45)) as moved:
        assert vla_rl.eval(*job, path, f"policy.url={moved}", f"run.dir={tmp_path / 'moved'}").eval == summary.after


def test_a_stored_address_of_another_machine_is_never_contacted(tmp_path, monkeypatch):
    monkeypatch.setattr("vla_rl_policies.remote.Client", lambda *_: pytest.fail("It tried to connect."))
    stored = {"kind": "remote", "url": "ws://gpu.invalid:8000", "chunk": 1, "conventions": None}
    (tmp_path / "vla_rl.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match=r"name the server with policy\.url="):
        RemoteConfig(path=str(tmp_path)).load(LineConfig().spec(), CPU)


def test_what_does_not_fit_the_server_is_refused_at_loading():
    with served(deploy(GaussianFlow(), FlowSDEConfig())) as url:
        with pytest.raises(InputError, match="action size is 2 for the policy and 7"):
            remote(url, TabletopConfig().spec())
        with pytest.raises(InputError, match="at most the 2 actions"):
            remote(url, chunk=3)
    with pytest.raises(InputError, match="No policy server answers"):
        remote(url)
    with pytest.raises(InputError, match="must be such as ws://"):
        remote("127.0.0.1:8000")
    with plain_server(lambda _: {}) as url, pytest.raises(InputError, match=r"policy\.conventions=libero"):
        remote(url)


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        ({"actions": np.ones((10, 7))}, None),
        ({"actions": np.ones((10, 8))}, r"shape \(10, 8\)"),
        (None, r"silent for 3 s.*raise policy\.timeout_s"),
    ],
)
@pytest.mark.slow
def test_a_server_of_openpis_kind_gets_its_own_keys_and_is_held_to_a_deadline(answer, error):
    spec, received = LIKE_LIBERO, []
    seen, memories = probe_observation(spec, 1), [Memory(np.random.default_rng(0))]
    with plain_server(lambda message: received.append(message) or answer) as url:
        agent = remote(url, spec, conventions="libero", timeout_s=30 if answer else 0.3)
        if error:
            with pytest.raises(RunError, match=error):
                agent.act(seen, memories)
        else:
            assert agent.act(seen, memories).shape == (1, 5, 7)
        memories.clear()
    assert received[0].keys() == {"observation/image", "observation/wrist_image", "observation/state", "prompt"}
    assert (received[0]["observation/wrist_image"] == seen.images["wrist"][0, :, ::-1]).all()


def test_a_server_that_goes_away_stops_the_run_with_the_cause():
    seen, memories = probe_observation(LineConfig().spec(), 1), [Memory(np.random.default_rng(0))]
    with served(Counting(0.3)) as url:
        agent = remote(url)
        agent.act(seen, memories)
    with pytest.raises(RunError, match="is lost"):
        agent.act(seen, memories)


def test_only_the_first_request_is_given_time_for_a_compilation():
    spec, answers = LIKE_LIBERO, [None, {"actions": np.ones((10, 7))}]
    seen, memories = probe_observation(spec, 1), [Memory(np.random.default_rng(0))]

    def slowly(_):
        threading.Event().wait(0.6)
        return answers.pop()

    with plain_server(slowly) as url:
        agent = remote(url, spec, conventions="libero", timeout_s=0.5)
        assert agent.act(seen, memories).shape == (1, 5, 7)
        with pytest.raises(RunError, match=r"silent for 0\.5 s"):
            agent.act(seen, memories)


def test_a_server_too_busy_to_shake_hands_is_not_said_to_be_missing():
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(InputError, match=r"raise policy\.timeout_s"):
        remote(f"ws://127.0.0.1:{busy.getsockname()[1]}", timeout_s=0.02)


def test_a_server_with_other_weights_is_refused_when_stored_resumed_or_swapped(tmp_path):
    first, second = (deploy(GaussianFlow(), FlowSDEConfig()) for _ in range(2))
    with torch.no_grad():
        next(second.parameters()).add_(0.1)
    with served(first) as url, served(first) as moved, served(second) as other:
        agent = remote(url)
        agent.save(tmp_path)
        assert hash_policy(remote(moved, path=str(tmp_path))) == hash_policy(agent)
        with pytest.raises(InputError, match="has other weights"):
            remote(other, path=str(tmp_path))
        assert not same_hash(hash_policy(agent), hash_policy(remote(other)))
        stored = json.loads((tmp_path / "vla_rl.json").read_text())
        (tmp_path / "vla_rl.json").write_text(json.dumps({key: stored[key] for key in stored.keys() - {"hash"}}))
        assert remote(other, path=str(tmp_path)).chunk == agent.chunk
    with served(second, port=int(url.rpartition(":")[2])), pytest.raises(RunError, match="now has other weights"):
        agent.act(probe_observation(LineConfig().spec(), 1), [Memory(np.random.default_rng(0))])

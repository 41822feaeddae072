import pickle
import re
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, closing
from pathlib import Path

import msgpack
import numpy as np
import pytest
import torch
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import vla_rl
from tests.off_policy.toys import Counting, CountingConfig, start
from tests.serving.served import at, health, served
from tests.toy_sims import LineConfig
from tests.toys import GaussianFlow
from vla_rl.algorithms import ResidualConfig
from vla_rl.contracts import Episode, InputError, RunError
from vla_rl.policy import Memory
from vla_rl.policy.trained_in import write_trained_in
from vla_rl.runs.hashes import hash_checkpoint
from vla_rl.sampling import FlowSDEConfig
from vla_rl.sampling.deployment import deploy
from vla_rl.serving.batching import Batcher
from vla_rl.serving.client import Client
from vla_rl.serving.messages import Inputs, decode, encode
from vla_rl.serving.server import ServeConfig
from vla_rl_policies.mini import MiniConfig
from vla_rl_policies.remote import RemoteConfig
from vla_rl_sims.tabletop import TabletopConfig

pytestmark = pytest.mark.filterwarnings("ignore:connect.. must be used as a context manager")  # by openpi's client
KEY = "a-key-for-this-test-only"


class Fragile(Counting):
    """It waits for `open` and asks `inner`. Only then does it fail at x = 13, or give NaN at x = 7."""

    def __init__(self, inner):
        super().__init__(0)
        self.inner, self.label, self.chunk, self.conventions = inner, "fragile", inner.chunk, inner.conventions
        self.open, self.entered = threading.Event(), threading.Event()
        self.open.set()

    def act(self, observation, memories):
        self.entered.set()
        assert self.open.wait(60)
        actions, x = self.inner.act(observation, memories), observation.state["x"][:, 0]
        if (x == 13).any():
            raise KeyError("unlucky")
        return actions * np.where(x == 7, np.nan, 1)[:, None, None]


def chunk_number(answer):
    return round(10 * answer["actions"][0, 1])


@pytest.mark.slow
def test_the_command_serves_openpis_stock_client_in_both_layouts_and_ends_at_ctrl_c():
    sim = TabletopConfig(workers=0, slots=1)
    with sim.open() as env:
        seen = env.reset([0], [Episode("pick_place", 2, "val", 0)])
    agent = deploy(MiniConfig().load(sim.spec(), torch.device("cpu")), FlowSDEConfig())
    expected = agent.act(seen, [Memory(np.random.default_rng(5))])[0].clip(-1, 1)
    common = {"prompt": seen.instructions[0], "seed": np.int64(5), "reset": True}
    ours = {f"images/{role}": frames[0] for role, frames in seen.images.items()}
    ours |= {f"state/{name}": values[0] for name, values in seen.state.items()}
    # As openpi's LIBERO example does: raw frames are upside down, and it turns them by 180°.
    turned = {role: frames[0][::-1][::-1, ::-1] for role, frames in seen.images.items()}
    (quat,), state = seen.state["eef_quat"], seen.state
    turn = quat[:3] * 2 * np.arccos(quat[3]) / np.sqrt(1 - quat[3] ** 2)
    theirs = {"observation/image": turned["scene"], "observation/wrist_image": turned["wrist"]}
    theirs["observation/state"] = np.concatenate([state["eef_pos"][0], turn, state["finger_pos"][0]])

    command = [sys.executable, Path(__file__).parents[2] / "scripts" / "serve.py", "serve.port=0", "device=cpu"]
    hear_ctrl_c = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.default_int_handler)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **hear_ctrl_c) as process:
        try:
            client = WebsocketClientPolicy("127.0.0.1", int(re.search(r":(\d+)$", process.stdout.readline())[1]))
            assert client.get_server_metadata()["vla_rl"]["cameras"] == {"scene": [64, 64], "wrist": [64, 64]}
            for message in (ours, theirs):
                np.testing.assert_allclose(client.infer(message | common)["actions"][:2], expected, atol=1e-4)
            with pytest.raises(RuntimeError, match="lacks the key 'images/scene'"):
                client.infer(common)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 0
        finally:
            process.kill()


def test_each_connection_has_its_own_episode_which_a_reset_or_a_new_prompt_ends():
    with served(Counting(0.5)) as url:
        first, second = WebsocketClientPolicy(url), WebsocketClientPolicy(url)
        asked = [(first, at()), (first, at()), (second, at()), (first, at()), (first, at(reset=True))]
        asked += [(second, at()), (second, at(prompt="go on"))]
        assert [chunk_number(client.infer(message)) for client, message in asked] == [0, 1, 0, 2, 0, 1, 0]


def test_noise_differs_between_episodes_unless_they_give_one_seed():
    with served(deploy(GaussianFlow(), FlowSDEConfig())) as url:
        found = [WebsocketClientPolicy(url).infer(at(**seed))["actions"] for seed in ({}, {}, {"seed": 1}, {"seed": 1})]
    assert (found[0] != found[1]).all() and (found[2] == found[3]).all()


@pytest.mark.parametrize(
    ("inner", "x", "batch", "error"),
    [
        ("residual", 0, 3, None),
        ("residual", 7, 3, "non-finite"),
        ("residual", 13, 1, "unlucky"),
        ("flow", 13, 1, "unlucky"),
        ("remote", 13, 1, "unlucky"),
    ],
)
def test_what_arrives_meanwhile_is_one_batch_in_which_a_failure_harms_only_its_cause(
    tmp_path, monkeypatch, inner, x, batch, error
):
    submit, arrivals, spec = Batcher.submit, threading.Semaphore(0), LineConfig().spec()
    with ExitStack() as stack:
        if inner == "remote":
            url = stack.enter_context(served(Fragile(Counting(0.5))))
            agent = Fragile(RemoteConfig(url=url).load(spec, torch.device("cpu")))
        elif inner == "residual":
            agent = Fragile(start(ResidualConfig(), spec, tmp_path, CountingConfig()).agent)
        else:
            agent = Fragile(deploy(GaussianFlow(), FlowSDEConfig()))
        url = stack.enter_context(served(agent))
        alone, busy, early, odd, late = clients = [stack.enter_context(closing(Client(url, 60))) for _ in range(5)]

        def ask(client):
            client.send(at(seed=1))
            return client.receive()["actions"]

        for client in clients:
            ask(client)
        expected = ask(alone), ask(alone)
        agent.open.clear()
        agent.entered.clear()
        busy.send(at())
        assert agent.entered.wait(60)
        monkeypatch.setattr(Batcher, "submit", lambda *arguments: (submit(*arguments), arrivals.release()))
        for client in (early, odd, late):
            client.send(at(x if client is odd else 0))
            assert arrivals.acquire(timeout=60)
        agent.open.set()
        for client in (early, late):
            answer = client.receive()
            assert answer["server_timing"]["batch"] == batch
            np.testing.assert_allclose([answer["actions"], ask(client)], expected, atol=1e-6)
        if error:
            with pytest.raises(RunError, match=error):
                odd.receive()


def test_the_greeting_keeps_the_keys_that_clients_read():
    with served(agent := deploy(GaussianFlow(), FlowSDEConfig())) as url, closing(Client(url, 30)) as client:
        action = client.metadata["vla_rl"].pop("action")
    inputs = {"cameras": {"scene": [4, 6]}, "state": {"x": 1}, "history": 1}
    offers = {"plans": True, "takes_overlaps": True, "hash": hash_checkpoint(agent)}
    offers |= {"state_frame": None, "share": None, "rotation_share": None}
    assert client.metadata == {"vla_rl": {"protocol": 1, "label": "toy", "chunk": 2, "caveats": [], **inputs, **offers}}
    names = "size space frame mode rotation metres_per_unit radians_per_unit rate_hz gripper_close gripper_open"
    assert set(action) >= set(names.split())


@pytest.mark.slow
def test_the_limit_on_open_files_is_raised_or_else_limits_the_clients():
    script = """
import resource
from vla_rl.serving.client import allow_connections
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1000))
print(allow_connections(100), resource.getrlimit(resource.RLIMIT_NOFILE)[0], allow_connections(500))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["100", "600", "200"]


def test_a_nearly_unit_quaternion_is_made_one():
    seen = Inputs({}, {"eef_quat": 4}).read({"state/eef_quat": [1.04, 0, 0, 0], "prompt": "go"})
    assert seen.state["eef_quat"].tolist() == [[1, 0, 0, 0]]


def array(dtype="<f8", shape=(1,), data=bytes(8)):
    return msgpack.packb({"state/x": {b"__ndarray__": True, b"dtype": dtype, b"shape": shape, b"data": data}})


BAD = {
    "text": ("hello", "must be a binary msgpack map"),
    "pickle": (pickle.dumps(at()), "not msgpack"),
    "cut short": (encode(at())[:-9], "not msgpack"),
    "a list": (msgpack.packb([1]), "must hold a map"),
    "objects": (array(dtype="|O"), "only numbers and text"),
    "a false shape": (array(shape=(10**6, 10**6)), "not msgpack"),
    "many lists": (msgpack.packb({"a": [[[]] * 4000] * 10}), "too many entries"),
    "deep": (b"\x91" * 10_000 + b"\x00", "not msgpack"),
    "floats": (encode(at(**{"images/scene": np.zeros((4, 6, 3))})), "must be uint8"),
    "channels first": (encode(at(**{"images/scene": np.zeros((3, 4, 6), np.uint8)})), "must have [4, 6, 3]"),
    "nan": (encode(at(np.nan)), "state/x is not finite"),
    "huge": (encode(at(1e300)), "state/x is not finite"),
    "words": (encode(at(**{"state/x": "far"})), "array of numbers"),
    "no prompt": (encode(at(prompt=None)), "must hold the instruction"),
    "long prompt": (encode(at(prompt="go " * 400)), "1 to 1000 characters"),
    "seed": (encode(at(seed=-1)), "whole number"),
    "ragged": (encode(at(**{"state/x": [[1], [1, 2]]})), "array of numbers"),
    "no pixels": (encode(at(**{"images/scene": np.zeros((0, 6, 3), np.uint8)})), "must have [4, 6, 3]"),
    "one vector": (encode({"observation/state": np.zeros(8)}), "must have [1]: x (1)"),
}


def test_a_bad_message_gets_its_cause_and_harms_nobody_else():
    with served(deploy(GaussianFlow(), FlowSDEConfig())) as url, connect(url, proxy=None) as sender:
        good, again = WebsocketClientPolicy(url), WebsocketClientPolicy(url)
        expected = [again.infer(at(seed=3))["actions"] for _ in BAD]
        sender.recv(30)
        for (name, (data, cause)), actions in zip(BAD.items(), expected, strict=True):
            sender.send(data)
            assert cause in sender.recv(30), name
            assert (good.infer(at(seed=3))["actions"] == actions).all()
        sender.send(encode(at(**{"state/x": [0]}, prompt=b"go right")))
        assert decode(sender.recv(30))["actions"].shape == (2, 2)


def test_a_message_beyond_the_limit_ends_only_its_connection():
    with served(Counting(0.5), message_mib=0.01) as url, connect(url, proxy=None) as sender:
        good = WebsocketClientPolicy(url)
        sender.recv(30)
        with pytest.raises(ConnectionClosed, match="too big"):
            sender.send(bytes(20_000))
            sender.recv(30)
        assert chunk_number(good.infer(at())) == 0


def test_a_key_guards_all_but_the_health_check(monkeypatch):
    monkeypatch.setenv("VLA_RL_API_KEY", KEY)
    with served(Counting(0.5)) as url:
        assert chunk_number(WebsocketClientPolicy(url, api_key=KEY).infer(at())) == 0
        for wrong in (None, KEY[:-1]):
            with pytest.raises(InvalidStatus, match="401"):
                WebsocketClientPolicy(url, api_key=wrong)
        assert health(url)[0] == 200


def test_web_pages_and_clients_beyond_the_limit_are_turned_away():
    with served(Counting(0.5), clients=1, idle_s=3600) as url:
        with pytest.raises(InvalidStatus, match="403"):
            connect(url, origin="http://localhost", proxy=None)
        with closing(Client(url, 30)), pytest.raises(RunError, match=r"503.*serve\.clients"):
            Client(url, 30)


@pytest.mark.parametrize("key", ["", "short"])
def test_an_address_beyond_loopback_needs_a_real_key(monkeypatch, key):
    monkeypatch.setenv("VLA_RL_API_KEY", key)
    with pytest.raises(InputError, match="needs a key"):
        ServeConfig(host="0.0.0.0").key()
    assert ServeConfig(host="::1").key() == ServeConfig(host="localhost").key() == key


def test_a_port_in_use_is_refused_before_the_policy_loads():
    with served(Counting(0.5)) as url, pytest.raises(InputError, match=r"Choose another serve\.port"):
        vla_rl.serve("policy=pi0", f"serve.port={url.rpartition(':')[2]}")


@pytest.mark.parametrize("key", ["serve.batch", "serve.clients", "serve.message_mib", "serve.image_size"])
def test_an_absurd_size_is_refused_by_name(key):
    with pytest.raises(InputError, match=key):
        vla_rl.serve(f"{key}=1000000000", "serve.port=0")


def test_a_simulator_is_refused_for_a_policy_that_knows_its_own(tmp_path):
    spec = TabletopConfig().spec()
    MiniConfig().load(spec, torch.device("cpu")).save(tmp_path)
    write_trained_in(tmp_path, spec)
    with pytest.raises(InputError, match="sim keys would have no effect"):
        vla_rl.serve(f"policy.path={tmp_path}", "sim.image_size=32", "serve.port=0")

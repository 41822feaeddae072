"""The server beside clients that go silent, a log that nobody reads, and a policy that breaks."""

import gc
import re
import signal
import socket
import subprocess
import sys
import threading
import tracemalloc
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.off_policy.toys import Counting
from tests.serving.served import at, health, served
from tests.serving.test_server import Fragile
from vla_rl.contracts import RunError
from vla_rl.serving import server
from vla_rl.serving.client import Client


def ask(client, message=None):
    client.send(message or at())
    return client.receive()["actions"]


@pytest.fixture
def clock(monkeypatch):
    """By which clients are silent."""
    now = SimpleNamespace(s=0.0)
    monkeypatch.setattr(server, "time", SimpleNamespace(monotonic=lambda: now.s))
    return now


def test_a_silent_client_gives_way_only_to_a_newcomer_and_a_robot_between_episodes_last(clock):
    with served(Counting(0.5), clients=3) as url, ExitStack() as stack:

        def join():
            clock.s += 1
            return stack.enter_context(closing(Client(url, 60)))

        ask(robot := join())
        clock.s += 3600
        first, second = join(), join()
        assert health(url)[0] == 503
        with pytest.raises(RunError, match="503"):
            join()
        clock.s += 10
        assert health(url)[0] == 200
        with pytest.raises(InvalidStatus, match="403"):
            connect(url, origin="http://localhost", proxy=None)
        newcomer = join()
        with pytest.raises(RunError, match="is lost"):
            ask(first)
        assert all(len(ask(each)) for each in (second, robot, newcomer))


def test_a_client_that_waits_for_the_policy_is_not_silent(clock):
    with served(agent := Fragile(Counting(0.5)), clients=1) as url, closing(Client(url, 60)) as waiting:
        agent.open.clear()
        agent.entered.clear()
        waiting.send(at())
        assert agent.entered.wait(60)
        clock.s += 3600
        with pytest.raises(RunError, match="503"):
            Client(url, 60)
        agent.open.set()
        assert len(waiting.receive()["actions"])


def test_connections_that_never_shake_hands_are_bounded_and_keep_nobody_out():
    with served(Counting(0.5), clients=2) as url, ExitStack() as stack:
        robot = stack.enter_context(closing(Client(url, 60)))
        address = ("127.0.0.1", int(url.rpartition(":")[2]))
        mute = [stack.enter_context(socket.create_connection(address, 5)) for _ in range(150)]
        assert len(ask(stack.enter_context(closing(Client(url, 60))))) and len(ask(robot))
        mute[0].setblocking(False)
        assert mute[0].recv(1) == b""


def test_health_follows_a_policy_that_hangs_breaks_and_recovers(monkeypatch):
    with served(agent := Fragile(Counting(0.5))) as url, closing(Client(url, 60)) as client:
        with pytest.raises(RunError, match="unlucky"):
            ask(client, at(13))
        assert health(url)[0] == 200  # only that observation is at fault

        inner, agent.inner = agent.inner, None
        with pytest.raises(RunError):
            ask(client)
        assert health(url)[0] == 503
        agent.inner = inner
        assert health(url)[0] == 200

        agent.open.clear()
        agent.entered.clear()
        client.send(at())
        assert agent.entered.wait(60)
        monkeypatch.setattr(server, "_STUCK_S", 0)
        status, text = health(url)
        agent.open.set()
        assert status == 503 and "has not returned" in text


def test_idle_clients_do_not_keep_their_last_message_in_memory():
    size, message = 6 * 2**20, at(**{"images/scene": np.zeros((1024, 2048, 3), np.uint8)})
    with served(Counting(0.5)) as url, ExitStack() as stack:
        idle = [stack.enter_context(closing(Client(url, 60))) for _ in range(8)]
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        for client in idle:
            ask(client, message)
        for _ in range(600):  # the last pongs may be on their way
            gc.collect()
            if tracemalloc.get_traced_memory()[0] < 2 * size:
                break
            threading.Event().wait(0.02)
        assert tracemalloc.get_traced_memory()[0] < 2 * size


@pytest.mark.slow
@pytest.mark.parametrize("log", ["unread", "closed"])
def test_the_command_outlives_its_log_and_still_ends_at_a_signal(log):
    command = [sys.executable, Path(__file__).parents[2] / "scripts" / "serve.py", "serve.port=0", "device=cpu"]
    frame = np.zeros((64, 64, 3), np.uint8)
    state = {"state/eef_pos": [0.45, 0, 0.2], "state/eef_quat": [1, 0, 0, 0], "state/finger_pos": [0.04, -0.04]}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            url = re.search(r"ws://\S+", process.stdout.readline())[0]
            if log == "closed":
                process.stdout.close()
            with closing(Client(url, 60)) as client:
                for _ in range(1500):  # more than the pipe and the queue hold
                    with pytest.raises(RunError, match="lacks the key"):
                        ask(client, {"x" * 300: 0})
                frames = {"images/scene": frame, "images/wrist": frame}
                assert len(ask(client, frames | state | {"prompt": "unheard" * 100}))  # which the policy warns of
                process.send_signal(signal.SIGTERM)
                assert process.wait(60) == 0
        finally:
            process.kill()

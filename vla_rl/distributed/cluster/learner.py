"""What a learner actor does: the same job as a local process."""

import os
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path

import ray
import torch
from torch.distributed import TCPStore

from vla_rl.distributed.cluster import nodes
from vla_rl.distributed.cluster.actors import Pulse, Role
from vla_rl.distributed.cluster.inference import RemotePlayers
from vla_rl.distributed.cluster.simulators import describe_apart, open_simulators
from vla_rl.distributed.config import RayRuntime
from vla_rl.distributed.group import host_store, joined
from vla_rl.distributed.team import Team
from vla_rl.rollout.play import OnFinish, Outcome
from vla_rl.runs.device import set_up
from vla_rl.runs.folder import RunFolder
from vla_rl.runs.job import work
from vla_rl.runs.member import require_seen
from vla_rl.runs.players import LocalPlayers, Players
from vla_rl.runs.progress import Display
from vla_rl.runs.settings import Learning
from vla_rl.runs.summary import Summary
from vla_rl.stop import Stop

Line = tuple[str, str | None]
Address = tuple[str, int]


class _Relayed(Display):
    def __init__(self) -> None:
        super().__init__(bars=False)
        self.lines: deque[Line] = deque()

    def say(self, text: str, style: str | None = None) -> None:
        self.lines.append((text, style))

    @contextmanager
    def episodes(self, title: str, total: int, earlier: Sequence[Outcome] = ()) -> Iterator[OnFinish]:
        yield Pulse.beat


class Learner(Role):
    def __init__(self, settings: Learning, runtime: RayRuntime, device: torch.device, rank: int) -> None:
        self._settings, self._runtime, self._device, self._rank = settings, runtime, device, rank
        self._display, self._stop = _Relayed(), Stop()
        self._timeout = timedelta(seconds=runtime.timeout_s)
        self._store: TCPStore | None = None

    def news(self) -> tuple[list[Line], bool]:
        """What it has said, and whether it is writing a checkpoint."""
        return [self._display.lines.popleft() for _ in range(len(self._display.lines))], self._stop.saving

    def interrupt(self) -> bool:
        return self._stop.ask()

    def listen(self) -> Address:
        """Where the learners meet. It is on this node's address alone, so a local cluster stays on loopback."""
        host = ray.util.get_node_ip_address()
        self._store = host_store(host, 0, self._timeout)
        return host, self._store.port

    def see(self, file: Path) -> None:
        require_seen(file)

    def run(self, folder: RunFolder, meeting: Address | None, elapsed_s: float) -> Summary:
        started, runtime = time.monotonic() - elapsed_s, self._runtime
        set_up(self._device, nodes.policies_here(self._device.type, runtime.count_actors()))
        describe_apart(self._settings.place)  # the command's node may have other GPUs, or none
        if meeting is not None and meeting[0] == "127.0.0.1":
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        store = self._store if meeting is None or not self._rank else TCPStore(*meeting, timeout=self._timeout)
        with joined(runtime, self._device, self._rank, runtime.learners, store) as team:
            players = partial(self._open_players, team)
            return work(self._settings, folder, team, self._device, players, self._display, self._stop, started)

    def _open_players(self, team: Team) -> Players:
        settings, runtime = self._settings, self._runtime
        if runtime.placement != "shared":
            return RemotePlayers(settings, runtime, team, self._device)
        return LocalPlayers(settings, open_simulators(settings.place, runtime, team.rank, team.size), self._device)

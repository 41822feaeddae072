"""One learner's part in a run. The first is called by the training loop, and has the others do as it does."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch

from vla_rl.algorithms.base import Iteration, Setup
from vla_rl.contracts import InputError, Robot, RunError
from vla_rl.distributed.group import LearnerGroup, RankLost
from vla_rl.distributed.shards import read_rows, write_rows
from vla_rl.evaluation.evaluate import EvalRequest
from vla_rl.rollout.play import OnFinish, Outcome, noop
from vla_rl.rollout.recording import journal_of
from vla_rl.runs.folder import RunFolder, Summary
from vla_rl.runs.hashes import hash_policy
from vla_rl.stop import Stop
from vla_rl.storage import check_tensors, damaged, read_tensors, write_tensors
from vla_rl.training.backend import EnvStats, RolloutBackend
from vla_rl.training.settings import RLSettings

_STATE, WEIGHTS = "algorithm.safetensors", "weights.safetensors"


class Member:
    """Constructing it writes nothing, and waits for no other learner."""

    def __init__(
        self,
        settings: RLSettings,
        ranks: LearnerGroup,
        players: RolloutBackend,
        device: torch.device,
        folder: RunFolder,
        stop: Stop,
    ) -> None:
        self.ranks, self.players, self._stop, env = ranks, players, stop, players.env
        self.robot = robot = env if isinstance(env, Robot) else None
        setup = Setup(
            env.spec, settings.policy, settings.sampler, settings.demonstrations, settings.seed, device, folder.replay
        )
        setup = replace(setup, halt=robot.halt if robot else None, ranks=ranks, validates=settings.val.episodes > 0)
        self.algorithm = settings.algo.start(setup)
        self.policy, self._agent = self.algorithm.policy, self.algorithm.agent
        if robot:
            self._agent = robot.pace(self._agent)
            robot.record(journal_of(folder.recorded, env.spec).add)
        self.plan = self.algorithm.prepare(env)
        self._busy = False  # whether the others are within a command, and so hear no new one

    def close(self) -> None:
        self.algorithm.close()

    def follow(self) -> Summary:
        """Do what the first learner says, and end as it does."""
        self._stop.waits = True
        while isinstance(word := self.ranks.broadcast(None), tuple):
            getattr(self, word[0])(*word[1:])
        if isinstance(word, BaseException):
            raise word
        return word

    def dismiss(self, ending: Summary | BaseException) -> None:
        """Where the others cannot be told, they find this one gone."""
        if not self._busy and isinstance(ending, Summary | InputError | RunError | KeyboardInterrupt):
            with suppress(RankLost):
                self.ranks.broadcast(ending)

    def base_hash(self) -> str:
        with self._all("base_hash"):
            hashes = self.ranks.all_gather(hash_policy(self.policy))
        if len(set(hashes)) > 1:
            raise InputError(
                "The learners loaded different starting weights. Give all of them the same policy.path, and seed "
                "whatever a policy of your own initialises."
            )
        return hashes[0]

    def require_shared(self, file: Path) -> None:
        with self._all("require_shared", file):
            self.ranks.run_or_fail_all(lambda: require_seen(file))

    def iterate(self, number: int, on_finish: OnFinish = noop) -> tuple[Iteration, EnvStats]:
        with self._all("iterate", number):
            result = self.algorithm.iterate(self.players.rewarding, number, on_finish)
            self._stop.waits = self.robot is None  # an arm stops at once
            if any(self.ranks.all_gather(self._stop.asked)):
                self._stop.ask()
            return result, EnvStats.of(self.ranks.all_gather(self.players.tally()))

    def evaluate(self, trial: EvalRequest, on_finish: OnFinish = noop) -> list[Outcome]:
        ranks = self.ranks
        with self._all("evaluate", trial):
            own = ranks.run_or_fail_all(
                lambda: self.players.evaluate(trial.part(ranks.rank, ranks.size), self._agent, on_finish)
            )
            others = [outcome for theirs in ranks.all_gather(own)[1:] for outcome in theirs]
        for outcome in others:
            on_finish(outcome)
        return trial.in_order(own + others)

    def save(self, folder: Path) -> None:
        with self._all("save", folder):
            self._stop.saving = True
            self.ranks.run_or_fail_all(lambda: self._write(folder))
            self._stop.saving = not self.ranks.rank  # the first has more to write

    def verify(self, folder: Path) -> tuple[list[str], int]:
        """Refuse a checkpoint with a missing or damaged file, and return the algorithm's `missing`. It is local."""
        for file in sorted({folder / WEIGHTS, *folder.glob("[!.]*.safetensors")} - {folder / _STATE}):
            read_tensors(file)
        if shards := self.algorithm.shards:
            read_rows(folder, 0, shards)
        state = read_tensors(folder / _STATE)
        try:
            return self.algorithm.missing(state)
        except (KeyError, ValueError) as error:
            raise damaged(folder / _STATE, "its tensors are not this algorithm's") from error

    def load_state(self, folder: Path) -> None:
        with self._all("load_state", folder):
            self.ranks.run_or_fail_all(lambda: self._read_state(folder))

    def load_weights(self, folder: Path) -> None:
        with self._all("load_weights", folder):
            self.ranks.run_or_fail_all(lambda: self._read_weights(folder / WEIGHTS))

    def _write(self, folder: Path) -> None:
        algorithm, rank = self.algorithm, self.ranks.rank
        state = algorithm.state()
        divided = {name: state.pop(name) for name in list(state) if algorithm.divisible(name)}
        if rank < algorithm.shards:
            write_rows(folder, divided, rank, algorithm.shards)
        if not rank:
            write_tensors(folder / _STATE, state)
            write_tensors(folder / WEIGHTS, self.policy.learned())

    def _read_state(self, folder: Path) -> None:
        shards = self.algorithm.shards
        try:
            divided = read_rows(folder, self.ranks.rank % shards, shards) if shards else {}
            self.algorithm.load_state(read_tensors(folder / _STATE, verify=False) | divided)
        except (KeyError, ValueError, RuntimeError) as error:
            raise damaged(folder / _STATE, "its tensors, or a shard's, are not this algorithm's") from error

    @torch.no_grad()
    def _read_weights(self, path: Path) -> None:
        stored, learned = read_tensors(path), self.policy.learned()
        check_tensors(path, stored, learned)
        for name, weight in learned.items():
            weight.copy_(stored[name])

    @contextmanager
    def _all(self, method: str, *arguments: object) -> Iterator[None]:
        self._busy = True
        if not self.ranks.rank:
            self.ranks.broadcast((method, *arguments))
        yield
        self._busy = False


def require_seen(file: Path) -> None:
    """`file` has just been written on another machine."""
    with suppress(OSError):
        list(file.parent.iterdir())  # makes NFS look again
    if not file.exists():
        raise InputError(f"Not all machines see {file.parent}. Put run.dir on a file system that they share.")

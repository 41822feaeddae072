"""Seeded faults for every command that does long work, and what it means to have survived one."""

import json
import shutil
import signal
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from tests.runs.toy_runs import assert_same_run, rows
from tests.survival.faulty import plant
from tests.survival.sittings import REFUSALS, sit
from vla_rl.data.config import DataConfig
from vla_rl.data.reading import read_demonstrations
from vla_rl.runs.checkpoints import saved_numbers
from vla_rl.runs.loggers import LoggerConfig
from vla_rl.storage import read_tensors

_SIM = "sim._target_=tests.survival.faulty.FaultyLineWithExpert sim.workers=1 sim.timeout_s=4 sim.restarts=9"
_FLOW = "policy._target_=tests.toys.ToyConfig device=cpu"
_TRAIN = f"train {_SIM} eval.episodes=3 eval.videos=0 val.episodes=3 val.every=2 algo.iterations=6 algo.patience=null"
# With one slot, no batch depends on which episodes a fault has left to play, and so no rounding does.
_OFF_POLICY = f"{_TRAIN} sim.slots=1 algo.episodes=3 algo.warmup_actions=20 algo.critic_only_updates=4"
_OFF_POLICY += " algo.hidden=16 algo.batch_size=8 algo.update_ratio=0.5 algo.replay_steps=40"
_SFT = "sft data.path={data} sft.steps=14 sft.batch_size=4 device=cpu"
JOBS = {
    "ppo": f"{_TRAIN} {_FLOW} algo.episodes=8 algo.critic_warmup=1 algo.learning_rate=0.01",
    "residual": f"{_OFF_POLICY} {_FLOW} algo=residual",
    "dsrl": f"{_OFF_POLICY} {_FLOW} algo=dsrl",
    "rlpd": f"{_OFF_POLICY} device=cpu algo=rlpd algo.image_size=16 data.path={{data}}",
    "sft": f"{_SFT} {_FLOW} sft.learning_rate=0.05",
    "eval": f"eval {_SIM} {_FLOW} policy.mean=0.42 eval.episodes=10 eval.videos=0",
    "collect": f"collect {_SIM} data.episodes_per_task=4",
}
_ANYWHERE = "killed", "SIGTERM", "SIGHUP", "closed pipe", *REFUSALS
_OF_WORKERS = "killed worker", "frozen worker"
_AFTER_A_KILL = "damaged checkpoint", "damaged replay", "cut episodes.jsonl", "cut metrics.jsonl"
_LAST_CALL = {"start": 1, "reset": 6, "step": 24}  # a worker makes at least these in each whole job
FAULTS = *_ANYWHERE, *_OF_WORKERS, *_AFTER_A_KILL, "dead logger"


def faults_of(job):
    on_policy = [fault for fault in FAULTS if fault != "damaged replay"]
    return {
        "ppo": on_policy,
        "sft": [*_ANYWHERE, "damaged checkpoint", "cut metrics.jsonl"],
        "eval": [*_ANYWHERE, *_OF_WORKERS, "cut episodes.jsonl"],
        "collect": [*_ANYWHERE, *_OF_WORKERS],
    }.get(job, list(FAULTS))


@dataclass
class DyingLogger(LoggerConfig):
    when: str = "log"

    @contextmanager
    def open(self, folder, settings, iteration):
        def die(when):
            if when == self.when:
                raise ConnectionResetError("its service is gone")

        die("open")
        yield lambda iteration, metrics: die("log")
        die("close")


def damage(file, how):
    """As a failing disk or a broken copy leaves a file."""
    content = file.read_bytes()
    if how == "missing":
        file.unlink()
    elif how == "truncated":
        file.write_bytes(content[: len(content) // 2])
    else:  # past a tensor file's header, which shows damage by itself
        header = 8 + int.from_bytes(content[:8], "little") if file.suffix == ".safetensors" else 0
        file.write_bytes(content[:header].ljust(len(content), b"\0"))


def cut(file, where):
    content = file.read_bytes()
    file.write_bytes(content[: {"last line": max(len(content) - 9, 0), "half": len(content) // 2, "empty": 0}[where]])


def snapshot(folder):
    """A lock that a kill has left is no part of the run."""
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*") if path.name != ".lock"}


@dataclass
class Job:
    """A command, and the folder of one run of it that met no fault."""

    name: str
    words: list[str]
    whole: Path
    moments: int = 0

    @classmethod
    def unbroken(cls, name, folder):
        """`collect` comes first, where `sft` or `rlpd` is to learn from its dataset."""
        job = cls(name, [word.format(data=folder / "collect") for word in JOBS[name].split()], folder / name)
        sitting = sit(job.command(job.whole), job.whole)
        assert sitting.status == 0, sitting.output
        job.moments = len(sitting.moments)
        return job

    def command(self, folder):
        if self.name == "collect":
            return [*self.words, f"data.path={folder}"]
        return [*self.words, f"run.dir={folder}", f"run.resume={(folder / 'config.yaml').exists()}"]

    def assert_same(self, folder):
        if self.name == "collect":
            np.testing.assert_equal(_demonstrations(folder), _demonstrations(self.whole))
        elif self.name == "sft":
            assert rows(folder / "metrics.jsonl") == rows(self.whole / "metrics.jsonl")
            ours, theirs = (load_file(each / "policy" / "toy.safetensors") for each in (folder, self.whole))
            torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
        elif self.name == "eval":
            assert rows(folder / "episodes.jsonl") == rows(self.whole / "episodes.jsonl")
        else:
            assert_same_run(folder, self.whole)
        if self.name != "collect":
            assert _verdicts(folder) == _verdicts(self.whole) and (folder / "report.html").exists()
        left = [*folder.parent.rglob(".*"), *folder.parent.glob(f"{folder.name}?*")]
        assert not left, f"something was left half done: {left}"


def _demonstrations(folder):
    episodes = read_demonstrations(DataConfig(path=str(folder))).episodes
    return {str(each.episode): (each.actions, vars(each.observations())) for each in episodes}


def _verdicts(folder):
    summary = json.loads((folder / "summary.json").read_text())
    return [summary.get(key) for key in ("before", "after", "eval", "env_steps", "kept_iteration", "policy")]


@dataclass
class Trial:
    """Runs of one job in `home`. Each goes on from fault to fault until it ends, and is then compared."""

    job: Job
    home: Path
    rng: object
    small_disk: bool = False  # whether `home` is on one, which is then really filled
    cpu_s: float = 0.0
    story: list[str] = field(default_factory=list)

    def survive(self, faults):
        """Every one of them strikes: one that finds nothing to strike is tried again."""
        self._begin()
        try:
            for fault in faults:
                if not any(self._strike(fault) for _ in range(50)):
                    raise AssertionError(f"{fault} never struck")
            if self._passed:
                self._end(self._sit())
        except AssertionError as error:
            raise AssertionError(f"{self.job.name} in {self.home}, after {self.story}: {error}") from error
        shutil.rmtree(self.home)

    def _begin(self):
        shutil.rmtree(self.home, ignore_errors=True)
        self._folder, self._notes = self.home / "work" / "run", self.home / "notes"
        self._folder.parent.mkdir(parents=True)
        self._passed, self._damaged = 0, False  # moments of this run so far; whether it has lost a checkpoint
        self._saved = 0  # the iteration or step from which it must go on, at the least

    def _end(self, sitting):
        published = self.job.name == "collect" and sitting.status == 2 and "in use" in sitting.output
        assert sitting.status == 0 or published, sitting.output
        self.job.assert_same(self._folder)
        self.story.append("the end")
        self._begin()

    def _sit(self, fault=None, at=0, more=()):
        filler = self.home / "filler" if self.small_disk and fault == "full disk" else None
        sitting = sit([*self.job.command(self._folder), *more], self._folder, fault, at, self._notes, filler)
        if filler is not None:
            filler.unlink(missing_ok=True)
        self.cpu_s += sitting.cpu_s
        assert all(number > self._saved for number in sitting.done()), f"saved work was done again: {sitting.output}"
        return sitting

    def _strike(self, fault):
        if fault in _OF_WORKERS:
            return self._strike_worker(fault)
        if fault == "dead logger":
            when = self.rng.choice(["open", "log", "close"])
            self.story.append(f"a logger dead at {when}")
            sitting = self._sit(more=[f"logger._target_={__name__}.DyingLogger", f"logger.when={when}"])
            self._end(sitting)
            return "The logger failed" in sitting.output
        if fault in _ANYWHERE:
            return self._interrupt(fault)
        if fault.startswith("damaged") and self._damaged:  # a run can lose only one of its two checkpoints
            self._end(self._sit())
        return self._interrupt("killed") and self._spoil(fault)

    def _strike_worker(self, fault):
        where = self.rng.choice(list(_LAST_CALL))
        plant(self._notes, [(fault.split()[0], where, call := self.rng.randint(1, _LAST_CALL[where]))])
        self.story.append(f"{fault} at {where} {call}")
        sitting, struck = self._sit(), not any(self._notes.iterdir())
        self._end(sitting)
        return struck

    def _interrupt(self, fault):
        at = self.rng.randrange(max(self.job.moments - self._passed, self.job.moments // 4))
        sitting = self._sit(fault, at)
        struck = len(sitting.moments) > at
        self.story.append(f"{fault} at {sitting.moments[at] if struck else 'no moment'}")
        if not struck or sitting.status == 0 or (sitting.status == 2 and "in use" in sitting.output):
            assert not (struck and fault == "killed"), sitting.output
            if struck and fault in REFUSALS:  # too late to matter, or only the tidying was refused
                sitting, struck = self._sit(), False
            self._end(sitting)
            return struck

        expected = {"killed": [-signal.SIGKILL], "SIGTERM": [1], "SIGHUP": [1], "closed pipe": []}.get(fault, [1, 2])
        assert sitting.status in expected, f"status {sitting.status}: {sitting.output}"
        assert fault not in REFUSALS or "Error: Cannot " in sitting.output, sitting.output
        self._passed += at + 1
        self._saved = max(saved_numbers(self._folder / "checkpoints"), default=0) * (not self._damaged)
        if fault in ("SIGTERM", "SIGHUP") and not (self._folder / "summary.json").exists():
            newest = max(saved_numbers(self._folder / "checkpoints"), default=0)
            assert newest >= max(sitting.done(), default=0), f"training was lost: {sitting.output}"
        for file in self._folder.glob("policy/**/*.safetensors"):
            read_tensors(file)
        return True

    def _spoil(self, fault):
        """Returns whether there was anything to spoil."""
        folder, rng = self._folder, self.rng
        if fault.startswith("cut"):
            if not (file := folder / fault.split()[1]).exists() or not file.stat().st_size:
                return False
            if self.job.name == "sft" and not (folder / "checkpoints").exists():  # it had finished
                return False
            cut(file, where := rng.choice(["last line", "half", "empty"]))
            self.story.append(f"{fault} ({where})")
            return True

        saved = sorted(saved_numbers(folder / "checkpoints"))
        if len(saved) < 2 or self._damaged or (folder / "summary.json").exists():
            return False
        previous, newest = (folder / "checkpoints" / f"{number:06d}" for number in saved[-2:])
        files = sorted([*newest.glob("*.safetensors"), newest / "counters.json"])
        if fault == "damaged replay":  # an episode that only the newest needs, or none yet
            first = load_file(previous / "algorithm.safetensors")["replay:episodes"][1]
            files = [file for file in sorted(folder.glob("replay/episodes/[0-9]*")) if int(file.stem) >= first]
        if not files:
            return False
        damage(file := rng.choice(files), how := rng.choice(["zeroed", "truncated", "missing"]))
        self.story.append(f"{file.relative_to(folder)} {how}")
        self._damaged, self._saved = True, saved[-2]
        return True

"""Folders that are not quite empty or do not stay, and output that nobody reads."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

import vla_rl
from tests.distributed.launch import ROOT
from tests.runs.toy_runs import train
from tests.survival.trials import snapshot
from tests.toys import ARGUMENTS
from vla_rl.algorithms.ppo import PPO
from vla_rl.runs.progress import Display
from vla_rl.streams import ignore_output_errors

SHORT = "algo.iterations=2", "algo.episodes=4", "eval.episodes=2", "eval.videos=0", "val.episodes=2"


@contextmanager
def unread():
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as stream:
        yield stream


def test_what_a_machine_leaves_in_a_new_folder_stays_beside_the_run(tmp_path):
    (tmp_path / "lost+found").mkdir()
    for name in (".DS_Store", "train.log", "slurm-12.out", "log.txt"):
        (tmp_path / name).write_text(name)
    before = snapshot(tmp_path)
    train(tmp_path, *SHORT)
    assert snapshot(tmp_path).items() > before.items() and (tmp_path / "report.html").exists()


@pytest.mark.parametrize("inside", ["", "runs/first"])
def test_a_link_to_nowhere_is_refused_by_name(tmp_path, inside):
    (tmp_path / "scratch").symlink_to(tmp_path / "unmounted")
    with pytest.raises(vla_rl.InputError, match=r"scratch is a link to .*unmounted, which does not exist"):
        train(tmp_path / "scratch" / inside, *SHORT)
    (tmp_path / "unmounted").mkdir()
    assert train(tmp_path / "scratch" / inside, *SHORT).after


def test_a_folder_that_is_moved_away_is_not_made_anew_and_goes_on_where_it_is(tmp_path, monkeypatch):
    iterate = PPO.collect

    def move(self, *arguments):
        shutil.move(tmp_path / "run", tmp_path / "moved")
        return iterate(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(vla_rl.RunError, match="deleted, moved or unmounted"):
        patch.setattr(PPO, "collect", move)
        train(tmp_path / "run", *SHORT)
    assert not (tmp_path / "run").exists()
    assert vla_rl.train(f"run.dir={tmp_path / 'moved'}", "run.resume=true").after


def test_a_finished_evaluation_stays_as_it_is(tmp_path):
    first = vla_rl.eval(*ARGUMENTS, "eval.episodes=3", "eval.videos=0", f"run.dir={tmp_path}")
    before = snapshot(tmp_path)
    again = vla_rl.eval(f"run.dir={tmp_path}", "run.resume=true", "sim.slots=2")
    assert snapshot(tmp_path) == before and again.eval == first.eval


def test_a_program_that_calls_a_command_outlives_its_reader(monkeypatch):
    with unread() as stream:
        monkeypatch.setattr(sys, "stdout", stream)
        Display().say("to nobody")
        print("and the caller's own text", flush=True)
        assert os.path.samestat(os.fstat(stream.fileno()), os.stat(os.devnull))  # noqa: PTH116


def test_printing_outlives_a_terminal_that_has_hung_up(monkeypatch):
    master, terminal = os.openpty()
    os.close(master)
    with os.fdopen(terminal, "w") as stream:
        monkeypatch.setattr(sys, "stderr", stream)
        with ignore_output_errors():
            print("to nobody", file=sys.stderr)
        assert sys.stderr is stream and not stream.isatty()


@pytest.mark.parametrize(("words", "status"), [(["--help"], 0), (["no-such-command"], 2)])
def test_the_exit_status_does_not_depend_on_a_reader(words, status):
    program = "import sys; from vla_rl.cli.main import main; sys.exit(main())"
    with unread() as stream:
        ended = subprocess.run([sys.executable, "-c", program, *words], cwd=ROOT, stdout=stream, stderr=stream)
    assert ended.returncode == status

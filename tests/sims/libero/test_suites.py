"""The task lists and start states, against LIBERO's own benchmark classes."""

import os
import pickle
import zipfile

import numpy as np
import pytest

from vla_rl.contracts import InputError
from vla_rl_sims.libero import LiberoConfig
from vla_rl_sims.libero.assets import local_assets
from vla_rl_sims.libero.simulation import import_libero
from vla_rl_sims.libero.suites import bddl_file, official_states, read_states

pytestmark = [pytest.mark.libero, pytest.mark.slow]


@pytest.mark.parametrize(
    ("suite", "count", "limit"),
    [
        ("libero_spatial", 10, 220),
        ("libero_object", 10, 280),
        ("libero_goal", 10, 300),
        ("libero_10", 10, 520),
        ("libero_90", 90, 400),
    ],
)
def test_every_task_has_liberos_instruction_scene_and_fifty_states(suite, count, limit):
    import_libero(local_assets(None))
    from libero.libero.benchmark import get_benchmark

    theirs = get_benchmark(suite)()
    tasks = LiberoConfig(suite=suite).spec().tasks
    assert [task.index for task in tasks] == list(range(count)) and theirs.n_tasks == count
    for task, expected in zip(tasks, theirs.tasks, strict=True):
        assert (task.name, task.instruction) == (expected.name, expected.language)
        assert (task.max_steps, task.test_states) == (limit, 50)
        assert bddl_file(suite, task.index).samefile(theirs.get_task_bddl_file_path(task.index))
        states = official_states(suite, task.index)
        assert len(states) == 50 and np.array_equal(states, theirs.get_task_init_states(task.index))


def test_a_state_file_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with zipfile.ZipFile(tmp_path / "states", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(Payload()))
    with pytest.raises(InputError, match="mkdir"):
        read_states(tmp_path / "states")
    assert not (tmp_path / "ran").exists()


def test_a_truncated_state_file_is_refused(tmp_path):
    (tmp_path / "states").write_bytes(b"PK\x03\x04")
    with pytest.raises(InputError, match="Reinstall hf-libero"):
        read_states(tmp_path / "states")

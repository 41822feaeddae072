import pytest

from tests.data import script
from vla_rl.contracts import InputError
from vla_rl.data.config import DataConfig
from vla_rl.data.lerobot.writer import DatasetWriter
from vla_rl.data.reading import read_demonstrations
from vla_rl.policy.conventions import LIBERO


def recording(root, successes, group="robot"):
    """The two tasks take turns."""
    journal = DatasetWriter(root, script.spec(group), LIBERO, video=False)
    for number, success in enumerate(successes):
        script.record(journal, number, success, rows=2)
    return root


def imitated(path, **keys):
    return read_demonstrations(DataConfig(path=str(path), **keys), to_imitate=True)


@pytest.mark.parametrize(
    ("group", "failures", "to_imitate", "used"),
    [
        ("robot", None, True, False),
        ("robot", None, False, True),
        ("robot", True, True, True),
        ("sim", None, True, False),
        ("sim", False, False, False),
    ],
)
def test_known_failures_are_kept_from_imitation_unless_the_key_says(tmp_path, group, failures, to_imitate, used):
    path = str(recording(tmp_path, [False, True, True], group))
    data = read_demonstrations(DataConfig(path=path, failures=failures), to_imitate)
    assert [each.success for each in data.episodes] == [False] * used + [True, True]
    assert data.notes[0].startswith("1 ") and ("left out" in data.notes[0]) != used


def test_episodes_per_task_counts_successes(tmp_path):
    recording(tmp_path, [False, True, True, True])
    assert [each.success for each in imitated(tmp_path, episodes_per_task=1).episodes] == [True, True]
    with pytest.raises(InputError, match="1 successes of 'open the drawer'"):
        imitated(tmp_path, episodes_per_task=2)


def test_a_task_without_a_success_is_dropped_and_no_success_at_all_is_refused(tmp_path):
    data = imitated(recording(tmp_path / "some", [False, True]))
    assert [task.name for task in data.spec.tasks] == [script.TEXTS[1]] and "no success of 'open" in data.notes[0]
    with pytest.raises(InputError, match=r"No episode .* data.failures=true"):
        imitated(recording(tmp_path / "none", [False, False]))


def test_a_runs_folder_stands_for_its_recording(tmp_path):
    recording(tmp_path / "recorded", [True])
    assert len(imitated(tmp_path).episodes) == 1

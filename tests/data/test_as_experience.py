import pytest
import torch

from tests.data import script
from vla_rl.algorithms.off_policy.agent import EncodedObservation
from vla_rl.algorithms.off_policy.demonstrations import as_experience
from vla_rl.data.lerobot.writer import DatasetWriter
from vla_rl.policy.conventions import LIBERO


class Watcher:
    """As much of an agent as watches: it perceives the gripper's position."""

    history, chunk, conventions, kept = 1, 1, LIBERO, None
    device, sees_time_left = torch.device("cpu"), False

    def observe(self, observation, memories, known):
        self.encoded = EncodedObservation(
            torch.tensor(observation.state["eef_pos"]), torch.zeros(1, 0), torch.zeros(1, 0)
        )
        return self

    def as_choice(self, choices, executed):
        return choices


@pytest.mark.parametrize("success", [True, False])
def test_replay_takes_a_recordings_last_observation(tmp_path, success):
    script.record(DatasetWriter(tmp_path, script.spec("robot"), LIBERO, video=False), 0, success, rows=5)
    found = as_experience(script.read(tmp_path).episodes[0], Watcher(), seed=0)
    assert found.seen.vector.equal(torch.tensor(script.state(0, 5)["eef_pos"]))
    assert found.choices.equal(torch.tensor(script.actions(0, 4)))
    assert found.intervened.tolist() == [False, True, False, False]
    assert found.success == found.terminated == success


def test_an_agent_that_acts_in_chunks_looks_once_for_each_and_the_last_action_fills_the_last(tmp_path):
    script.record(DatasetWriter(tmp_path, script.spec("robot"), LIBERO, video=False), 0, True, rows=5)
    (watcher := Watcher()).chunk = 3
    found, actions = (
        as_experience(script.read(tmp_path).episodes[0], watcher, seed=0),
        torch.tensor(script.actions(0, 4)),
    )
    assert found.seen.vector.equal(torch.tensor(script.state(0, 5)["eef_pos"])[[0, 3, 4]])
    assert found.choices.equal(actions[[0, 1, 2, 3, 3, 3]].view(2, -1)) and not found.executed[1, 1:].any()
    assert found.intervened.tolist() == [True, False] and found.actions == 4

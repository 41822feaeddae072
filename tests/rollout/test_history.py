import numpy as np
import pytest

from tests.toy_sims import LineConfig
from vla_rl.contracts import Episode
from vla_rl.rollout.play import Player, play


class Watcher(Player):
    """The toy's frames show how many actions their episode has executed."""

    def __init__(self, history, chunk):
        self.history, self.chunk, self.checked = history, chunk, 0

    def act(self, observation, playing):
        self.check(observation, [each.steps for each in playing])
        pace = np.array([0.3 + 0.1 * each.number for each in playing])
        return np.broadcast_to(pace[:, None, None], (len(playing), self.chunk, 2))

    def on_step(self, step, playing):
        rows = np.flatnonzero(~step.terminated)
        self.check(step.observation.take(rows), [playing[row].steps + step.steps[row] for row in rows])

    def check(self, observation, times):
        seen = [moment.images["scene"][:, 0, 0, 0].tolist() for moment in (*observation.earlier, observation)]
        assert seen == [[max(time - ago, 0) for time in times] for ago in reversed(range(self.history))]
        self.checked += len(times)


@pytest.mark.parametrize(("history", "chunk"), [(1, 2), (2, 1), (2, 4), (3, 2), (4, 1)])
def test_a_history_holds_consecutive_actions_frames_and_never_another_episodes(history, chunk):
    watcher = Watcher(history, chunk)
    with LineConfig(slots=3).open() as env:
        outcomes = play(env, [Episode("line", 0, "train", index) for index in range(8)], watcher, seed=0)
    assert len({outcome.steps for outcome in outcomes}) > 2, "slots are refilled at different times"
    assert watcher.checked == sum(2 * -(-outcome.steps // chunk) - outcome.success for outcome in outcomes)

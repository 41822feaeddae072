"""The last frame of an episode is drawn only for an actor that reads it."""

import numpy as np
import pytest

from tests.toy_sims import Line, LineConfig, Lines, LinesConfig
from vla_rl.contracts import Episode
from vla_rl.evaluation.evaluate import AgentPlayer
from vla_rl.rollout.play import Player, play

PLAN = [Episode("line", 0, "train", index) for index in range(8)]


class Racer(Player):
    """Its episodes end after 3, 4, 5 or 6 actions."""

    def __init__(self, final_frames, history=1):
        self.final_frames, self.history, self.seen, self.last = final_frames, history, [], []

    def act(self, observation, playing):
        moments = (*observation.earlier, observation)
        self.seen.append([np.asarray(each.images["scene"])[:, 0, 0, 0].tolist() for each in moments])
        return np.array([np.full((4, 2), (1.0, 0.75, 0.55, 0.0)[each.number % 4]) for each in playing])

    def on_step(self, step, playing):
        self.last += np.asarray(step.observation.images["scene"])[step.terminated | step.truncated, 0, 0, 0].tolist()


def race(config, final_frames, history=1):
    actor = Racer(final_frames, history)
    with config.open() as env:
        return actor, play(env, PLAN, actor, seed=0)


@pytest.mark.parametrize(
    ("config", "drawer", "always", "when_read"),
    [
        (LinesConfig(slots=8), Lines, 1 + 4, 2),  # the reset, and each action at which an episode ends or one goes on
        (LineConfig(slots=8), Line, 8 + 8 + 4, 8 + 4),
    ],
)
def test_only_what_the_policy_is_shown_is_drawn(monkeypatch, config, drawer, always, when_read):
    drawn, observe = [], drawer.observe
    monkeypatch.setattr(drawer, "observe", lambda *arguments: drawn.append(1) or observe(*arguments))
    assert sorted(race(config, True)[0].last) == [3, 3, 4, 4, 5, 5, 6, 6] and len(drawn) == always
    drawn.clear()
    actor, _ = race(config, AgentPlayer.final_frames)
    assert len(actor.seen) == 2 and len(drawn) == when_read


@pytest.mark.parametrize("config", [LinesConfig(slots=3, tensors=True), LineConfig(slots=3, workers=1)])
def test_the_policy_sees_the_same_either_way(config):
    (reading, outcomes), (skipping, same) = (race(config, wanted, history=2) for wanted in (True, False))
    assert outcomes == same and reading.seen == skipping.seen
    assert min(reading.last) == 3 and not any(skipping.last)

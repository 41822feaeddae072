"""Playing episodes, and keeping what a learner needs of them."""

from vla_rl.rollout.collector import Chunks, Rollout
from vla_rl.rollout.play import EpisodeState, OnFinish, Outcome, Player, begin_history

__all__ = ["Chunks", "EpisodeState", "OnFinish", "Outcome", "Player", "Rollout", "begin_history"]

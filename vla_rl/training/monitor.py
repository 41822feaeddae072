"""What an RL run does between iterations: log, validate, remember the best policy, and decide when to stop."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from vla_rl.contracts import RunError
from vla_rl.evaluation.evaluate import EvalRequest
from vla_rl.evaluation.plans import evaluation_plan
from vla_rl.rewards.config import EXPLOITED
from vla_rl.rollout.play import OnFinish
from vla_rl.runs.folder import Row, RunFolder
from vla_rl.runs.loggers import Log
from vla_rl.runs.progress import Display, clock
from vla_rl.stop import Stop
from vla_rl.training.backend import RolloutBackend
from vla_rl.training.checkpoints import Checkpoints, Counters
from vla_rl.training.harm import Fall, find_fall
from vla_rl.training.loop import Iteration, LearnerRank, Monitor, run_loop
from vla_rl.training.plan import last_iteration
from vla_rl.training.settings import RLSettings

SPENT = "algo.max_actions is spent. Raise it to train further."
_DIVERGED = "The physics diverged in episodes of training, which count as failures. metrics.jsonl says how many."
_RECORDING_FULL = "run.record_gib is used up, so later episodes are not recorded. The earlier ones are kept."
_OWN_COLUMNS = {
    *("iteration", "env_steps", "episodes", "success", "reward", "episode_steps", "val_success", "val_return"),
    *("simulate_s", "infer_s", "update_s", "validate_s", "wall_s"),
}


class Validation(NamedTuple):
    """A policy's result on the `val` episodes. Both are None without any."""

    success: float | None
    env_return: float | None = None  # only under `reward=env`, where it decides between equal successes

    @classmethod
    def of(cls, row: Row) -> "Validation":
        return cls(row.get("val_success"), row.get("val_return"))

    def at_least(self, counters: Counters) -> bool:
        """Return whether it is as good as the best so far. Ties go to the later policy."""
        if self.success is None or counters.best_val is None:
            return True
        own, best = (-math.inf if each is None else each for each in (self.env_return, counters.best_val_return))
        return (self.success, own) >= (counters.best_val, best)


class RLMonitor(Monitor):
    """Holds the run's `counters`, its rows of `metrics.jsonl` and its `caveats`. `started` is the job's start."""

    def __init__(
        self,
        settings: RLSettings,
        learner: LearnerRank,
        backend: RolloutBackend,
        folder: RunFolder,
        checkpoints: Checkpoints,
        counters: Counters,
        metrics: Sequence[Row],
        display: Display,
        started: float,
    ) -> None:
        self._settings, self._learner, self._algorithm, self._backend = settings, learner, learner.algorithm, backend
        self._folder, self._checkpoints, self._display = folder, checkpoints, display
        self._started, self._earlier_s = started, counters.wall_s
        self.counters, self.metrics = counters, list(metrics)
        self.caveats: list[str] = []
        self._out_of_time = False

    def train(self, stop: Stop, log: Log, save_policy: Callable[[], None]) -> None:
        """Run the loop. `log` gets each row, and `save_policy` is called for each new best policy."""
        self._log, self._save_policy = log, save_policy
        self._first, self._began = self.done, time.monotonic()
        if self.done == self.last_iteration() < self._settings.algo.iterations:
            self._display.note(SPENT)
        with self._display.bar("Training", self.last_iteration()) as self._show:
            self._show(self.done, "")
            run_loop(self._learner, self, stop)
        if self._out_of_time and self.done < self.last_iteration():
            self.warn(f"run.max_hours ended training at iteration {self.done}; run.resume=true continues.")
        elif self.lost_reward():
            self.warn(f"The run ended at iteration {self.done}, since its episodes no longer earn a reward.")

    @property
    def done(self) -> int:
        return self.counters.iteration

    def finished(self) -> bool:
        return self.done >= self.last_iteration() or self._out_of_time or self.lost_reward()

    def counting_episodes(self) -> AbstractContextManager[OnFinish]:
        self._robot_s = self._robot_clock()
        return self._display.episodes("Exploring", self._settings.algo.episodes)

    def record(self, result: Iteration) -> bool:
        steps = sum(outcome.steps for outcome in result.outcomes)
        self.counters = replace(self.counters, iteration=self.done + 1, env_steps=self.counters.env_steps + steps)
        self.metrics.append(row := self._row(result))
        validating = time.monotonic()
        self._choose_best(row)
        seconds = {**result.seconds, "validate": time.monotonic() - validating, "wall": self.wall_s()}
        row |= {f"{phase}_s": round(spent, 3) for phase, spent in seconds.items()}
        self._folder.append(self._folder.metrics, [row])
        self._log(self.done, {name: value for name, value in row.items() if name != "iteration"})

        now, hours = time.monotonic(), self._settings.run.max_hours
        self._left_s = (now - self._began) / (self.done - self._first) * (self.last_iteration() - self.done)
        if hours is not None:
            self._left_s = min(self._left_s, hours * 3600 - (now - self._started))
        self._out_of_time = self._left_s <= 0  # also after the last iteration
        if self._out_of_time:
            self._algorithm.finish_updates()
        return self._out_of_time or self._has_no_reward() or "val_success" in row or self._checkpoints.due()

    def checkpoint(self) -> None:
        self.save()
        if self.counters.best_iteration == self.done and not self._out_of_time:
            self._save_policy()  # in case the run is interrupted

    def save(self) -> None:
        """Write a checkpoint of the present iteration."""
        self._checkpoints.save(replace(self.counters, wall_s=self.wall_s()), self.metrics)

    def show_progress(self) -> None:
        row, last, status = self.metrics[-1], self.last_iteration(), []
        if "success" in row:
            reward = "" if self._settings.reward.sparse else f" and reward {row['reward']:.4g}"
            status.append(f"success {row['success']:.0%}{reward} while exploring")
        if "assisted_success" in row:
            status.append(f"{row['assisted_success']:.0%} more with help")
        if "val_success" in row:
            env_return = f" and return {row['val_return']:.4g}" if "val_return" in row else ""
            status.append(f"{row['val_success']:.0%}{env_return} on val")
        text = ", ".join([*status, f"{clock(max(self._left_s, 0))} left"])
        self._show(self.done, text, last)
        if "val_success" in row or not self._display.live:
            self._display.say(f"Iteration {self.done}/{last}: {text}")
        if self._has_no_reward() and not self.lost_reward():
            raise self._no_reward()

    def validate(self) -> Validation:
        """Play the `val` episodes with the loaded policy."""
        plan = evaluation_plan(self._backend.env.spec, "val", self._settings.val.episodes)
        with self._display.episodes("Validating", len(plan)) as count:
            outcomes = self._learner.evaluate(EvalRequest(plan, self._settings.seed), count)
        if not outcomes:
            return Validation(None)
        env_return = None
        returns = [each.env_return for each in outcomes if each.env_return is not None]
        if returns and self._settings.reward.uses_env_rewards:  # an episode that diverged counts as the worst
            env_return = fmean([*returns, *[min(returns)] * (len(outcomes) - len(returns))])
        return Validation(fmean(each.success for each in outcomes), env_return)

    def note_best(self, val: Validation) -> None:
        """Make the present iteration the best, with this result."""
        self.counters = replace(
            self.counters, best_iteration=self.done, best_val=val.success, best_val_return=val.env_return
        )

    def fall(self, val_success: float | None) -> Fall | None:
        """Return how the present policy, which has this success on `val`, has fallen below the start, if it has."""
        if self._algorithm.deploys_only_gains:
            return None
        settings, start, tasks = self._settings, self.counters.start_val, len(self._backend.env.spec.tasks)
        return find_fall(self.metrics, settings.algo, start, val_success, settings.val.episodes, tasks)

    def last_iteration(self) -> int:
        return last_iteration(self._settings.algo, self._backend.env.spec, self.done, self.counters.env_steps)

    def lost_reward(self) -> bool:
        """Return whether the policy earned rewards at first, and training has ended that."""
        return self._has_no_reward() and self.fall(self.metrics[-1].get("val_success")) is not None

    def warn(self, text: str) -> None:
        """Print a caveat and keep it for the report, unless that has been done."""
        if text not in self.caveats:
            self.caveats.append(text)
            self._display.note(text)

    def wall_s(self) -> float:
        """Return the seconds that all jobs of the run have taken."""
        return self._earlier_s + time.monotonic() - self._started

    def _row(self, result: Iteration) -> Row:
        outcomes, stats = result.outcomes, result.env_stats
        assert stats is not None
        if taken := result.metrics.keys() & _OWN_COLUMNS:
            raise RunError(f"The algorithm returned the metric {min(taken)}, which the run logs itself. Rename it.")
        row: Row = {"iteration": self.done, "env_steps": self.counters.env_steps, "episodes": len(outcomes)}
        if outcomes:
            row["success"] = fmean(each.success for each in outcomes)
            row["reward"] = fmean(each.reward for each in outcomes)
            row["episode_steps"] = fmean(each.steps for each in outcomes)
        row |= result.metrics | stats.metrics()
        if self._robot_s is not None:
            row["robot_minutes"] = round(((self._robot_clock() or self._robot_s) - self._robot_s) / 60, 3)
        for caveat in self._algorithm.caveats():
            self.warn(caveat)
        if diverged := sum(each.diverged for each in outcomes):
            row["diverged"] = diverged
            self.warn(_DIVERGED)
        if stats.exploited and not self._settings.reward.evaluates:
            self.warn(EXPLOITED)
        if stats.recording_full:
            self.warn(_RECORDING_FULL)
        return row

    def _choose_best(self, row: Row) -> None:
        """Validate if that is due, and add the result to `row`. Without `val`, the latest harmless policy is best."""
        wanted = self._settings.val
        if not wanted.episodes:
            self.counters = replace(self.counters, best_iteration=0 if self.fall(None) else self.done)
        elif self.done % wanted.every == 0:
            self._algorithm.finish_updates()
            val = self.validate()
            row["val_success"] = val.success
            if val.env_return is not None:
                row["val_return"] = val.env_return
            if val.at_least(self.counters) and not self.fall(val.success):
                self.note_best(val)

    def _has_no_reward(self) -> bool:
        """Return whether the last `algo.patience` iterations that played episodes earned nothing."""
        patience = self._settings.algo.patience
        rewards = [row["reward"] or row.get("assisted_success") for row in self.metrics if "reward" in row]
        return patience is not None and len(rewards) >= patience and not any(rewards[-patience:])

    def _no_reward(self) -> RunError:
        return RunError(
            f"No episode earned a reward in {self._settings.algo.patience} iterations, so there is nothing to "
            f"learn from. Watch the videos in {self._folder.report}, and run `vla-rl doctor` with the same "
            "settings: it checks the conventions (camera flips, gripper sign) and statistics. Check too that the "
            "checkpoint was trained for these tasks, that sim.max_steps is long enough and that the sampler's noise "
            "is not too high. algo.patience=null goes on."
        )

    def _robot_clock(self) -> float | None:
        """Return the robot's own seconds, if there is one and it counts them."""
        robot = self._backend.robot
        return robot.facts().get("robot", {}).get("seconds") if robot else None

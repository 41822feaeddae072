"""A training run, for any algorithm and any runtime: evaluate, iterate, validate, checkpoint, evaluate again."""

import time
from contextlib import suppress
from dataclasses import asdict, replace
from statistics import fmean

from vla_rl.contracts import RunError
from vla_rl.contracts.errors import require
from vla_rl.distributed.team import TeamLost
from vla_rl.evaluation.evaluate import Trial
from vla_rl.evaluation.plans import evaluation_plan, plan_suites
from vla_rl.evaluation.report import write_report
from vla_rl.evaluation.statistics import score
from vla_rl.policy.exposure import UNKNOWN, Exposure
from vla_rl.runs.checkpoints import Checkpoints, Counters
from vla_rl.runs.conditions import Conditions
from vla_rl.runs.folder import Row, RunFolder
from vla_rl.runs.hashes import hash_checkpoint, hash_reward
from vla_rl.runs.loggers import Log
from vla_rl.runs.member import Member
from vla_rl.runs.met import given_exposure, own_exposure
from vla_rl.runs.progress import Display, clock
from vla_rl.runs.scoring import Scoring
from vla_rl.runs.settings import Learning
from vla_rl.runs.summary import Summary
from vla_rl.stop import Stop
from vla_rl.storage import read_json
from vla_rl.success.config import EXPLOITED, JUDGES, REWARDS_ONLY

_CHECKPOINT_INTERVAL_S = 30.0
_INTERVAL_PER_SAVE = 30  # times as long as the last one took, where that is longer: a large policy's is gigabytes
_LITTLE_TO_GAIN = 0.95


class Training:
    """Constructing it reads a resumed run's checkpoint, and writes nothing."""

    def __init__(
        self, settings: Learning, member: Member, folder: RunFolder, display: Display, stop: Stop, started: float
    ) -> None:
        self._settings, self._member, self._algorithm, self.policy = settings, member, member.algorithm, member.policy
        self._folder, self._display, self._stop, self._started = folder, display, stop, started
        self._spec, self._checkpoints = member.players.env.spec, Checkpoints(folder.checkpoints, member)
        start = Counters(member.base_hash(), hash_reward(settings.reward))
        resumed = self._checkpoints.resume(start)
        given = UNKNOWN if resumed else given_exposure(settings)
        self.counters = resumed or replace(start, exposure=asdict(given | own_exposure(settings)))
        self._exposure = Exposure.from_dict(self.counters.exposure) if self.counters.exposure else UNKNOWN
        self._suites = plan_suites(settings.place.by_suite(), "test", settings.eval.episodes)
        tested = [(suite.spec, suite.episodes) for suite in self._suites]
        self._overlap, self._doubts = self._exposure.overlap(tested)
        self._given_overlap = given.overlap(tested)[0]
        self._begun, self._earlier_s = resumed is not None, self.counters.wall_s
        self._caveats: list[str] = []
        self._saving_s = 0.0
        done, wanted = self.counters.iteration, settings.algo.iterations
        require(wanted >= done, "algo.iterations", wanted, f"at least the {done} done")

    def run(self, log: Log) -> Summary:
        folder = self._folder
        for line in self._member.plan:
            self._display.say(line)
        if self._settings.reward.path is not None:
            self._warn(JUDGES if self._settings.reward.evaluates else REWARDS_ONLY)
        for doubt in self._doubts:
            self._warn(doubt)
        self._rewind()
        if not self._begun:
            found = self._test("before")
            tested = {"hash": found.weights, "overlap": self._given_overlap, "protocol": found.suites[0]["protocol"]}
            start = self._validate()
            self.counters = replace(self.counters, before=tested, start_val=start, best_val=start)
            self._checkpoint()
            self._stop.release()
        elif self.counters.before:
            self._warn_of_protocol(self.counters.before["protocol"])
        before = score(row["success"] for row in folder.rows(folder.episodes) if row["stage"] == "before")
        self._display.say(f"Before: {before}")
        if before.success > _LITTLE_TO_GAIN:
            self._warn(f"The policy starts at {before.success:.0%}, so little is left to gain. Try harder tasks.")

        try:
            self._learn(log)
        except RunError as error:
            if not isinstance(error, TeamLost):  # which is no ending: the run is resumed
                self._caveats.append(f"The run stopped early. {error}")
                with suppress(RunError):  # the disk may be what stopped it
                    self._report(None, hash_checkpoint(self.policy))
            raise

        kept = self._keep_best()
        self._algorithm.close()  # a learner that died now would halt the robot for nothing
        return self._report(kept, self._test("after").weights)

    def _warn_of_protocol(self, then: dict[str, str]) -> None:
        """A run may go on with another OpenGL driver, but its two tests are then not played alike."""
        now = dict(self._suites[0].spec.protocol)
        for key in then | now:
            if then.get(key) != now.get(key):
                self._warn(
                    f"The {key} was '{then.get(key)}' in the test before training, and is '{now.get(key)}' since the "
                    "run was resumed, so the change in success may not come from training alone."
                )

    def _rewind(self) -> None:
        """Make the folder say what the checkpoint says. Results of an earlier ending are set aside."""
        folder, counters = self._folder, self.counters
        if folder.summary.exists() or counters.iteration < self._last_iteration():
            folder.drop_stage("after")
        if folder.summary.exists():
            # A policy that won between two validations is no candidate from here on, but is not lost.
            unlisted = read_json(folder.summary)["kept_iteration"] not in (None, counters.best_iteration)
            folder.set_aside(counters.iteration, with_policy=unlisted)
            if unlisted:
                self._checkpoints.load_weights(counters.best_iteration)
                self._save_policy()
                self._checkpoints.load_weights(counters.iteration)
        folder.keep_rows(folder.metrics, lambda row: row["iteration"] <= counters.iteration)

    def _learn(self, log: Log) -> None:
        hours = self._settings.run.max_hours
        rewards = [row["reward"] for row in self._folder.rows(self._folder.metrics)]
        first, began = self.counters.iteration, time.monotonic()
        saved, last = began, self._last_iteration()
        if first == last < self._settings.algo.iterations:
            self._display.note("algo.max_actions is spent. Raise it to train further.")
        with self._display.bar("Training", last) as show:
            show(first, "")
            while self.counters.iteration < last:
                row = self._iterate()
                number, last = self.counters.iteration, self._last_iteration()
                log(number, {name: value for name, value in row.items() if name != "iteration"})
                rewards.append(row["reward"])
                now = time.monotonic()
                left = (now - began) / (number - first) * (last - number)
                if hours is not None:
                    left = min(left, hours * 3600 - (now - self._started))
                barren = self._is_barren(rewards)
                if left <= 0:
                    self._algorithm.settle()
                if (
                    left <= 0
                    or barren
                    or self._stop.asked
                    or "val_success" in row
                    or now - saved > max(_CHECKPOINT_INTERVAL_S, _INTERVAL_PER_SAVE * self._saving_s)
                ):
                    self._checkpoint()
                    saved = time.monotonic()
                    if self.counters.best_iteration == number and left > 0:
                        self._save_policy()  # for an interrupted run
                    self._stop.release()

                status = f"success {row['success']:.0%} while exploring"
                status += f", {row['val_success']:.0%} on val" if "val_success" in row else ""
                status += f", {clock(max(left, 0))} left"
                show(number, status, last)
                if "val_success" in row or not self._display.live:
                    self._display.say(f"Iteration {number}/{last}: {status}")
                if barren:
                    raise self._no_reward()
                if left <= 0 and number < last:
                    self._warn(f"run.max_hours ended training at iteration {number}; run.resume=true continues.")
                    return

    def _last_iteration(self) -> int:
        wanted, left = self._settings.algo.iterations, self._algorithm.iterations_left()
        return wanted if left is None else min(wanted, self.counters.iteration + left)

    def _iterate(self) -> Row:
        counters, val = self.counters, self._settings.val
        with self._display.episodes("Exploring", self._settings.algo.episodes) as count:
            result, tally = self._member.iterate(counters.iteration, count)
        if result.caveat and result.caveat not in self._caveats:
            self._warn(result.caveat)
        steps = sum(outcome.steps for outcome in result.outcomes)
        counters = replace(counters, iteration=counters.iteration + 1, env_steps=counters.env_steps + steps)
        row: Row = {
            "iteration": counters.iteration,
            "env_steps": counters.env_steps,
            "episodes": len(result.outcomes),
            "success": fmean(outcome.success for outcome in result.outcomes),
            "reward": result.reward / len(result.outcomes),
            "episode_steps": steps / len(result.outcomes),
            **result.metrics,
            **tally.metrics(),
        }
        if tally.exploited and not self._settings.reward.evaluates and EXPLOITED not in self._caveats:
            self._warn(EXPLOITED)
        validating = time.monotonic()
        if not val.episodes:
            counters = replace(counters, best_iteration=counters.iteration)
        elif counters.iteration % val.every == 0:
            self._algorithm.settle()
            row["val_success"] = success = self._validate()
            if _at_least(success, counters.best_val):
                counters = replace(counters, best_iteration=counters.iteration, best_val=success)
        seconds = {**result.seconds, "validate": time.monotonic() - validating, "wall": self._wall_s()}
        row |= {f"{phase}_s": round(spent, 3) for phase, spent in seconds.items()}
        self.counters = counters
        self._folder.append(self._folder.metrics, [row])
        return row

    def _keep_best(self) -> int:
        """Put the best policy in `policy/` and in memory, and return its iteration.

        A last iteration between two validations competes too, but the counters do not remember it: an
        extended run must equal one that never stopped.
        """
        counters = self.counters
        kept = counters.best_iteration
        self._algorithm.settle()
        if counters.iteration % self._settings.val.every and _at_least(self._validate(), counters.best_val):
            kept = counters.iteration
        if kept != counters.iteration:
            self._checkpoints.load_weights(kept)
        if kept == 0:
            self._warn("No iteration did as well on val as the starting policy, so that is the one kept.")
        if key := self._algorithm.warming_up(counters.iteration):
            self._warn(f"The run ended within {key}, so the policy has not changed.")
        self._save_policy()
        return kept

    def _save_policy(self) -> None:
        self._folder.save_policy(self.policy, self._spec, self._exposure)

    def _validate(self) -> float | None:
        plan = evaluation_plan(self._spec, "val", self._settings.val.episodes)
        with self._display.episodes("Validating", len(plan)) as count:
            outcomes = self._member.evaluate(Trial(plan, self._settings.seed), count)
        return fmean(outcome.success for outcome in outcomes) if outcomes else None

    def _test(self, stage: str) -> Conditions:
        """Episodes of an interrupted test count if nothing has changed since."""
        settings, folder, suites = self._settings, self._folder, self._suites
        conditions, earlier = (
            Conditions.of(stage, self.policy, self.counters.reward_hash, suites),
            Conditions.read(folder),
        )
        if earlier is None or conditions.change_from(earlier):
            folder.drop_stage(stage)
            conditions.write(folder)
        scoring = Scoring(folder, stage, suites, settings.seed, settings.eval.videos)
        self._display.say(f"Evaluating {sum(len(suite.episodes) for suite in suites)} test episodes {stage} training.")
        for suite in suites:
            with self._display.episodes("Evaluating", len(suite.episodes), scoring.outcomes(suite)) as count:
                scoring.play(suite, self._member.evaluate, count)
            if len(suites) > 1:
                self._display.say(f"{suite.title}: {scoring.score(suite)}")
        return conditions

    def _checkpoint(self) -> None:
        began = time.monotonic()
        self._checkpoints.save(replace(self.counters, wall_s=self._wall_s()))
        self._saving_s = time.monotonic() - began

    def _report(self, kept: int | None, weights: str | None) -> Summary:
        counters, robot = self.counters, self._member.robot
        facts = robot.facts() if robot else {"caveats": []}
        summary = self._folder.summarise(
            self._suites,
            self.policy,
            self._wall_s(),
            counters.env_steps,
            weights,
            overlap=self._overlap,
            iterations=counters.iteration,
            kept_iteration=kept,
            start_val=counters.start_val,
            base_hash=(counters.before or {}).get("hash"),
            base_overlap=(counters.before or {}).get("overlap", self._overlap),
            **facts | {"caveats": self._caveats + facts["caveats"]},
        )
        write_report(self._folder)
        return summary

    def _is_barren(self, rewards: list[float]) -> bool:
        patience = self._settings.algo.patience
        return patience is not None and len(rewards) >= patience and not any(rewards[-patience:])

    def _no_reward(self) -> RunError:
        return RunError(
            f"No episode earned a reward in {self._settings.algo.patience} iterations, so there is nothing to "
            f"learn from. Watch the videos in {self._folder.report}, and run `vla-rl doctor` with the same "
            "settings: it checks the conventions (camera flips, gripper sign) and statistics. Check too that the "
            "checkpoint was trained for these tasks, that sim.max_steps is long enough and that the sampler's noise "
            "is not too high. algo.patience=null goes on."
        )

    def _warn(self, text: str) -> None:
        self._caveats.append(text)
        self._display.note(text)

    def _wall_s(self) -> float:
        return self._earlier_s + time.monotonic() - self._started


def _at_least(success: float | None, best: float | None) -> bool:
    """Ties go to the later policy."""
    return success is None or best is None or success >= best

"""An RL run around the loop: test, validate, checkpoint, keep the best policy, and test again."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from statistics import fmean

from vla_rl.contracts import InputError, RunError, require
from vla_rl.data.reading import demonstrated, read_demonstrations
from vla_rl.distributed.group import RankLost
from vla_rl.evaluation.evaluate import EvalRequest
from vla_rl.evaluation.plans import SuitePlan, evaluation_plan, plan_suites, training_plan
from vla_rl.evaluation.starts import checked_overlap, worst
from vla_rl.evaluation.statistics import score
from vla_rl.policy import TRAINED_IN, UNKNOWN, SeenStartStates
from vla_rl.policy.start_states import TrainingOverlap
from vla_rl.policy.trained_in import read_seen_starts
from vla_rl.reports.results import diverged_caveats
from vla_rl.reports.run import write_report
from vla_rl.rewards.config import EXPLOITED, JUDGES, REWARDS_ONLY
from vla_rl.runs.folder import Row, RunFolder, Summary, readable_rows
from vla_rl.runs.hashes import hash_checkpoint, hash_reward
from vla_rl.runs.loggers import Log
from vla_rl.runs.progress import Display, clock
from vla_rl.runs.scoring import Conditions, Scoring
from vla_rl.stop import Stop
from vla_rl.storage import is_whole, read_json
from vla_rl.training.backend import RolloutBackend
from vla_rl.training.checkpoints import Checkpoints, Counters
from vla_rl.training.harm import Fall, describe_harm, fall_on_test, find_fall
from vla_rl.training.loop import Member
from vla_rl.training.settings import RLSettings

_LITTLE_TO_GAIN = 0.95
_DIVERGED = "The physics diverged in episodes of training, which count as failures. metrics.jsonl says how many."
_SPENT = "algo.max_actions is spent. Raise it to train further."


class Training:
    """Constructing it reads a resumed run's checkpoint, and writes nothing."""

    def __init__(
        self, settings: RLSettings, member: Member, folder: RunFolder, display: Display, stop: Stop, started: float
    ) -> None:
        self._settings, self._member, self._algorithm, self.policy = settings, member, member.algorithm, member.policy
        self._folder, self._display, self._stop, self._started = folder, display, stop, started
        self._spec, self._checkpoints = member.players.env.spec, Checkpoints(folder, member)
        start = Counters(member.base_hash(), hash_reward(settings.reward))
        self._suites = plan_suites(settings.place.by_suite(), "test", settings.eval.episodes)
        self._scoring("after")  # which refuses a damaged line now, and not when training is over
        self._require_same_tasks()
        self._before_is_cut = not self._scoring("before").is_complete()
        resumed = self._checkpoints.resume(start, needs_start=self._before_is_cut or not settings.val.episodes)
        given = UNKNOWN if resumed else given_exposure(settings)
        self.counters = resumed or replace(start, exposure=asdict(given | own_exposure(settings)))
        self._exposure = SeenStartStates.from_dict(self.counters.exposure) if self.counters.exposure else UNKNOWN
        self._overlap, self._doubts = tested_overlap(self._exposure, settings, self._suites, member.players)
        self._given_overlap = tested_overlap(given, settings, self._suites, member.players)[0]
        self._begun, self._earlier_s = resumed is not None, self.counters.wall_s
        self._caveats: list[str] = []
        done, wanted = self.counters.iteration, settings.algo.iterations
        require(wanted >= done, "algo.iterations", wanted, f"at least the {done} done")
        logged = {row["iteration"]: row for row in readable_rows(folder.metrics) + self._checkpoints.metrics(done)}
        self._metrics = [logged[each] for each in range(1, done + 1) if each in logged]

    def finished(self) -> Summary | None:
        """The summary of a resumed run that has nothing left to do, and whose results are all whole."""
        folder, ending = self._folder, self._ending()
        if ending.get("kept_iteration") is None or not (folder.report.exists() and is_whole(folder.policy, TRAINED_IN)):
            return None
        done, rows = ending.get("iterations"), readable_rows(folder.metrics)
        at_end = self.counters.iteration == self._last_iteration() or self._lost_reward()
        ends = done == self._settings.algo.iterations or (done == self.counters.iteration and at_end)
        return folder.finished() if ends and len(rows) == done else None

    def how_to_extend(self) -> str:
        if self._lost_reward():
            return "algo.patience=null trains further."
        if self._last_iteration() == self.counters.iteration < self._settings.algo.iterations:
            return _SPENT
        return "Raise algo.iterations to train further."

    def run(self, log: Log) -> Summary:
        folder, self._spec = self._folder, self._member.players.measured_spec()
        for line in self._member.plan:
            self._display.say(line)
        if self._settings.reward.path is not None:
            self.warn(JUDGES if self._settings.reward.evaluates else REWARDS_ONLY)
        for doubt in self._doubts:
            self.warn(doubt)
        self._rewind()
        if not self._begun:
            found = self._test("before")
            tested = {"hash": found.weights, "overlap": self._given_overlap, "protocol": found.suites[0]["protocol"]}
            start = self._validate()
            self.counters = replace(self.counters, before=tested, start_val=start, best_val=start)
            self._checkpoint()
            self._stop.release()
        else:
            self._make_up_for_losses()
            if self.counters.before:
                self._warn_of_protocol(self.counters.before["protocol"])
        before = score(row["success"] for row in folder.rows(folder.episodes) if row["stage"] == "before")
        self._display.say(f"Before: {before}")
        if before.success > _LITTLE_TO_GAIN:
            self.warn(f"The policy starts at {before.success:.0%}, so little is left to gain. Try harder tasks.")

        try:
            self._learn(log)
        except RunError as error:
            if not isinstance(error, RankLost):  # which is no ending: the run is resumed
                self._caveats.append(f"The run stopped early. {error}")
                with suppress(RunError):  # the disk may be what stopped it
                    self._report(None, hash_checkpoint(self.policy))
            raise

        kept, is_start, fall = self._keep_best()
        self._algorithm.close()  # a learner that died now would halt the robot for nothing
        weights, episodes = self._test("after").weights, folder.rows(folder.episodes)
        if fall := fall or fall_on_test(episodes):
            self.warn(describe_harm(fall, kept, is_start, self._metrics, self._settings.algo))
        for caveat in diverged_caveats(episodes):
            self.warn(caveat)
        return self._report(kept, weights, harmed=fall is not None, kept_start=is_start)

    def _require_same_tasks(self) -> None:
        """As those of the test before training, which an edit of config.yaml or of the simulator's code may change."""
        try:
            earlier = Conditions.read(self._folder)
        except InputError:
            return
        if earlier is not None and not earlier.has_tasks_of([suite.describe() for suite in self._suites]):
            raise InputError(
                f"The run in {self._folder.path} began with other tasks, instructions or step limits, so its tests "
                "could not be compared. Restore those, or start a new run."
            )

    def _warn_of_protocol(self, then: dict[str, str]) -> None:
        """A run may go on with another OpenGL driver, but its two tests are then not played alike."""
        now = dict(self._suites[0].spec.protocol)
        for key in then:
            if then.get(key) != now.get(key):
                self.warn(
                    f"The {key} was '{then.get(key)}' in the test before training, and is '{now.get(key)}' since the "
                    "run was resumed, so the change in success may not come from training alone."
                )

    def _ending(self) -> Row:
        """The summary of an earlier ending. It is empty if there is none, or it is damaged."""
        try:
            return read_json(self._folder.summary)
        except InputError:
            return {}

    def _rewind(self) -> None:
        """Make the folder say what the checkpoint says. Results of an earlier ending are set aside."""
        folder, counters, checkpoints = self._folder, self.counters, self._checkpoints
        for note in checkpoints.notes:
            self.warn(note)
        checkpoints.repair()
        ended, ending, logged = folder.summary.exists(), self._ending(), readable_rows(folder.metrics)
        if ended or counters.iteration < self._last_iteration():
            folder.drop_stage("after")

        # `policy/` may be of an iteration that the checkpoint does not list as its best: one that won between two
        # validations, or whose own checkpoint is gone. It is no candidate from here on, but is not lost.
        later_winners = [
            row["iteration"]
            for row in logged
            if row["iteration"] > counters.iteration
            and "val_success" in row
            and _at_least(row["val_success"], counters.best_val)
        ]
        other_ending = ended and ending.get("kept_iteration", -1) not in (None, counters.best_iteration)
        unlisted = folder.policy.exists() and bool(
            other_ending or later_winners or checkpoints.went_back or checkpoints.lost_best
        )
        if ended or unlisted:
            reached = max(checkpoints.newest(), ending.get("iterations", 0), *later_winners)
            earlier = folder.set_aside(reached, with_policy=unlisted)
            if unlisted:
                self._display.say(f"The policy that the run had saved is kept in {earlier}.")
                with self._weights_of(counters.best_iteration):
                    self._save_policy()

        folder.write_rows(folder.metrics, self._metrics)
        if lost := counters.iteration - len(self._metrics):
            self.warn(f"metrics.jsonl was cut, and lacks {lost} of the first {counters.iteration} iterations.")

    def _make_up_for_losses(self) -> None:
        """Play again what `episodes.jsonl` has lost of the first test, and find a new best if that was lost."""
        if self._before_is_cut:
            self._display.note("episodes.jsonl was cut, so the starting policy plays the missing episodes again.")
            with self._weights_of(0):
                self._play("before")
        if self._checkpoints.lost_best and _at_least(success := self._validate(), self.counters.best_val):
            self.counters = replace(self.counters, best_iteration=self.counters.iteration, best_val=success)

    @contextmanager
    def _weights_of(self, iteration: int) -> Iterator[None]:
        """For a while, before a resumed run has trained."""
        self._checkpoints.load_weights(iteration)
        yield
        self._checkpoints.load_weights(self.counters.iteration)

    def _learn(self, log: Log) -> None:
        hours = self._settings.run.max_hours
        first, began = self.counters.iteration, time.monotonic()
        last = self._last_iteration()
        if first == last < self._settings.algo.iterations:
            self._display.note(_SPENT)
        with self._display.bar("Training", last) as show:
            show(first, "")
            while self.counters.iteration < last and not self._lost_reward():
                row = self._iterate()
                number, last = self.counters.iteration, self._last_iteration()
                log(number, {name: value for name, value in row.items() if name != "iteration"})
                now = time.monotonic()
                left = (now - began) / (number - first) * (last - number)
                if hours is not None:
                    left = min(left, hours * 3600 - (now - self._started))
                barren = self._is_barren()
                if left <= 0:
                    self._algorithm.settle()
                if left <= 0 or barren or self._stop.asked or "val_success" in row or self._checkpoints.due():
                    self._checkpoint()
                    if self.counters.best_iteration == number and left > 0:
                        self._save_policy()  # for an interrupted run
                    self._stop.release()

                status = f"success {row['success']:.0%} while exploring"
                status += f", {row['assisted_success']:.0%} more with help" if "assisted_success" in row else ""
                status += f", {row['val_success']:.0%} on val" if "val_success" in row else ""
                status += f", {clock(max(left, 0))} left"
                show(number, status, last)
                if "val_success" in row or not self._display.live:
                    self._display.say(f"Iteration {number}/{last}: {status}")
                if barren and not self._lost_reward():
                    raise self._no_reward()
                if left <= 0 and number < last:
                    self.warn(f"run.max_hours ended training at iteration {number}; run.resume=true continues.")
                    return
        if self._lost_reward():
            number = self.counters.iteration
            self.warn(f"The run ended at iteration {number}, since its episodes no longer earn a reward.")

    def _last_iteration(self) -> int:
        wanted, left = self._settings.algo.iterations, self._algorithm.iterations_left()
        return wanted if left is None else min(wanted, self.counters.iteration + left)

    def _iterate(self) -> Row:
        counters, val, robot_s = self.counters, self._settings.val, self._robot_s()
        with self._display.episodes("Exploring", self._settings.algo.episodes) as count:
            result, tally = self._member.iterate(counters.iteration, count)
        if result.caveat and result.caveat not in self._caveats:
            self.warn(result.caveat)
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
        if robot_s is not None:
            row["robot_minutes"] = round(((self._robot_s() or robot_s) - robot_s) / 60, 3)
        if diverged := sum(outcome.diverged for outcome in result.outcomes):
            row["diverged"] = diverged
            if _DIVERGED not in self._caveats:
                self.warn(_DIVERGED)
        self._metrics.append(row)
        if tally.exploited and not self._settings.reward.evaluates and EXPLOITED not in self._caveats:
            self.warn(EXPLOITED)
        validating = time.monotonic()
        if not val.episodes:
            counters = replace(counters, best_iteration=0 if self._fall(None) else counters.iteration)
        elif counters.iteration % val.every == 0:
            self._algorithm.settle()
            row["val_success"] = success = self._validate()
            if _at_least(success, counters.best_val) and not self._fall(success):
                counters = replace(counters, best_iteration=counters.iteration, best_val=success)
        seconds = {**result.seconds, "validate": time.monotonic() - validating, "wall": self._wall_s()}
        row |= {f"{phase}_s": round(spent, 3) for phase, spent in seconds.items()}
        self.counters = counters
        self._folder.append(self._folder.metrics, [row])
        return row

    def _keep_best(self) -> tuple[int, bool, Fall | None]:
        """Put the best policy in `policy/` and in memory.

        Returns its iteration, whether it is still the starting policy, and how the last iteration fell below that.

        A last iteration between two validations competes too, but the counters do not remember it: an
        extended run must equal one that never stopped.
        """
        counters, val = self.counters, self._settings.val
        self._algorithm.settle()
        between = bool(val.episodes and counters.iteration % val.every)
        last = self._metrics[-1] if self._metrics else {}
        success = self._validate() if between else last.get("val_success")
        fall, kept = self._fall(success), counters.best_iteration
        if between and not fall and _at_least(success, counters.best_val):
            kept = counters.iteration
        idle = self._algorithm.warming_up(counters.iteration)
        if kept != counters.iteration:
            self._checkpoints.load_weights(kept)
        is_start = kept == 0 or self._algorithm.warming_up(kept) is not None
        if idle:
            self.warn(f"The run ended within {idle}, so the policy has not changed.")
        elif is_start and not fall:
            self.warn("No iteration did as well on val as the starting policy, so that is the one kept.")
        elif change := self._algorithm.describe_change():
            self.warn(change)
        self._save_policy()
        return kept, is_start, fall

    def _fall(self, val: float | None) -> Fall | None:
        if self._algorithm.deploys_only_gains:
            return None
        settings, tasks = self._settings, len(self._spec.tasks)
        return find_fall(self._metrics, settings.algo, self.counters.start_val, val, settings.val.episodes, tasks)

    def _save_policy(self) -> None:
        self._folder.save_policy(self.policy, self._spec, self._exposure)

    def _validate(self) -> float | None:
        plan = evaluation_plan(self._spec, "val", self._settings.val.episodes)
        with self._display.episodes("Validating", len(plan)) as count:
            outcomes = self._member.evaluate(EvalRequest(plan, self._settings.seed), count)
        return fmean(outcome.success for outcome in outcomes) if outcomes else None

    def _test(self, stage: str) -> Conditions:
        """Episodes of an interrupted test count if nothing has changed since."""
        folder, conditions = self._folder, Conditions.of(stage, self.policy, self.counters.reward_hash, self._suites)
        try:
            earlier = Conditions.read(folder)
        except InputError:
            earlier = None
        if earlier is None or conditions.change_from(earlier):
            folder.drop_stage(stage)
            conditions.write(folder)
        self._play(stage)
        return conditions

    def _scoring(self, stage: str) -> Scoring:
        return Scoring(self._folder, stage, self._suites, self._settings.seed, self._settings.eval.videos)

    def _play(self, stage: str) -> None:
        suites, scoring = self._suites, self._scoring(stage)
        self._display.say(f"Evaluating {sum(len(suite.episodes) for suite in suites)} test episodes {stage} training.")
        for suite in suites:
            with self._display.episodes("Evaluating", len(suite.episodes), scoring.outcomes(suite)) as count:
                scoring.play(suite, self._member.evaluate, count)
            if len(suites) > 1:
                self._display.say(f"{suite.title}: {scoring.score(suite)}")

    def _checkpoint(self) -> None:
        self._checkpoints.save(replace(self.counters, wall_s=self._wall_s()), self._metrics)

    def _report(self, kept: int | None, weights: str | None, **verdicts: bool) -> Summary:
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
            **verdicts,
            **facts | {"caveats": self._caveats + facts["caveats"]},
        )
        write_report(self._folder)
        return summary

    def _is_barren(self) -> bool:
        patience = self._settings.algo.patience
        rewards = [row["reward"] or row.get("assisted_success") for row in self._metrics]
        return patience is not None and len(rewards) >= patience and not any(rewards[-patience:])

    def _lost_reward(self) -> bool:
        """Whether the policy earned rewards at first, and training has ended that."""
        return self._is_barren() and self._fall(self._metrics[-1].get("val_success")) is not None

    def _no_reward(self) -> RunError:
        return RunError(
            f"No episode earned a reward in {self._settings.algo.patience} iterations, so there is nothing to "
            f"learn from. Watch the videos in {self._folder.report}, and run `vla-rl doctor` with the same "
            "settings: it checks the conventions (camera flips, gripper sign) and statistics. Check too that the "
            "checkpoint was trained for these tasks, that sim.max_steps is long enough and that the sampler's noise "
            "is not too high. algo.patience=null goes on."
        )

    def warn(self, text: str) -> None:
        self._caveats.append(text)
        self._display.note(text)

    def _robot_s(self) -> float | None:
        """By the robot's own clock, if it keeps one."""
        robot = self._member.robot
        return robot.facts().get("robot", {}).get("seconds") if robot else None

    def _wall_s(self) -> float:
        return self._earlier_s + time.monotonic() - self._started


def _at_least(success: float | None, best: float | None) -> bool:
    """Ties go to the later policy."""
    return success is None or best is None or success >= best


def given_exposure(settings: RLSettings) -> SeenStartStates:
    """What the starting policy and the demonstrations have met."""
    data = settings.demonstrations
    return read_seen_starts(settings.policy) | (
        demonstrated(data, read_demonstrations(data)) if data else SeenStartStates()
    )


def own_exposure(settings: RLSettings) -> SeenStartStates:
    """What exploring and validating add."""
    spec = settings.place.spec()
    episodes = training_plan(spec, settings.seed, range(len(spec.tasks)))
    episodes += evaluation_plan(spec, "val", min(settings.val.episodes, 1))
    return SeenStartStates.of(spec, episodes)


def tested_overlap(
    exposure: SeenStartStates, settings: RLSettings, suites: Sequence[SuitePlan], players: RolloutBackend
) -> TrainingOverlap:
    """Whether a policy with this exposure has met the starts of the run's tests."""
    pairs = zip(settings.place.by_suite(), suites, strict=True)
    return worst(checked_overlap(exposure, sim, suite, players.start_digests) for sim, suite in pairs)

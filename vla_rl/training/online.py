"""An RL run around the loop: open or resume its folder, test, train, keep the best policy, test again and report."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any

import torch

from vla_rl.algorithms.base import Algorithm
from vla_rl.config.settings import to_values
from vla_rl.contracts import InputError, RunError, require, usable_cores
from vla_rl.data.reading import demonstrated_start_states, read_demonstrations
from vla_rl.distributed.group import LearnerGroup, RankLost
from vla_rl.evaluation.overlap import checked_overlap, worst_overlap
from vla_rl.evaluation.plans import SuitePlan, evaluation_plan, plan_suites, training_plan
from vla_rl.evaluation.statistics import score_rows
from vla_rl.hub import is_pinned
from vla_rl.policy import TRAINED_IN, UNKNOWN, SeenStartStates
from vla_rl.policy.start_states import TrainingOverlap
from vla_rl.policy.trained_in import read_seen_starts
from vla_rl.reports.results import diverged_caveats
from vla_rl.reports.run import write_report
from vla_rl.rewards.config import JUDGES, REWARDS_ONLY
from vla_rl.rollout.play import on_actions
from vla_rl.runs.environment import earlier_jobs, record_job
from vla_rl.runs.folder import Row, RunFolder, Summary, readable_rows
from vla_rl.runs.hashes import hash_checkpoint, hash_reward
from vla_rl.runs.loggers import Log, open_guarded
from vla_rl.runs.progress import Display, clock
from vla_rl.runs.scoring import Conditions, Scoring
from vla_rl.stop import Stop
from vla_rl.storage import is_whole, read_json
from vla_rl.training.backend import RolloutBackend
from vla_rl.training.checkpoints import Checkpoints, Counters
from vla_rl.training.harm import Fall, describe_harm, fall_on_test
from vla_rl.training.loop import LearnerRank
from vla_rl.training.monitor import SPENT, RLMonitor, Validation
from vla_rl.training.plan import Forecast, Workload
from vla_rl.training.ranks import run_on_ranks
from vla_rl.training.settings import RLSettings

_LITTLE_TO_GAIN = 0.95


def run_rank(
    settings: RLSettings,
    folder: RunFolder,
    ranks: LearnerGroup,
    device: torch.device,
    open_backend: Callable[[], RolloutBackend],
    display: Display,
    stop: Stop,
    started: float,
) -> Summary:
    """Do one rank's part of a run, from opening its simulators to the report. Only rank 0 prints."""
    folder = ranks.broadcast(folder)  # one that is named by the clock may differ
    # So may the commit of a Hub name, which can move between two ranks' look-ups.
    commits = ranks.broadcast({key: value for key, value in vars(settings.policy).items() if is_pinned(value)})
    if commits and ranks.rank > 0:
        settings = replace(settings, policy=replace(settings.policy, **commits))

    def start() -> tuple[RolloutBackend, Algorithm, tuple[str, ...]]:
        if settings.run.resume and ranks.rank == 0:
            stack.enter_context(folder.locked())
        backend = stack.enter_context(closing(open_backend()))
        setup = replace(
            settings.setup(backend.env.spec, device, folder.replay),
            halt=backend.robot.halt if backend.robot else None,
            ranks=ranks,
            reward_model=backend.reward_model,
            collector=backend.collector,
        )
        algorithm = stack.enter_context(closing(settings.algo.start(setup)))
        backend.use(algorithm.agent, folder.path, ranks)
        return backend, algorithm, algorithm.prepare(backend.env)

    def lead(learner: LearnerRank) -> Summary:
        run = OnlineRun(settings, learner, backend, folder, display, stop, started)
        if summary := run.finished():
            display.say(f"The run in {folder.path} is finished, and stays as it is. {run.how_to_extend()}")
            return summary
        return run.run(device, plan, stack)

    try:
        with ExitStack() as stack:
            with ranks.shared_errors():
                backend, algorithm, plan = start()
            summary = run_on_ranks(algorithm, ranks, stop, backend, lead)
    except torch.OutOfMemoryError as error:
        raise RunError(
            "The GPU ran out of memory. Stop other programs on it, or lower sim.slots (with PPO and GRPO also "
            "algo.device_cache_gib or algo.micro_batch), and add run.resume=true to continue."
        ) from error
    if ranks.rank == 0:
        display.say(f"After: {summary.after}, in {clock(summary.wall_s)}", "bold")
        display.say(f"Report: {folder.report}\nPolicy: {folder.policy}")
    return summary


class OnlineRun:
    """The run as rank 0 leads it. Constructing it reads a resumed run's checkpoint, and writes nothing."""

    def __init__(
        self,
        settings: RLSettings,
        learner: LearnerRank,
        backend: RolloutBackend,
        folder: RunFolder,
        display: Display,
        stop: Stop,
        started: float,
    ) -> None:
        self._settings, self._learner, self._backend = settings, learner, backend
        self._folder, self._display, self._stop = folder, display, stop
        self._algorithm, self.policy, self._spec = learner.algorithm, learner.algorithm.policy, backend.env.spec
        self._checkpoints = checkpoints = Checkpoints(folder, learner)
        start = Counters(learner.base_hash(), hash_reward(settings.reward))
        self._suites = plan_suites(settings.place.by_suite(), "test", settings.eval.episodes)
        self._scoring("after")  # which refuses a damaged line now, and not when training is over
        self._require_same_tasks()
        self._before_is_cut = not self._scoring("before").is_complete()
        resumed = checkpoints.resume(start, needs_start=self._before_is_cut or not settings.val.episodes)
        self._has_begun = resumed is not None

        given = UNKNOWN if resumed else _given_starts(settings)
        counters = resumed or replace(start, exposure=asdict(given | _own_starts(settings)))
        self._seen = SeenStartStates.from_dict(counters.exposure) if counters.exposure else UNKNOWN
        self._overlap, self._doubts = _tested_overlap(self._seen, settings, self._suites, backend)
        self._given_overlap = _tested_overlap(given, settings, self._suites, backend)[0]

        done, wanted = counters.iteration, settings.algo.iterations
        require(wanted >= done, "algo.iterations", wanted, f"at least the {done} done")
        logged = {row["iteration"]: row for row in readable_rows(folder.metrics) + checkpoints.metrics(done)}
        metrics = [logged[each] for each in range(1, done + 1) if each in logged]
        self._monitor = RLMonitor(settings, learner, backend, folder, checkpoints, counters, metrics, display, started)

    def finished(self) -> Summary | None:
        """Return the summary of a resumed run that has nothing left to do, and whose results are all whole."""
        folder, ending, monitor = self._folder, self._ending(), self._monitor
        if ending.get("kept_iteration") is None or not (folder.report.exists() and is_whole(folder.policy, TRAINED_IN)):
            return None
        done, rows = ending.get("iterations"), readable_rows(folder.metrics)
        at_end = monitor.done == monitor.last_iteration() or monitor.lost_reward()
        ends = done == self._settings.algo.iterations or (done == monitor.done and at_end)
        return folder.finished() if ends and len(rows) == done else None

    def how_to_extend(self) -> str:
        if self._monitor.lost_reward():
            return "algo.patience=null trains further."
        if self._monitor.last_iteration() == self._monitor.done < self._settings.algo.iterations:
            return SPENT
        return "Raise algo.iterations to train further."

    def run(self, device: torch.device, plan: Sequence[str], held: ExitStack) -> Summary:
        """Open the folder, test, train, and test again. `plan` is printed, and `held` keeps the folder's lock."""
        settings, monitor, display = self._settings, self._monitor, self._display
        values = self._open_folder(device, held)
        workload = Workload.left_in(self._folder, settings, self._spec)
        forecast = Forecast(settings, self._spec, workload, self._algorithm, self._learner.ranks.size, display)
        logger = open_guarded(settings.logger, self._folder.path, values, monitor.done, monitor.warn)
        with logger as log, on_actions(forecast.on_actions):

            def on_iteration(number: int, row: Mapping[str, float]) -> None:
                log(number, row)
                forecast.on_iteration(number, row)

            self._spec = self._backend.measured_spec()
            for line in plan:
                display.say(line)
            self._test_before()
            self._train(on_iteration)
            return self._test_after()

    def _open_folder(self, device: torch.device, held: ExitStack) -> dict[str, Any]:
        """Make or reopen the folder, once nothing can refuse the run any more. Returns the settings that it stores."""
        settings, folder, policy, spec = self._settings, self._folder, self.policy, self._spec
        policy.caveats += self._backend.preflight(policy)
        values = to_values(settings)
        values["policy"] |= settings.policy.resolved(spec, policy)
        values["run"] |= {"resume": False, "max_hours": None}  # these belong to one job
        if settings.run.resume:
            self._learner.require_shared(folder.config)
            earlier_jobs(folder.environment)  # which refuses a damaged file
            folder.reopen(values, device)
        else:
            folder.create(values, device)
            held.enter_context(folder.locked())
            self._learner.require_shared(folder.config)
        env, learners = self._backend.env, self._learner.ranks.size
        sizes = {"cores": usable_cores(), "threads": torch.get_num_threads()}
        sizes |= {
            "slots": env.slots,
            "workers": env.workers,
            "groups": env.slot_groups,
        } | self._algorithm.chosen_sizes()
        record_job(folder.environment, device, sizes)
        where = f"{device}, {learners} learners" if learners > 1 else device
        self._display.say(
            f"Training {policy.label} on {spec.simulator}/{spec.suite} ({where}) in {folder.path}", "bold"
        )
        self._display.note(*policy.caveats, *spec.caveats)
        self._display.say(f"Sizes: {', '.join(f'{name} {size:,}' for name, size in sizes.items())}.")
        return values

    def _test_before(self) -> None:
        folder, monitor, reward = self._folder, self._monitor, self._settings.reward
        if reward.detects_success:
            monitor.warn(JUDGES if reward.evaluates else REWARDS_ONLY)
        for doubt in self._doubts:
            monitor.warn(doubt)
        self._rewind()
        if self._has_begun:
            self._make_up_for_losses()
            if monitor.counters.before:
                self._warn_of_protocol(monitor.counters.before["protocol"])
        else:
            found = self._test("before")
            tested = {"hash": found.weights, "overlap": self._given_overlap, "protocol": found.suites[0]["protocol"]}
            val = monitor.validate()
            monitor.counters = replace(
                monitor.counters, before=tested, start_val=val.success, start_val_return=val.env_return
            )
            monitor.note_best(val)
            monitor.save()
            self._stop.release()
        before = score_rows([row for row in folder.rows(folder.episodes) if row["stage"] == "before"])
        self._display.say(f"Before: {before}")
        if before.success > _LITTLE_TO_GAIN:
            monitor.warn(f"The policy starts at {before.success:.0%}, so little is left to gain. Try harder tasks.")

    def _train(self, log: Log) -> None:
        try:
            self._monitor.train(self._stop, log, self._save_policy)
        except RankLost:  # which is no ending: the run is resumed
            raise
        except RunError as error:
            self._monitor.caveats.append(f"The run stopped early. {error}")
            with suppress(RunError):  # the disk may be what stopped it
                self._report(None, hash_checkpoint(self.policy))
            raise

    def _test_after(self) -> Summary:
        kept, is_start, fall = self._keep_best()
        self._algorithm.close()  # a learner that died now would halt the robot for nothing
        weights, episodes = self._test("after").weights, self._folder.rows(self._folder.episodes)
        if fall := fall or fall_on_test(episodes):
            algo, sparse = self._settings.algo, self._settings.reward.sparse
            self._monitor.warn(describe_harm(fall, kept, is_start, self._monitor.metrics, algo, sparse))
        for caveat in diverged_caveats(episodes):
            self._monitor.warn(caveat)
        return self._report(kept, weights, harmed=fall is not None, kept_start=is_start)

    def _keep_best(self) -> tuple[int, bool, Fall | None]:
        """Put the best policy in `policy/` and in memory.

        Returns its iteration, whether it is still the starting policy, and how the last iteration fell below that.

        A last iteration between two validations competes too, but the counters do not remember it: an
        extended run must equal one that never stopped.
        """
        monitor, wanted = self._monitor, self._settings.val
        self._algorithm.finish_updates()
        between = bool(wanted.episodes and monitor.done % wanted.every)
        val = monitor.validate() if between else Validation.of(monitor.metrics[-1] if monitor.metrics else {})
        fall, kept = monitor.fall(val.success), monitor.counters.best_iteration
        if between and not fall and val.at_least(monitor.counters):
            kept = monitor.done
        idle = self._algorithm.warming_up(monitor.done)
        if kept != monitor.done:
            self._checkpoints.load_weights(kept)
        is_start = kept == 0 or self._algorithm.warming_up(kept) is not None
        if idle:
            monitor.warn(f"The run ended within {idle}, so the policy has not changed.")
        elif is_start and not fall:
            monitor.warn("No iteration did as well on val as the starting policy, so that is the one kept.")
        elif change := self._algorithm.describe_change():
            monitor.warn(change)
        self._save_policy()
        return kept, is_start, fall

    def _save_policy(self) -> None:
        self._folder.save_policy(self._algorithm.save_policy, self._spec, self._seen)

    def _test(self, stage: str) -> Conditions:
        """Play the test of `stage`. The episodes of an interrupted one count if nothing has changed since."""
        folder, conditions = (
            self._folder,
            Conditions.of(stage, self.policy, self._monitor.counters.reward_hash, self._suites),
        )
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
                scoring.play(suite, self._learner.evaluate, count)
            if len(suites) > 1:
                self._display.say(f"{suite.title}: {scoring.score(suite)}")

    def _report(self, kept: int | None, weights: str | None, **verdicts: bool) -> Summary:
        counters, robot = self._monitor.counters, self._backend.robot
        facts = dict(robot.facts()) if robot else {}
        if counters.start_val_return is not None:
            facts["start_val_return"] = counters.start_val_return
        summary = self._folder.summarise(
            self._suites,
            self.policy,
            self._monitor.wall_s(),
            counters.env_steps,
            weights,
            overlap=self._overlap,
            iterations=counters.iteration,
            kept_iteration=kept,
            start_val=counters.start_val,
            base_hash=(counters.before or {}).get("hash"),
            base_overlap=(counters.before or {}).get("overlap", self._overlap),
            **verdicts,
            **facts | {"caveats": [*self._monitor.caveats, *facts.get("caveats", ())]},
        )
        write_report(self._folder)
        return summary

    def _require_same_tasks(self) -> None:
        """Refuse other tasks than the first test's, which an edit of config.yaml or of the simulator may cause."""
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
                self._monitor.warn(
                    f"The {key} was '{then.get(key)}' in the test before training, and is '{now.get(key)}' since the "
                    "run was resumed, so the change in success may not come from training alone."
                )

    def _ending(self) -> Row:
        """Return the summary of an earlier ending. It is empty if there is none, or it is damaged."""
        try:
            return read_json(self._folder.summary)
        except InputError:
            return {}

    def _rewind(self) -> None:
        """Make the folder say what the checkpoint says. Results of an earlier ending are set aside."""
        folder, counters, checkpoints = self._folder, self._monitor.counters, self._checkpoints
        for note in checkpoints.notes:
            self._monitor.warn(note)
        checkpoints.repair()
        ended, ending, logged = folder.summary.exists(), self._ending(), readable_rows(folder.metrics)
        if ended or counters.iteration < self._monitor.last_iteration():
            folder.drop_stage("after")

        # `policy/` may be of an iteration that the checkpoint does not list as its best: one that won between two
        # validations, or whose own checkpoint is gone. It is no candidate from here on, but is not lost.
        later_winners = [
            row["iteration"]
            for row in logged
            if row["iteration"] > counters.iteration and "val_success" in row and Validation.of(row).at_least(counters)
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

        folder.write_rows(folder.metrics, self._monitor.metrics)
        if lost := counters.iteration - len(self._monitor.metrics):
            self._monitor.warn(f"metrics.jsonl was cut, and lacks {lost} of the first {counters.iteration} iterations.")

    def _make_up_for_losses(self) -> None:
        """Play again what `episodes.jsonl` has lost of the first test, and find a new best if that was lost."""
        if self._before_is_cut:
            self._display.note("episodes.jsonl was cut, so the starting policy plays the missing episodes again.")
            with self._weights_of(0):
                self._play("before")
        if self._checkpoints.lost_best and (val := self._monitor.validate()).at_least(self._monitor.counters):
            self._monitor.note_best(val)

    @contextmanager
    def _weights_of(self, iteration: int) -> Iterator[None]:
        """Load another iteration's weights for a while, before a resumed run has trained."""
        self._checkpoints.load_weights(iteration)
        yield
        self._checkpoints.load_weights(self._monitor.done)


def _given_starts(settings: RLSettings) -> SeenStartStates:
    """Return the start states that the starting policy and the demonstrations have seen."""
    data = settings.demonstrations
    return read_seen_starts(settings.policy) | (
        demonstrated_start_states(data, read_demonstrations(data)) if data else SeenStartStates()
    )


def _own_starts(settings: RLSettings) -> SeenStartStates:
    """Return those that exploring and validating add."""
    spec = settings.place.spec()
    episodes = training_plan(spec, settings.seed, range(len(spec.tasks)))
    episodes += evaluation_plan(spec, "val", min(settings.val.episodes, 1))
    return SeenStartStates.of(spec, episodes)


def _tested_overlap(
    seen: SeenStartStates, settings: RLSettings, suites: Sequence[SuitePlan], backend: RolloutBackend
) -> TrainingOverlap:
    """Return whether the start states of the run's tests are among those `seen`."""
    pairs = zip(settings.place.by_suite(), suites, strict=True)
    return worst_overlap(checked_overlap(seen, sim, suite, backend.start_digests) for sim, suite in pairs)

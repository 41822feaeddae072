"""`doctor`'s sequence of checks: the machine, the simulator, the dataset, the policy, and a rehearsal of the run."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vla_rl.algorithms.base import Algorithm
from vla_rl.contracts import Conventions, Env, EnvSpec, Episode, InputError, Observation, RunError, bounded
from vla_rl.data.demonstration import Demonstration
from vla_rl.data.reading import read_demonstrations
from vla_rl.diagnosis import agreement, dataset, drafts, system
from vla_rl.diagnosis.actions import check_first_grip, has_gripper
from vla_rl.diagnosis.agreement import (
    DemoSteps,
    check_spread,
    first_actions,
    from_dataset,
    from_expert,
    resized,
    spaced,
)
from vla_rl.diagnosis.dataset import check_frames
from vla_rl.diagnosis.findings import fault_from, unchecked
from vla_rl.diagnosis.picture import PICTURE, policy_pictures, write_picture
from vla_rl.diagnosis.transforms import FrameTransform
from vla_rl.diagnosis.trial import check_trial, play_trial, rehearse
from vla_rl.distributed.device import choose_device
from vla_rl.evaluation.plans import evaluation_plan
from vla_rl.evaluation.video import write_video
from vla_rl.policy import Agent, MissingConventions, Model
from vla_rl.rewards.config import RewardModelConfig
from vla_rl.rollout.play import begin_history
from vla_rl.sampling.deployment import deploy
from vla_rl.training.preflight import (
    Finding,
    check_allowed_range,
    check_range,
    check_state,
    check_weights,
    inner_policy,
)
from vla_rl.training.settings import RobotTrainSettings, TrainSettings

_MAX_BATCH = 32


@dataclass
class DoctorConfig:
    episodes: int = bounded(12, ge=2, le=1000)  # over all tasks, for each of the policy, the expert and the dataset
    moments: int = bounded(192, ge=agreement.FEWEST_MOMENTS, le=10_000)  # observations to compare on
    expert: bool = True  # whether the simulator's scripted expert may stand in for demonstrations


class Examination:
    """Runs the checks in order, and collects `findings`. Files go into `folder`.

    A fault skips only the checks that it would mislead. A robot is never opened.
    """

    def __init__(
        self,
        settings: TrainSettings | RobotTrainSettings,
        config: DoctorConfig,
        folder: Path,
        on_finding: Callable[[Finding], None],
    ) -> None:
        self._settings, self._config, self._folder, self._on_finding = settings, config, folder, on_finding
        self.findings: list[Finding] = []
        self._env: Env | None = None
        self._plan: list[Episode] = []
        self._starts: Observation | None = None  # first observations: live ones, or on a robot the dataset's
        self._demonstrations: list[Demonstration] = []
        self._data: EnvSpec | None = None  # None: there is no dataset, or it cannot be trusted
        self._data_conventions: Conventions | None = None
        self._model: Model | None = None
        self._wins: int | None = None  # successes of the policy among the episodes of `_plan`

    def run(self) -> None:
        self._add(system.check_install())
        with ExitStack() as self._stack:
            if not (self._run_stage("devices", self._check_devices) and self._run_stage("simulator", self._check_pins)):
                return
            self._run_stage("settings", self._check_settings)
            works = True
            if isinstance(self._settings, RobotTrainSettings):
                how = "Rehearse with `vla-rl deploy robot.safety.dry_run=true`."
                self._add(Finding("robot", "unknown", "`doctor` never connects to a robot.", how))
            elif not (works := self._run_stage("simulator", self._check_simulator)):
                self._env = None
            if self._settings.data.path is not None:
                self._run_stage("data", self._check_dataset)
            if not works:
                return
            algo = self._settings.algo
            if algo.needs_policy():
                if not self._run_stage("checkpoint", self._load_policy):
                    return
                self._run_stage("policy", self._check_policy)
            if self._env is not None:
                self._run_stage("settings", self._rehearse)

    def _run_stage(self, check: str, stage: Callable[[], Iterator[Finding]]) -> bool:
        """Add the findings of `stage`, and return whether it had no fault. An error becomes a fault of `check`."""
        before = len(self.findings)
        try:
            for finding in stage():
                self._add(finding)
        except (InputError, RunError) as error:
            self._add(fault_from(check, error))
        except torch.OutOfMemoryError:
            fix = "Stop other programs on it, or lower sim.slots and algo.micro_batch."
            self._add(Finding("memory", "fault", "The GPU ran out of memory.", fix))
        return all(each.status != "fault" or each.check == "conventions" for each in self.findings[before:])

    def _add(self, finding: Finding) -> None:
        self.findings.append(finding)
        self._on_finding(finding)

    def _check_devices(self) -> Iterator[Finding]:
        self._device = choose_device(self._settings.device)
        yield system.check_device(self._settings.device, self._device)

    def _check_pins(self) -> Iterator[Finding]:
        self._spec = self._settings.place.spec()
        yield system.describe_pins(self._settings.place, self._spec)

    def _check_settings(self) -> Iterator[Finding]:
        self._settings.logger.check()
        self._settings.reward.check(self._spec)
        evaluation_plan(self._spec, "test", self._settings.eval.episodes)
        yield from ()

    def _check_simulator(self) -> Iterator[Finding]:
        sim, spec = self._settings.place, self._spec
        self._env = env = self._stack.enter_context(sim.open())
        yield system.check_contract(sim, env)
        # Few tasks, since building one may take seconds. Never a `test` episode: its outcome must steer no setting.
        count = self._config.episodes
        tasks = [spec.tasks[n].index for n in spaced(len(spec.tasks), max(count // 3, 1))]
        self._plan = sorted(
            (spec.episode(tasks[n % len(tasks)], "val", n // len(tasks)) for n in range(count)),
            key=lambda episode: (episode.suite, episode.task),
        )
        batches = (self._plan[first : first + env.slots] for first in range(0, count, env.slots))
        self._starts = Observation.concat([env.reset(range(len(each)), each).on_host() for each in batches])
        yield system.check_rendering(env, self._starts)

    def _check_dataset(self) -> Iterator[Finding]:
        spec, before = self._spec, len(self.findings)
        read = read_demonstrations(self._settings.data, to_imitate=True)
        self._data_conventions = read.conventions
        facts = [note for note in read.notes if note not in read.warnings]
        yield Finding("data files", "ok", " ".join([f"{len(read.episodes)} demonstrations are read.", *facts]))
        yield from (Finding("data range", "warning", text, "Check data.conventions.") for text in read.warnings)
        told = {task.instruction for task in spec.tasks}
        ours = [each for each in read.episodes if each.low_dim.instructions[0] in told]
        if not ours:
            text = f"No demonstration has a chosen task's instruction, such as '{spec.tasks[0].instruction}'."
            yield Finding("data", "warning", text, f"Check {spec.group}.suite and the dataset's wording.")
        pool = ours or read.episodes
        chosen, data = [pool[n] for n in spaced(len(pool), self._config.episodes)], read.spec
        yield (mode := dataset.check_motion(data, chosen))
        yield dataset.check_gripper(data, chosen)
        if (convert := data.action.conversion(spec.action)) is not None:  # as a policy does
            data = replace(data, action=spec.action)
            chosen = [replace(each, actions=convert(each.actions)) for each in chosen]
        self._demonstrations = chosen
        yield from dataset.check_description(data, spec, chosen)
        if convert is None:
            why = "The dataset's actions cannot be replayed here."
            yield from unchecked(("data orientation", "replay"), why, "Choose the simulator that it was recorded in.")
        elif self._env is not None and self._starts is not None:
            replays = dataset.replay(self._env, data, chosen)
            yield from check_frames(replays, self._starts)
            if replays[0].video is not None:
                write_video(self._folder / "replay.mp4", replays[0].video)
            if mode.status == "ok" and spec.action.mode != "absolute":
                yield dataset.check_scale(replays)
            yield dataset.check_success(replays, data, spec, "seeding" not in self._settings.place.exemptions())
        if all(each.status != "fault" or each.check == "step limit" for each in self.findings[before:]):
            self._data = data

    def _load_policy(self) -> Iterator[Finding]:
        """Load the policy. If it states no conventions, write a draft of them and go on with that."""
        config, spec = self._settings.policy, self._spec
        unstated = config.unstated_inputs() if getattr(config, "conventions", "") is None else None
        try:
            self._model = config.load(spec, self._device)
        except MissingConventions:
            if unstated is None:
                raise
            if self._data_conventions is not None and drafts.describes(self._data_conventions, unstated):
                draft = drafts.write_draft(self._folder, self._data_conventions)
                text = "The checkpoint states none, so the dataset's own are used."
                yield Finding("conventions", "warning", text, f"Add policy.conventions={draft}")
            else:
                draft = drafts.write_draft(self._folder, drafts.guess(unstated, spec))
                fix = "Check the draft, in which the checks below correct what they can, and add policy.conventions="
                text = "The checkpoint does not say what its inputs and actions mean."
                yield Finding("conventions", "fault", text, f"{fix}{draft}")
            guessing: dict[str, Any] = {"conventions": str(draft)}
            self._settings = replace(self._settings, policy=replace(config, **guessing))
            self._model = self._settings.policy.load(spec, self._device)
        else:
            if unstated is not None:
                draft = drafts.write_draft(self._folder, self._model.conventions)
                fix = f"Check them, and add policy.conventions={draft}"
                yield Finding(
                    "conventions", "unknown", "The checkpoint states none, so the usual ones are assumed.", fix
                )
        weights = check_weights(self._model)
        yield replace(weights, text=" ".join((weights.text, *self._model.caveats)))

    def _check_policy(self) -> Iterator[Finding]:
        assert self._model is not None
        agent, spec, starts = deploy(self._model, self._settings.sampler), self._spec, self._starts
        checks = agreement.checks_for(agent, spec)
        if self._data is not None and (problems := agent.conventions.misfits(self._data)):
            self._data = None
            text = f"It cannot be shown to the policy. With it in the simulator's place, {'; '.join(problems)}."
            yield Finding("data", "warning", text, "Correct data.conventions.")
        if starts is None and self._data is not None:
            starts = resized(
                Observation.concat([next(each.iter_observations()) for each in self._demonstrations]), spec.cameras
            )
        if starts is None:
            yield from unchecked(("state statistics", *checks), *self._why_no_demonstrations())
            return
        starts, policy = begin_history(starts, agent.history), inner_policy(agent)
        yield self._draw_picture(agent, starts.take([0]))

        state, conventions = check_state(policy, spec, starts) if policy else (None, None)
        if state is not None:
            yield self._with_correction(state, conventions) if conventions else state
        transform = FrameTransform()
        if state is not None and state.status == "fault":
            yield from unchecked(checks, "A policy with a wrong state shows nothing else.", "Fix that first.")
        elif (steps := self._demo_steps(agent)) is not None:
            if policy is not None and (spread := check_spread(policy, spec, steps.observation)):
                yield spread
            found = agreement.check_agreement(agent, spec, steps, self._batch_size())
            transform = found.transform
            corrected = transform.corrected((policy or agent).conventions)
            verified = any(each.check == "data orientation" and each.status == "ok" for each in self.findings)
            for each in found.findings:
                if each.status == "fault" and each.check in agreement.CAMERA_CHECKS and self._data and not verified:
                    each = replace(each, text=f"{each.text} Or the dataset's own frames are the wrong ones.")
                yield self._with_correction(each, corrected) if each.status == "fault" and not each.fix else each
        else:
            yield from self._check_without_demonstrations(agent, starts)
        if self._env is not None:
            outcomes = play_trial(self._env, self._plan, agent, self._settings.seed, FrameTransform())
            self._wins = sum(each.success for each in outcomes)
            if outcomes[0].video is not None:
                write_video(self._folder / "trial.mp4", outcomes[0].video)
            corrected_outcomes = (
                play_trial(self._env, self._plan, agent, self._settings.seed, transform) if transform.changes else None
            )
            yield check_trial(outcomes, corrected_outcomes)

    def _demo_steps(self, agent: Agent) -> DemoSteps | None:
        if self._data is not None:
            return from_dataset(self._demonstrations, self._config.moments, agent.history, self._spec.cameras)
        if self._env is None or not self._config.expert:
            return None
        try:
            return from_expert(self._env, self._plan, self._config.moments, agent.history)
        except InputError:  # the simulator has no expert for these tasks
            return None

    def _check_without_demonstrations(self, agent: Agent, starts: Observation) -> Iterator[Finding]:
        first = first_actions(agent, starts, self._batch_size())
        found = [check_range(self._spec, first, starts.state.get("eef_pos"))]
        if found[0] and np.isfinite(first).all() and (policy := inner_policy(agent)):
            # First actions are a poor sample: demonstrators often begin at rest. The statistics must agree.
            found = [check_allowed_range(policy, self._spec, starts.take([0]))]
        if self._env is not None and has_gripper(self._spec) and system.fingers_start_open(self._env):
            found.append(check_first_grip(self._spec.action, first))
        yield from (named := [each for each in found if each is not None])
        said = {each.check for each in named}
        left = tuple(check for check in agreement.checks_for(agent, self._spec) if check not in said)
        yield from unchecked(left, *self._why_no_demonstrations())

    def _why_no_demonstrations(self) -> tuple[str, str]:
        why = "This cannot be known without demonstrations."
        if self._settings.data.path is not None:
            return why, "Mend those of data.path, as above."
        return why, "Give data.path= a few that the policy learnt from, or of the same tasks."

    def _with_correction(self, finding: Finding, conventions: Conventions) -> Finding:
        """Write the corrected `conventions`, and add to the finding's `fix` how to use them."""
        assert self._model is not None
        if inner_policy(self._model) is None:  # a server's conventions are not the client's to change
            how = "Correct the frames within this black box. For a server, run `vla-rl doctor` on its checkpoint."
        else:
            how = drafts.write_correction(self._folder, self._settings.policy, conventions)
        return replace(finding, fix=f"{finding.fix} {how}".strip())

    def _draw_picture(self, agent: Agent, first: Observation) -> Finding:
        policy = inner_policy(agent)
        seen = policy_pictures(policy, first) if policy else None
        rows = {"Simulator" if self._env else "Dataset": {role: each[0] for role, each in first.images.items()}}
        if seen is None:
            rows["Sent to the policy"] = {key: each[0] for key, each in agent.conventions.frames(first).items()}
        else:
            rows["Policy sees"] = seen
        if self._env is not None and self._demonstrations:
            rows["Dataset"] = {
                role: each[0] for role, each in next(self._demonstrations[0].iter_observations()).images.items()
            }
        if not agent.conventions.cameras:
            return Finding("picture", "ok", "The policy reads no camera.")
        write_picture(self._folder / PICTURE, first.instructions[0], {name: row for name, row in rows.items() if row})
        if seen is None:
            why = f"{self._folder / PICTURE} shows what the policy is given, and not what it makes of that."
            return Finding("picture", "unknown", why, "A `Policy` shows it by defining `pictures`.")
        return Finding("picture", "ok", f"{self._folder / PICTURE} shows what the policy sees.")

    def _rehearse(self) -> Iterator[Finding]:
        assert self._env is not None
        with closing(self._algorithm()) as algorithm:
            yield from rehearse(algorithm, self._settings, self._env, self._plan, self._wins)

    def _algorithm(self) -> Algorithm:
        settings, algo = self._settings, self._settings.algo
        setup = settings.setup(self._spec, self._device, self._folder / "replay")
        if self._model is not None and (algorithm := algo.start_from(self._model, setup)):
            return algorithm
        self._model = None  # the algorithm loads its own, and two may not fit in memory
        gc.collect()
        if isinstance(settings.reward, RewardModelConfig) and setup.data is not None:  # it labels the demonstrations
            setup = replace(setup, reward_model=settings.reward.load_model(self._spec, self._device))
        return algo.start(setup)

    def _batch_size(self) -> int:
        """Return no more observations than a run would encode together."""
        return min(self._env.slots, _MAX_BATCH) if self._env else 1

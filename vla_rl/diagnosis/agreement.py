"""Comparing a policy with a demonstrator: which transform of the frames makes it act alike, and how well it does."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial

import numpy as np
import torch
from PIL import Image

from vla_rl.contracts import AXIS_ANGLE, Env, EnvSpec, Episode, Observation
from vla_rl.data.demonstration import Demonstration
from vla_rl.diagnosis.actions import MIN_CORRELATION, compare_gripper, compare_motion, correlations, has_gripper
from vla_rl.diagnosis.findings import unchecked
from vla_rl.diagnosis.transforms import FrameTransform, beats, best_transform, swappable_pairs
from vla_rl.policy import Agent, Memory, Policy
from vla_rl.rollout.play import EpisodeState, play
from vla_rl.rollout.recording import Expert
from vla_rl.training.preflight import RETRAIN, Finding, Status, check_range, motion_coordinates

_KEPT_PER_EPISODE = 48  # the most steps that are kept of an expert's episode, whose length is not known beforehand
CAMERA_CHECKS = ("camera roles", "camera orientation", "colour order")
CHECKS = (*CAMERA_CHECKS, "action axes", "action scale", "gripper")
_GAIN = 0.25  # the share of the disagreement that a change of the frames must remove
_ROUGH_MOMENTS = 32  # steps on which a transform is first tried
FEWEST_MOMENTS = 24  # on fewer, some transform would fit by chance
_GROUPS = 12  # stretches of time that count as independent
_REVERSED = -0.4  # the correlation below which a coordinate is compared with its sign changed
_FAINT = 0.1  # a smaller spread of the normalised state means that its statistics are too wide
_MOVED = 0.05  # the motion, in metres or radians, from which that is judged


@dataclass(frozen=True)
class DemoSteps:
    """N observations and the actions that followed, by episode and time. `source` names the demonstrator."""

    source: str
    observation: Observation
    actions: np.ndarray  # [N, D]


@dataclass(frozen=True)
class Agreement:
    findings: list[Finding]
    transform: FrameTransform = field(default_factory=FrameTransform)  # under which the policy agrees best


def check_agreement(agent: Agent, spec: EnvSpec, steps: DemoSteps, at_once: int) -> Agreement:
    """Check the cameras, axes, scale and gripper, asking `agent` for at most `at_once` actions at a time.

    The search for a transform ignores each coordinate's sign and a common scale, so that a fault of the actions does
    not hide one of the frames. Signs and scale are judged afterwards, on the corrected frames.
    """
    columns, source = motion_coordinates(spec.action), steps.source
    demonstrated, checks = steps.actions.astype(np.float64), checks_for(agent, spec)

    @cache
    def predicted(transform: FrameTransform, every: int) -> np.ndarray:
        sample = steps.observation.take(range(0, len(demonstrated), every))
        return first_actions(agent, transform.apply(sample), at_once)

    def errors(transform: FrameTransform, every: int = 1) -> np.ndarray:
        """Return 1 - correlation for each group of steps, using one step in `every`."""
        ours, theirs = predicted(transform, every)[:, columns], demonstrated[::every, columns]
        ours = ours * np.where(correlations(ours, theirs) < _REVERSED, -1, 1)
        each = np.square(_standardised(ours) - _standardised(theirs)).mean(1) / 2
        return np.array([group.mean() for group in np.array_split(each, min(_GROUPS, len(each)))])

    positions = steps.observation.state.get("eef_pos")
    unchanged = predicted(FrameTransform(), 1)
    range_fault = check_range(spec, unchanged, positions)
    like_demonstrator = check_range(spec, demonstrated, positions) is not None and np.isfinite(unchanged).all()
    if range_fault and not like_demonstrator:
        left = tuple(check for check in checks if check != range_fault.check)
        return Agreement([range_fault, *unchecked(left, "Such actions show nothing else.", "Fix that first.")])
    if len(demonstrated) < FEWEST_MOMENTS:
        why = f"The {len(demonstrated)} actions of {source} are too few."
        return Agreement(unchecked(checks, why, "Raise doctor.episodes, or give more demonstrations."))
    sizes = {role: frames.shape for role, frames in steps.observation.images.items()}
    used = [role for role in agent.conventions.cameras if role in sizes]
    rough = partial(errors, every=max(len(demonstrated) // _ROUGH_MOMENTS, 1))
    transform = best_transform(sizes, used, errors, _GAIN, rough) if used else FrameTransform()
    before, after = (1 - float(errors(each).mean()) for each in (FrameTransform(), transform))
    if after < MIN_CORRELATION:
        why = f"The policy does not act like {source} (correlation {before:.2f}), however its frames are turned."
        how = "Give data.path= what it learnt from. If it is untrained or of other tasks, run `vla-rl sft` first."
        return Agreement(unchecked(checks, why, how))

    findings = _camera_findings(transform, f"from {before:.2f} to {after:.2f}", after, source) if used else []
    rivals = {
        "camera roles": {replace(transform, swapped=pair): "exchanged" for pair in swappable_pairs(sizes, used)},
        "camera orientation": {replace(transform, mirrored=transform.mirrored ^ frozenset(used)): "mirrored"},
        "colour order": {replace(transform, bgr=True): "BGR"},
    }
    for number, finding in enumerate(findings):
        if finding.status != "ok":
            continue
        if others := rivals[finding.check]:
            rival = min(others, key=lambda each: rough(each).mean())
            if not beats(rough(transform), rough(rival), 2 * _GAIN, 0.0):
                findings[number] = _close_call(finding, others[rival], errors(transform), errors(rival), source)
        elif len(sizes) > 1:
            why = "The cameras differ in size, so swapping them cannot be tried."
            findings[number] = Finding(finding.check, "unknown", why, "Compare the picture with what it learnt from.")
    findings += compare_motion(spec, predicted(transform, 1), demonstrated, source)
    if has_gripper(spec):
        findings.append(compare_gripper(spec.action, predicted(transform, 1), demonstrated, source))
    return Agreement(findings, transform)


def checks_for(agent: Agent, spec: EnvSpec) -> tuple[str, ...]:
    """Return those of `CHECKS` that apply to this agent and environment."""
    absent = set() if agent.conventions.cameras else set(CAMERA_CHECKS)
    if not has_gripper(spec):
        absent.add("gripper")
    return tuple(check for check in CHECKS if check not in absent)


def check_spread(policy: Policy, spec: EnvSpec, seen: Observation) -> Finding | None:
    """Warn if the statistics are so wide that the arm's motion in `seen` hardly changes the normalised state."""
    own = policy.conventions
    vectors = own.state_vector(seen) if own.state else None
    if vectors is None or (normalised := policy.normalise_state(torch.from_numpy(vectors))) is None:
        return None
    fields = np.repeat(own.state, [3 if name == AXIS_ANGLE else spec.state[name] for name in own.state])
    for name in ("eef_pos", "joint_pos"):
        columns = np.flatnonzero(fields == name)
        moved, spread = (np.ptp(each[:, columns], axis=0).max(initial=0) for each in (vectors, normalised.numpy()))
        if moved > _MOVED and spread < _FAINT:
            text = f"They are too wide: {name} varies by {moved:.2g}, and by only {spread:.2g} once it is normalised."
            fix = f"Give the checkpoint the statistics of the data that it learnt from. {RETRAIN}"
            return Finding("state statistics", "warning", text, fix)
    return None


def from_dataset(
    demonstrations: Sequence[Demonstration], count: int, history: int, sizes: Mapping[str, tuple[int, int]]
) -> DemoSteps:
    """Return `count` evenly spaced steps, with frames resized to the simulator's `sizes`."""
    wanted, number = set(spaced(sum(map(len, demonstrations)), count)), 0
    seen, actions = [], []
    for each in demonstrations:
        for observation, action in zip(each.with_history(history), each.actions, strict=True):
            if number in wanted:
                seen.append(resized(observation, sizes))
                actions.append(action)
            number += 1
    return DemoSteps("the demonstrations", Observation.concat(seen), np.stack(actions))


def from_expert(env: Env, plan: Sequence[Episode], count: int, history: int) -> DemoSteps | None:
    """Return `count` steps of the expert's successes, or None if it has none. Without an expert, `InputError`."""
    expert = _RecordingExpert(env, history)
    kept = [pair for outcome in play(env, plan, expert, 0) if outcome.success for pair in expert.kept[outcome.episode]]
    if not kept:
        return None
    seen, actions = zip(*(kept[number] for number in spaced(len(kept), count)), strict=True)
    return DemoSteps("the scripted expert", Observation.concat(seen), np.stack(actions))


def first_actions(agent: Agent, observation: Observation, at_once: int) -> np.ndarray:
    """Return each chunk's first action `[N, D]`. Row n always has the same noise, so only the input varies."""
    rows = range(len(observation))
    batches = (rows[first : first + at_once] for first in rows[::at_once])
    chunks = [agent.act(observation.take(each), [Memory(np.random.default_rng(n)) for n in each]) for each in batches]
    return np.concatenate(chunks)[:, 0].astype(np.float64)


def spaced(total: int, count: int) -> list[int]:
    """Return at most `count` evenly spaced indices below `total`."""
    return np.linspace(0, total - 1, min(count, total)).round().astype(int).tolist()


def resized(observation: Observation, sizes: Mapping[str, tuple[int, int]]) -> Observation:
    """Return `observation` with only the cameras in `sizes`, at those sizes."""
    images = {
        role: np.array([Image.fromarray(frame).resize(sizes[role][::-1], Image.Resampling.BOX) for frame in frames])
        for role, frames in observation.images.items()
        if role in sizes
    }
    return replace(observation, images=images, earlier=tuple(resized(each, sizes) for each in observation.earlier))


class _RecordingExpert(Expert):
    def __init__(self, env: Env, history: int) -> None:
        super().__init__(env, imperfection=0.0)
        self.history = history
        self._every = -(-max(task.max_steps for task in env.spec.tasks) // _KEPT_PER_EPISODE)
        self.kept: dict[Episode, list[tuple[Observation, np.ndarray]]] = defaultdict(list)

    def act(self, observation: Observation, playing: Sequence[EpisodeState]) -> np.ndarray:
        actions = super().act(observation, playing)
        for row, each in enumerate(playing):
            if not each.chunks:
                self.kept[each.episode].clear()
            if each.steps % self._every == 0:
                self.kept[each.episode].append((observation.take([row]).on_host(), actions[row, 0]))
        return actions


def _camera_findings(transform: FrameTransform, change: str, correlation: float, source: str) -> list[Finding]:
    """A fault that conventions can correct has no `fix` yet. `Examination` adds it when it writes them."""
    gain = f"its correlation with {source} rises {change}."
    fine = f"It acts like {source} (correlation {correlation:.2f}), and no other choice does clearly better."
    recolour = "Fine-tune it on RGB frames with `vla-rl sft`, or reverse the input channels of its first convolution."
    found = (
        (transform.swapped, f"The {' and '.join(transform.swapped)} cameras are swapped: once corrected, {gain}", ""),
        (transform.describe_flips(), f"The policy needs {transform.describe_flips()}: once corrected, {gain}", ""),
        (transform.bgr, f"The policy learnt from BGR frames: once corrected, {gain}", recolour),
    )
    return [
        Finding(check, "fault", text, fix) if wrong else Finding(check, "ok", fine)
        for check, (wrong, text, fix) in zip(CAMERA_CHECKS, found, strict=True)
    ]


def _close_call(passed: Finding, name: str, errors: np.ndarray, rival: np.ndarray, source: str) -> Finding:
    """Keep the finding `passed` only if the policy does worse on the `name` frames, whose errors are `rival`."""
    if beats(errors, rival, _GAIN / 2, 2.0):
        return passed
    text = (
        f"Its correlation with {source} is {1 - errors.mean():.2f}, and {1 - rival.mean():.2f} on {name} frames, "
        "which is too close to tell."
    )
    status: Status = "warning" if beats(rival, errors, _GAIN, 2.0) else "unknown"
    return Finding(passed.check, status, text, "Compare the picture with what it learnt from, or raise doctor.moments.")


def _standardised(values: np.ndarray) -> np.ndarray:
    centred = values - values.mean(0)
    return centred / max(np.sqrt(np.square(centred).mean()), 1e-12)

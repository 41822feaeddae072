"""Checks of demonstrations that need no policy: against what they declare, and against the simulator."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
from scipy.ndimage import gaussian_filter

from vla_rl.contracts import Conventions, Conversion, Env, EnvSpec, Episode, Observation, Video
from vla_rl.data.demonstration import Demonstration
from vla_rl.diagnosis.actions import closedness, correlations, has_gripper
from vla_rl.diagnosis.agreement import resized
from vla_rl.diagnosis.findings import unchecked
from vla_rl.diagnosis.transforms import FrameTransform, beats, best_transform
from vla_rl.training.preflight import Finding

CONVERT = "Convert the dataset's actions to the simulator's, or record it again with `vla-rl collect`."
_CHUNK = 2  # actions per step of a replay
_FREE_CHUNKS = 8  # that are compared at an episode's start, before the arm is likely to touch anything
_SCALE = 1.5  # the largest ratio of recorded to replayed motion
_CHECKS = ("data camera roles", "data orientation", "data colour order")
_CORRECT = "in data.conventions or, if `collect` wrote the dataset, in its meta/conventions.json."
_THUMBNAIL = 24  # pixels a side: the layout of a scene, without its small props
_SAME_SCENE, _SAME_FLOW = 0.5, 0.4  # the least correlations of frames, and of their motion
_GAIN = 0.1  # props that lie elsewhere leave an error that no flip removes


@dataclass
class Replay:
    """A demonstration whose actions were executed again in the simulator."""

    demonstration: Demonstration
    episode: Episode
    own_start: bool  # whether `episode` is the one that was recorded
    moving: list[int] = field(default_factory=list)  # the coordinates that move the tool
    success: bool = False
    executed: list[np.ndarray] = field(default_factory=list)  # each chunk's actions
    seen: list[Observation] = field(default_factory=list)  # at the start, and after each of the first chunks
    video: Video | None = None

    def recorded(self) -> list[Observation]:
        """Return what the demonstration saw at the times of `seen`, as far as it goes."""
        return list(islice(self.demonstration.iter_observations(), 0, len(self.seen) * _CHUNK, _CHUNK))


def check_description(data: EnvSpec, spec: EnvSpec, demonstrations: Sequence[Demonstration]) -> list[Finding]:
    """Check that the dataset declares the simulator's actions, and that its episodes fit the step limit."""
    if problems := Conventions(data.action, {}, ()).misfits(spec, "the dataset"):
        return [Finding("data", "fault", f"The {'; '.join(problems)}.", f"Correct data.conventions. {CONVERT}")]
    limit, lengths = max(task.max_steps for task in spec.tasks), [len(each) for each in demonstrations]
    text = (
        f"{len(lengths)} demonstrations take {np.median(lengths):.0f} actions in the median, and the limit is {limit}."
    )
    if np.median(lengths) > limit:
        return [Finding("step limit", "fault", text, f"Set {spec.group}.max_steps={max(lengths)} or more.")]
    return [Finding("step limit", "ok", text)]


def check_motion(data: EnvSpec, demonstrations: Sequence[Demonstration]) -> Finding:
    """Check the action mode: a delta correlates with the next displacement, and a target with the next position."""
    moving = [each for each in demonstrations if len(each) > 1]
    if not moving or (tracked := _tracked_state(data)) is None:
        why = "It needs eef_pos and (x, y, z) actions in the base frame, or joint_pos and an action for each joint."
        return Finding("data action mode", "unknown", why)
    columns, field, places = tracked
    part, subject = data.action.coordinates[columns[0]], "tool" if field == "eef_pos" else "arm"
    positions = [each.low_dim.state[field][:, places] for each in moving]
    given = np.concatenate([each.actions[:-1, columns] for each in moving])
    as_delta = correlations(given, np.concatenate([np.diff(each, axis=0) for each in positions]))
    as_position = correlations(given, np.concatenate([each[1:] for each in positions]))
    text = (
        f"Its actions correlate {as_delta.mean():.2f} with the {subject}'s motion "
        f"and {as_position.mean():.2f} with its position."
    )
    found = "absolute" if as_position.mean() > max(np.abs(as_delta).mean(), 0.8) else "delta"
    if found == "delta" and np.abs(as_delta).mean() < 0.5:
        return Finding("data action mode", "unknown", text)
    if (found == "absolute") != (part.mode == "absolute"):
        return Finding("data action mode", "fault", f"Its actions are {found}, not {part.mode}. {text}", CONVERT)
    against = [
        data.action.names[column].removeprefix("position.")
        for column, correlation in zip(columns, as_delta, strict=True)
        if correlation * (data.action.coordinates[column].unit or 0) < 0 and abs(correlation) > 0.5
    ]
    if found == "delta" and against:
        text = f"The {subject} moves against its {' and '.join(against)} actions."
        return Finding("data action axes", "fault", text, CONVERT)
    return Finding("data action mode", "ok", text)


def check_gripper(data: EnvSpec, demonstrations: Sequence[Demonstration]) -> Finding:
    """Check that the fingers are closer a quarter of a second after a command to close than after one to open."""
    action, lag = data.action, int(np.ceil(data.action.rate_hz / 4))
    usable = [replace(each, actions=each.actions[:-lag]) for each in demonstrations if len(each) > lag]
    if "finger_pos" not in data.state or not has_gripper(data) or not usable:
        return Finding("data gripper", "unknown", "It needs finger_pos, and an action that works the gripper.")
    commands = np.concatenate([each.actions for each in usable])
    widths = np.concatenate([np.abs(each.low_dim.state["finger_pos"][lag:]).sum(1) for each in usable])
    closes = closedness(commands, action)
    correlation = float(correlations(closes[:, None], -widths[:, None])[0])
    gripper, (opens, shuts) = next(iter(action.grippers.items()))
    declared = f"As it is declared, {opens:g} opens and {shuts:g} closes."
    fix = "Give the gripper's true ends in data.conventions or, if `collect` wrote the dataset, record it again."
    if np.ptp(closes) < 0.5 or abs(correlation) < 0.3:
        return Finding("data gripper", "unknown", "The demonstrations do not both open and close the gripper.")
    if correlation < 0:
        return Finding(
            "data gripper",
            "fault",
            f"Its gripper is inverted: the fingers open where they should close. {declared}",
            fix,
        )
    if not (-1.5 < closes.min() < -0.3 and 0.3 < closes.max() < 1.5):
        given = commands[:, gripper]
        text = f"Its gripper has another range, {given.min():g} to {given.max():g}. {declared}"
        return Finding("data gripper", "fault", text, fix)
    return Finding("data gripper", "ok", f"The fingers follow its commands (correlation {correlation:.2f}).")


def replay(env: Env, data: EnvSpec, demonstrations: Sequence[Demonstration]) -> list[Replay]:
    """Replay each demonstration from its own start if that can be restored, or else from another of its task."""
    spec, replays = env.spec, []
    by_instruction = {task.instruction: task.index for task in spec.tasks}
    chosen = {(part.suite, task.index) for part in spec.parts or [spec] for task in part.tasks}
    conversion, moving = data.action.conversion(spec.action) or Conversion(), spec.action.indices("position")
    for number, recorded in enumerate(demonstrations):
        own, each = None if recorded.earlier else recorded.episode, recorded.converted(conversion)
        if own and data.simulator == spec.simulator and (own.suite, own.task) in chosen:
            replays.append(Replay(each, own, own_start=True, moving=moving))
        else:
            task = by_instruction.get(each.low_dim.instructions[0], spec.tasks[0].index)
            replays.append(Replay(each, spec.episode(task, "val", number), own_start=False, moving=moving))
    for first in range(0, len(replays), env.slots):
        _play(env, replays[first : first + env.slots], film=[0] if first == 0 else [])
    return replays


def check_scale(replays: Sequence[Replay]) -> Finding:
    """Compare the metres per unit of action in the recording and on replay, each fitted by least squares."""
    recorded, replayed = [], []
    for each in replays:
        actions, positions = each.demonstration.actions, each.demonstration.low_dim.state.get("eef_pos")
        if positions is None or len(each.moving) != positions.shape[1] or "eef_pos" not in each.seen[0].state:
            break
        for n in range(min(len(each.seen) - 1, (len(actions) - 1) // _CHUNK)):
            start, end = n * _CHUNK, (n + 1) * _CHUNK
            recorded.append((actions[start:end, each.moving].sum(0), positions[end] - positions[start]))
            before, after = (moment.state["eef_pos"][0] for moment in each.seen[n : n + 2])
            replayed.append((each.executed[n][:, each.moving].sum(0), after - before))
    theirs, ours = _slope(recorded), _slope(replayed)
    if not theirs * ours > 0:
        return Finding("data action scale", "unknown", "It needs eef_pos, and demonstrations that move the tool.")
    text = f"A unit of action moves the tool {1000 * theirs:.3g} mm in the dataset, and {1000 * ours:.3g} mm on replay."
    if not 1 / _SCALE < theirs / ours < _SCALE:
        return Finding("data action scale", "fault", text, CONVERT)
    return Finding("data action scale", "ok", text)


def check_success(replays: Sequence[Replay], data: EnvSpec, spec: EnvSpec, repeatable: bool) -> Finding:
    """Check that at least half of the successful demonstrations succeed again from their own starts."""
    counted = [each for each in replays if each.own_start and each.demonstration.success is not False]
    if not counted or not repeatable:
        why = "The demonstrations' start states cannot be restored here, so only their motion was compared."
        return Finding("replay", "unknown", why, "Those that `vla-rl collect` records in the same suite can be.")
    wins = sum(each.success for each in counted)
    text = f"{wins} of {len(counted)} successful demonstrations succeed again from their own start states."
    if 2 * wins >= len(counted):
        return Finding("replay", "ok", text)
    if changed := [f"{key} was {value}" for key, value in data.protocol.items() if spec.protocol.get(key) != value]:
        return Finding("replay", "warning", text, f"Try the settings of the recording, where {', '.join(changed)}.")
    return Finding("replay", "fault", text, f"Watch replay.mp4. {CONVERT}")


def check_frames(replays: Sequence[Replay], starts: Observation) -> list[Finding]:
    """Check for swapped, flipped or BGR frames, by comparing first frames with the simulator's most similar."""
    sizes = {role: (_THUMBNAIL, _THUMBNAIL) for role in replays[0].demonstration.cameras if role in starts.images}
    if not sizes:
        return unchecked(_CHECKS, "The dataset and the simulator share no camera role.")
    recorded = [resized(Observation.concat(each.recorded()), sizes) for each in replays]
    replayed = [resized(Observation.concat(each.seen), sizes) for each in replays]
    firsts = Observation.concat([each.take([0]) for each in recorded])
    live = Observation.concat([resized(starts, sizes), *(each.take([0]) for each in replayed)])

    def errors(transform: FrameTransform) -> np.ndarray:
        """Return 1 - correlation for each demonstration."""
        turned = transform.apply(firsts).images
        correlation = np.mean(
            [_standardised(turned[role]) @ _standardised(live.images[role]).T for role in sizes], axis=0
        )
        return 1 - correlation.max(axis=1) + 1e-3  # rounding must not count as a gain

    transform = best_transform(sizes, sizes, errors, _GAIN)
    if (correlation := 1 - float(errors(transform).mean())) < _SAME_SCENE:
        why = f"The dataset shows another scene than the simulator (correlation {correlation:.2f})."
        return unchecked(_CHECKS, why, "Compare them in the picture.")
    undecided = []
    for role in sizes:
        if not beats(
            errors(transform), errors(mirrored := replace(transform, mirrored=transform.mirrored ^ {role})), _GAIN
        ):
            flow = _flow_correlation([transform.apply(each) for each in recorded], replayed, role)
            transform = mirrored if flow < -_SAME_FLOW else transform
            if abs(flow) <= _SAME_FLOW:
                undecided.append(role)

    found = (
        (
            transform.swapped,
            f"Its {' and '.join(transform.swapped)} cameras are swapped.",
            f"Exchange their `key`s {_CORRECT}",
        ),
        (
            transform.describe_flips(),
            f"It has {transform.describe_flips()}.",
            f"Change their `mirror` and `upside_down` accordingly {_CORRECT}",
        ),
        (transform.bgr, "Its frames are BGR.", "Convert them to RGB: OpenCV reads and writes BGR."),
    )
    fine = f"Its first frames match the simulator's (correlation {correlation:.2f})."
    findings = [
        Finding(check, "fault", text, fix) if wrong else Finding(check, "ok", fine)
        for check, (wrong, text, fix) in zip(_CHECKS, found, strict=True)
    ]
    if undecided and not transform.describe_flips():
        why = f"The scene is too symmetric to tell whether the {' and '.join(undecided)} frames are mirrored."
        findings[1] = Finding(_CHECKS[1], "unknown", why, "Compare them in the picture.")
    return findings


def _tracked_state(data: EnvSpec) -> tuple[list[int], str, list[int]] | None:
    """Return coordinates of the action, the state field that should follow them, and their indices in it."""
    action = data.action
    position, joints, size = action.indices("position")[:3], action.indices("joints"), data.state.get("joint_pos")
    if len(position) == 3 == data.state.get("eef_pos") and action.coordinates[position[0]].frame == "base":
        return position, "eef_pos", [0, 1, 2]
    if joints and size in (action.size, len(joints)):  # with the grippers' joints, or without
        return joints, "joint_pos", joints if size == action.size else list(range(len(joints)))
    return None


def _play(env: Env, batch: Sequence[Replay], film: list[int]) -> None:
    going = list(range(len(batch)))
    observation, time = env.reset(going, [each.episode for each in batch], film), 0
    for slot in going:
        batch[slot].seen.append(observation.take([slot]).on_host())
    while going:
        times = range(time, time + _CHUNK)
        step = env.step(going, np.stack([batch[n].demonstration.actions.take(times, 0, mode="clip") for n in going]))
        time += _CHUNK
        for row, slot in enumerate(going):
            batch[slot].success = bool(step.success[row])
            if time <= _FREE_CHUNKS * _CHUNK:
                batch[slot].executed.append(step.actions[row])
                batch[slot].seen.append(step.observation.take([row]).on_host())
        over = step.terminated | step.truncated
        going = [slot for row, slot in enumerate(going) if not over[row] and time < len(batch[slot].demonstration)]
    for slot in film:
        batch[slot].video = env.video(slot)


def _slope(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> float:
    return float(sum(action @ move for action, move in pairs) / max(sum(action @ action for action, _ in pairs), 1e-12))


def _flow_correlation(recorded: Sequence[Observation], replayed: Sequence[Observation], role: str) -> float:
    """Return near 1 if the image moves sideways with the tool as in the simulator, and near -1 if mirrored."""
    if any("eef_pos" not in clip.state or len(clip) < 2 for clip in (*recorded, *replayed)):
        return 0.0
    (moves, flows), (live_moves, live_flows) = (
        (
            np.concatenate([np.diff(clip.state["eef_pos"], axis=0) for clip in clips]),
            np.concatenate([_sideways_flow(clip.images[role]) for clip in clips]),
        )
        for clips in (recorded, replayed)
    )
    return float(correlations(moves @ np.linalg.lstsq(live_moves, live_flows)[0], flows)[0])


def _sideways_flow(frames: np.ndarray) -> np.ndarray:
    """Return the horizontal flow `[T - 1, 1]`, by Lucas and Kanade's estimate over the whole frame."""
    smooth = gaussian_filter(frames.astype(np.float64), (0, 1.5, 1.5, 0))
    slope = np.gradient(smooth[1:] + smooth[:-1], axis=2) / 2
    return (-(np.diff(smooth, axis=0) * slope).sum((1, 2, 3)) / (np.square(slope).sum((1, 2, 3)) + 1e-9))[:, None]


def _standardised(frames: np.ndarray) -> np.ndarray:
    """Return `[B, pixels]` of mean 0 and norm 1, so that brightness and contrast do not count."""
    flat = frames.reshape(len(frames), -1).astype(np.float64)
    flat -= flat.mean(axis=1, keepdims=True)
    return flat / np.maximum(np.linalg.norm(flat, axis=1, keepdims=True), 1e-9)

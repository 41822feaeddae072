"""Checks of demonstrations that need no policy: what they declare, and their actions against their own states."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vla_rl.contracts import Conventions, EnvSpec
from vla_rl.data.demonstration import Demonstration
from vla_rl.diagnosis.actions import closing, correlations, has_gripper
from vla_rl.diagnosis.findings import Finding

CONVERT = "Convert the dataset's actions to the simulator's, or record it again with `vla-rl collect`."


def check_description(data: EnvSpec, spec: EnvSpec, demonstrations: Sequence[Demonstration]) -> list[Finding]:
    """What the dataset declares, and whether its episodes fit into the simulator's."""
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
    """A delta action goes with the next displacement of the tool or the joints, and a target with the next position."""
    moving = [each for each in demonstrations if len(each) > 1]
    if not moving or (followed := _followed(data)) is None:
        why = "It needs eef_pos and (x, y, z) actions in the base frame, or joint_pos and an action for each joint."
        return Finding("data action mode", "unknown", why)
    columns, field, places = followed
    part, subject = data.action.coordinates[columns[0]], "tool" if field == "eef_pos" else "arm"
    positions = [each.unseen.state[field][:, places] for each in moving]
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
        for column, likeness in zip(columns, as_delta, strict=True)
        if likeness * (data.action.coordinates[column].unit or 0) < 0 and abs(likeness) > 0.5
    ]
    if found == "delta" and against:
        text = f"The {subject} moves against its {' and '.join(against)} actions."
        return Finding("data action axes", "fault", text, CONVERT)
    return Finding("data action mode", "ok", text)


def _followed(data: EnvSpec) -> tuple[list[int], str, list[int]] | None:
    """Coordinates of the action, the state field that should follow them, and their places in it."""
    action = data.action
    position, joints, size = action.indices("position")[:3], action.indices("joints"), data.state.get("joint_pos")
    if len(position) == 3 == data.state.get("eef_pos") and action.coordinates[position[0]].frame == "base":
        return position, "eef_pos", [0, 1, 2]
    if joints and size in (action.size, len(joints)):  # with the grippers' joints, or without
        return joints, "joint_pos", joints if size == action.size else list(range(len(joints)))
    return None


def check_gripper(data: EnvSpec, demonstrations: Sequence[Demonstration]) -> Finding:
    """A quarter of a second after a command to close, the fingers are nearer each other than after one to open."""
    action, lag = data.action, int(np.ceil(data.action.rate_hz / 4))
    usable = [replace(each, actions=each.actions[:-lag]) for each in demonstrations if len(each) > lag]
    if "finger_pos" not in data.state or not has_gripper(data) or not usable:
        return Finding("data gripper", "unknown", "It needs finger_pos, and an action that works the gripper.")
    commands = np.concatenate([each.actions for each in usable])
    widths = np.concatenate([np.abs(each.unseen.state["finger_pos"][lag:]).sum(1) for each in usable])
    closes = closing(commands, action)
    likeness = float(correlations(closes[:, None], -widths[:, None])[0])
    gripper, (opens, shuts) = next(iter(action.grippers.items()))
    declared = f"As it is declared, {opens:g} opens and {shuts:g} closes."
    fix = "Give the gripper's true ends in data.conventions or, if `collect` wrote the dataset, record it again."
    if np.ptp(closes) < 0.5 or abs(likeness) < 0.3:
        return Finding("data gripper", "unknown", "The demonstrations do not both open and close the gripper.")
    if likeness < 0:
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
    return Finding("data gripper", "ok", f"The fingers follow its commands (correlation {likeness:.2f}).")

"""Replaying demonstrations through the simulator, without a policy."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from vla_rl.contracts import Conversion, Env, EnvSpec, Episode, Observation, Video
from vla_rl.data.demonstration import Demonstration
from vla_rl.diagnosis.dataset import CONVERT
from vla_rl.diagnosis.findings import Finding

_CHUNK = 2
_FREE_CHUNKS = 8  # at an episode's start, before the arm is likely to touch anything
_SCALE = 1.5


@dataclass
class Replay:
    demonstration: Demonstration
    episode: Episode
    own_start: bool  # whether `episode` is the one that was recorded
    moving: list[int] = field(default_factory=list)  # the coordinates that move the tool
    success: bool = False
    executed: list[np.ndarray] = field(default_factory=list)  # each chunk's actions
    seen: list[Observation] = field(default_factory=list)  # at the start, and after each of the first chunks
    video: Video | None = None

    def recorded(self) -> list[Observation]:
        """What the demonstration saw at the times of `seen`, as far as it goes."""
        return list(islice(self.demonstration.moments(), 0, len(self.seen) * _CHUNK, _CHUNK))


def replay(env: Env, data: EnvSpec, demonstrations: Sequence[Demonstration]) -> list[Replay]:
    """From each one's own start where the simulator can restore it, else from another of the same task."""
    spec, replays = env.spec, []
    by_instruction = {task.instruction: task.index for task in spec.tasks}
    chosen = {(part.suite, task.index) for part in spec.parts or [spec] for task in part.tasks}
    conversion, moving = data.action.conversion(spec.action) or Conversion(), spec.action.indices("position")
    for number, recorded in enumerate(demonstrations):
        own, each = recorded.episode, replace(recorded, actions=conversion(recorded.actions))
        if own and data.simulator == spec.simulator and (own.suite, own.task) in chosen:
            replays.append(Replay(each, own, own_start=True, moving=moving))
        else:
            task = by_instruction.get(each.unseen.instructions[0], spec.tasks[0].index)
            replays.append(Replay(each, spec.episode(task, "val", number), own_start=False, moving=moving))
    for first in range(0, len(replays), env.slots):
        _play(env, replays[first : first + env.slots], film=[0] * (first == 0))
    return replays


def check_scale(replays: Sequence[Replay]) -> Finding:
    """Metres per unit of action, by least squares: in the recording, and in the simulator."""
    recorded, replayed = [], []
    for each in replays:
        actions, positions = each.demonstration.actions, each.demonstration.unseen.state.get("eef_pos")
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

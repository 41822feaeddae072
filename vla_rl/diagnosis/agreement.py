"""Holding a policy against a demonstrator: which frames make it act alike, and whether it then does."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from PIL import Image

from vla_rl.contracts import Env, EnvSpec, Episode, Observation
from vla_rl.data.demonstration import Demonstration
from vla_rl.diagnosis.views import View, beats, best_view, exchanges
from vla_rl.policy import Agent, Memory
from vla_rl.rollout.play import EpisodeState, play
from vla_rl.rollout.recording import Expert
from vla_rl.training import preflight
from vla_rl.training.preflight import Finding, Status, unknown

_KEPT_PER_EPISODE = 48  # of the expert's, at most: an episode's length is not known beforehand


@dataclass(frozen=True)
class Moments:
    """In order of episode and time. `source` names the demonstrator for people."""

    source: str
    observation: Observation
    actions: np.ndarray  # [N, D]


def from_dataset(
    demonstrations: Sequence[Demonstration], count: int, history: int, sizes: Mapping[str, tuple[int, int]]
) -> Moments:
    """`count` of them, evenly spaced, with frames of the simulator's `sizes`."""
    wanted, number = set(spaced(sum(map(len, demonstrations)), count)), 0
    seen, actions = [], []
    for each in demonstrations:
        for observation, action in zip(each.with_history(history), each.actions, strict=True):
            if number in wanted:
                seen.append(resized(observation, sizes))
                actions.append(action)
            number += 1
    return Moments("the demonstrations", Observation.concat(seen), np.stack(actions))


def from_expert(env: Env, plan: Sequence[Episode], count: int, history: int) -> Moments | None:
    """Of the expert's successes, if it has any. Raises `InputError` if the simulator has no expert."""
    watched = _Watched(env, history)
    kept = [
        pair for outcome in play(env, plan, watched, 0) if outcome.success for pair in watched.kept[outcome.episode]
    ]
    if not kept:
        return None
    seen, actions = zip(*(kept[number] for number in spaced(len(kept), count)), strict=True)
    return Moments("the scripted expert", Observation.concat(seen), np.stack(actions))


def first_actions(agent: Agent, observation: Observation, at_once: int) -> np.ndarray:
    """`[N, D]`. Row n always gets the same noise, so that two calls differ only by what the agent saw."""
    rows = range(len(observation))
    batches = (rows[first : first + at_once] for first in rows[::at_once])
    chunks = [agent.act(observation.take(each), [Memory(np.random.default_rng(n)) for n in each]) for each in batches]
    return np.concatenate(chunks)[:, 0].astype(np.float64)


def spaced(total: int, count: int) -> list[int]:
    """At most `count` numbers below `total`, evenly spread."""
    return np.linspace(0, total - 1, min(count, total)).round().astype(int).tolist()


def resized(observation: Observation, sizes: Mapping[str, tuple[int, int]]) -> Observation:
    """With only the cameras in `sizes`."""
    images = {
        role: np.array([Image.fromarray(frame).resize(sizes[role][::-1], Image.Resampling.BOX) for frame in frames])
        for role, frames in observation.images.items()
        if role in sizes
    }
    return replace(observation, images=images, earlier=tuple(resized(each, sizes) for each in observation.earlier))


class _Watched(Expert):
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


CAMERA_CHECKS = ("camera roles", "camera orientation", "colour order")
CHECKS = (*CAMERA_CHECKS, "action axes", "action scale", "gripper")

_GAIN = 0.25  # the share of the disagreement that a change of the frames must remove
_ROUGH_MOMENTS = 32
FEWEST_MOMENTS = 24  # on fewer, some view would fit by chance
_GROUPS = 12  # stretches of time that count as independent
_REVERSED = -0.4  # the correlation below which a coordinate is compared with its sign changed


@dataclass(frozen=True)
class Agreement:
    findings: list[Finding]
    view: View  # what the frames need


def checks_for(agent: Agent, spec: EnvSpec) -> tuple[str, ...]:
    """Those of `CHECKS` that have something to check."""
    absent = (*CAMERA_CHECKS * (not agent.conventions.cameras), *("gripper",) * (not preflight.has_gripper(spec)))
    return tuple(check for check in CHECKS if check not in absent)


def check_agreement(agent: Agent, spec: EnvSpec, moments: Moments, at_once: int) -> Agreement:
    """The likeness ignores each coordinate's sign and a common scale, so a second fault does not hide the first."""
    part, source = preflight.motion(spec.action), moments.source
    shown, checks = moments.actions.astype(np.float64), checks_for(agent, spec)

    @cache
    def given(view: View, every: int) -> np.ndarray:
        return first_actions(agent, view.of(moments.observation.take(range(0, len(shown), every))), at_once)

    def errors(view: View, every: int = 1) -> np.ndarray:
        """1 - correlation, by group."""
        ours, theirs = given(view, every)[:, part], shown[::every, part]
        ours = ours * np.where(preflight.correlations(ours, theirs) < _REVERSED, -1, 1)
        each = np.square(_standardised(ours) - _standardised(theirs)).mean(1) / 2
        return np.array([group.mean() for group in np.array_split(each, min(_GROUPS, len(each)))])

    positions = moments.observation.state.get("eef_pos")
    gross, theirs = (preflight.check_range(spec, each, positions) for each in (given(View(), 1), shown))
    if gross and (theirs is None or not np.isfinite(given(View(), 1)).all()):  # else this task's actions are like that
        left = tuple(check for check in checks if check != gross.check)
        return Agreement([gross, *unknown(left, "Such actions show nothing else.", "Mend that first.")], View())
    if len(shown) < FEWEST_MOMENTS:
        why = f"The {len(shown)} actions of {source} are too few."
        return Agreement(unknown(checks, why, "Raise doctor.episodes, or give more demonstrations."), View())
    sizes = {role: frames.shape for role, frames in moments.observation.images.items()}
    used = [role for role in agent.conventions.cameras if role in sizes]
    rough = partial(errors, every=max(len(shown) // _ROUGH_MOMENTS, 1))
    view = best_view(sizes, used, errors, _GAIN, rough) if used else View()
    before, after = (1 - float(errors(each).mean()) for each in (View(), view))
    if after < preflight.LIKE:
        why = f"The policy does not act like {source} (correlation {before:.2f}), however its frames are turned."
        how = "Give data.path= what it learnt from. If it is untrained or of other tasks, run `vla-rl sft` first."
        return Agreement(unknown(checks, why, how), View())

    findings = _cameras(view, f"from {before:.2f} to {after:.2f}", after, source) if used else []
    rivals = {
        "camera roles": {replace(view, swapped=pair): "exchanged" for pair in exchanges(sizes, used)},
        "camera orientation": {replace(view, mirrored=view.mirrored ^ frozenset(used)): "mirrored"},
        "colour order": {replace(view, bgr=True): "BGR"},
    }
    for number, finding in enumerate(findings):
        if finding.status != "ok":
            continue
        if others := rivals[finding.check]:
            rival = min(others, key=lambda each: rough(each).mean())
            if not beats(rough(view), rough(rival), 2 * _GAIN, 0.0):
                findings[number] = _close_call(finding, others[rival], errors(view), errors(rival), source)
        elif len(sizes) > 1:
            why = "The cameras differ in size, so they cannot be exchanged on trial."
            findings[number] = Finding(finding.check, "unknown", why, "Compare the picture with what it learnt from.")
    findings += preflight.compare_motion(spec, given(view, 1), shown, source)
    if preflight.has_gripper(spec):
        findings.append(preflight.compare_gripper(spec.action, given(view, 1), shown, source))
    return Agreement(findings, view)


def _cameras(view: View, change: str, likeness: float, source: str) -> list[Finding]:
    """The fix of a fault that conventions can mend is left to whoever writes them."""
    gain = f"its correlation with {source} rises {change}."
    fine = f"It acts like {source} (correlation {likeness:.2f}), and no other choice does clearly better."
    recolour = "Fine-tune it on RGB frames with `vla-rl sft`, or reverse the input channels of its first convolution."
    found = (
        (view.swapped, f"The {' and '.join(view.swapped)} cameras are swapped: once corrected, {gain}", ""),
        (view.turns(), f"The policy needs {view.turns()}: once corrected, {gain}", ""),
        (view.bgr, f"The policy learnt from BGR frames: once corrected, {gain}", recolour),
    )
    return [
        Finding(check, "fault", text, fix) if wrong else Finding(check, "ok", fine)
        for check, (wrong, text, fix) in zip(CAMERA_CHECKS, found, strict=True)
    ]


def _close_call(passed: Finding, name: str, errors: np.ndarray, rival: np.ndarray, source: str) -> Finding:
    """A check has passed only if the policy does worse on the frames called `name`, whose errors are `rival`."""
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

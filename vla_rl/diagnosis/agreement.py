"""Holding a policy against a demonstrator: which frames make it act alike, and whether it then does."""

from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from vla_rl.contracts import EnvSpec
from vla_rl.diagnosis import actions
from vla_rl.diagnosis.findings import Finding, Status, unknown
from vla_rl.diagnosis.moments import Moments, first_actions
from vla_rl.diagnosis.views import View, beats, best_view, exchanges
from vla_rl.policy import Agent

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
    absent = (*CAMERA_CHECKS * (not agent.conventions.cameras), *("gripper",) * (not actions.has_gripper(spec)))
    return tuple(check for check in CHECKS if check not in absent)


def check_agreement(agent: Agent, spec: EnvSpec, moments: Moments, at_once: int) -> Agreement:
    """The likeness ignores each coordinate's sign and a common scale, so a second fault does not hide the first."""
    part, source = actions.motion(spec.action), moments.source
    shown, checks = moments.actions.astype(np.float64), checks_for(agent, spec)

    @cache
    def given(view: View, every: int) -> np.ndarray:
        return first_actions(agent, view.of(moments.observation.take(range(0, len(shown), every))), at_once)

    def errors(view: View, every: int = 1) -> np.ndarray:
        """1 - correlation, by group."""
        ours, theirs = given(view, every)[:, part], shown[::every, part]
        ours = ours * np.where(actions.correlations(ours, theirs) < _REVERSED, -1, 1)
        each = np.square(_standardised(ours) - _standardised(theirs)).mean(1) / 2
        return np.array([group.mean() for group in np.array_split(each, min(_GROUPS, len(each)))])

    positions = moments.observation.state.get("eef_pos")
    gross, theirs = (actions.check_range(spec, each, positions) for each in (given(View(), 1), shown))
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
    if after < actions.LIKE:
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
    findings += actions.compare_motion(spec, given(view, 1), shown, source)
    if actions.has_gripper(spec):
        findings.append(actions.compare_gripper(spec.action, given(view, 1), shown, source))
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

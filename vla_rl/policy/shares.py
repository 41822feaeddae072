"""Measure which fraction of a commanded delta an arm really moves: see `EnvSpec.share`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from vla_rl.contracts import Env, EnvSpec, action_for
from vla_rl.contracts.conventions import DROID_DELTAS, MAX_SHARE

Trajectory = tuple[Mapping[str, np.ndarray], np.ndarray]
"""State `[T, n]` by field, and the actions `[T or T - 1, D]` that followed its rows."""

_MEASURED_BY = {"position": "eef_pos", "joints": "joint_pos", "rotation": "eef_quat"}
_RESPONSE_S, _MAX_LAGS = 1.0, 30  # within which a delta has had its whole effect
_MAX_STEPS = 20_000
_ROWS_PER_LAG = 4
_IDLE = 0.1  # a command below this fraction of the usual size counts as idle
_SIGMA_PER_MEDIAN = 1.4826  # of absolute normal noise
_TUKEY = 4.685 * _SIGMA_PER_MEDIAN  # median residuals beyond which a row has no weight
_MAX_UNEXPLAINED = 0.5  # of the motion's energy
_MAX_ERROR = 0.05  # standard error, as a part of the share
_PLAUSIBLE = 0.01, MAX_SHARE
_PROBE_EPISODES, _PROBE_S, _PROBE_SIZE = 4, 3.0, 0.2


def with_shares(spec: EnvSpec, trajectories: Iterable[Trajectory]) -> EnvSpec:
    """Return `spec` with the shares that `trajectories` show. A share that they do not show stays as it is."""
    chosen, steps = [], 0
    for trajectory in trajectories:
        chosen.append(trajectory)
        if (steps := steps + len(trajectory[1])) >= _MAX_STEPS:
            break
    executed = replace(spec, action=action_for(spec.action, DROID_DELTAS))
    found = {kind: _share(executed, kind, columns, chosen) for kind, columns in _deltas(executed).items()}
    share = found.get("position") or found.get("joints") or spec.share
    return replace(spec, share=share, rotation_share=found.get("rotation") or spec.rotation_share)


def probe_shares(env: Env) -> EnvSpec:
    """Return `env`'s spec with the shares that a few `train` episodes of small random moves show."""
    spec = env.spec
    if spec.action.absolute:  # zero would not hold the other parts still
        return spec
    for columns in _deltas(spec).values():  # one by one, since turning the tool also shifts it
        spec = with_shares(spec, [_random_walk(env, columns, index) for index in range(_PROBE_EPISODES)])
    return spec


def _random_walk(env: Env, columns: list[int], index: int) -> Trajectory:
    spec, rng = env.spec, np.random.default_rng(index)
    states, actions = [env.reset([0], [spec.episode(spec.tasks[0].index, "train", index)]).state], []
    action, travel = np.zeros(spec.action.size, np.float32), np.zeros(len(columns))
    for gripper, (opens, _) in spec.action.grippers.items():
        action[gripper] = opens
    for _ in range(round(_PROBE_S * spec.action.rate_hz)):
        # Drawn back to its start, the arm stays in free space.
        move = 0.7 * action[columns] + rng.uniform(-1, 1, len(columns)) * _PROBE_SIZE - 0.1 * travel
        action[columns], travel = move, travel + move
        step = env.step([0], action[None, None].copy())
        states.append(step.observation.state)
        actions.append(action.copy())
        if step.terminated[0] or step.truncated[0]:
            break
    return {name: np.concatenate([each[name] for each in states]) for name in spec.state}, np.array(actions)


def total_response(commands: Sequence[np.ndarray], motions: Sequence[np.ndarray], lags: int) -> float | None:
    """Fit motion[t] = Σ_k h[k] command[t - k] to pairs of `[T, n]`, and return Σ h, or None if the fit is poor.

    The sum counts motion that comes late, so delay and lag do not lower it. Idle rows are left out, and rows in which
    the arm was blocked or pushed are outliers to the fit.
    """
    rows = np.concatenate([_lagged(each, lags) for each in commands])
    moved = np.concatenate([each.ravel() for each in motions])
    sizes = np.sqrt(np.mean(rows**2, axis=1))
    if not sizes.any():
        return None
    # Idle rows fit any response, and would make every other row look like an outlier.
    active = sizes > _IDLE * np.sqrt(np.sum(sizes**4) / np.sum(sizes**2))
    rows, moved, sizes = rows[active], moved[active], sizes[active]
    if len(rows) < _ROWS_PER_LAG * lags:
        return None
    rows, moved = rows / sizes[:, None], moved / sizes  # a long push at full scale then outweighs no small move
    response = _robust_fit(rows, moved)
    total, unexplained = float(response.sum()), np.median((moved - rows @ response) ** 2)
    # A ridge, so that a sum which the commands leave open has a large error.
    normal = rows.T @ rows + 1e-9 * np.eye(lags)
    error = _SIGMA_PER_MEDIAN * np.sqrt(unexplained * np.linalg.solve(normal, np.ones(lags)).sum())
    is_clear = unexplained <= _MAX_UNEXPLAINED * np.median(moved**2) and error <= _MAX_ERROR * total
    return round(total, 3) if is_clear and _PLAUSIBLE[0] <= total <= _PLAUSIBLE[1] else None


def _deltas(spec: EnvSpec) -> dict[str, list[int]]:
    """Return the coordinates of each kind of delta whose effect the state shows."""
    found = {}
    for kind, name in _MEASURED_BY.items():
        columns = spec.action.indices(kind)
        parts = {spec.action.coordinates[index] for index in columns}
        if len(parts) != 1 or spec.state.get(name) != len(columns) + (kind == "rotation"):
            continue
        (part,) = parts
        in_state_axes = part.frame in (None, "base", "world") and part.rotation in (None, "axis_angle")
        if part.mode == "delta" and part.unit and in_state_axes:
            found[kind] = columns
    return found


def _share(spec: EnvSpec, kind: str, columns: list[int], trajectories: Sequence[Trajectory]) -> float | None:
    action, commands, motions = spec.action, [], []
    for state, actions in trajectories:
        poses = np.asarray(state[_MEASURED_BY[kind]], np.float64)
        motions.append(_turns(poses) if kind == "rotation" else np.diff(poses, axis=0))
        executed = action.clip(np.asarray(actions[: len(poses) - 1], np.float64))
        commands.append(executed[:, columns] * action.coordinates[columns[0]].unit)
    lags = min(max(round(_RESPONSE_S * action.rate_hz), 2), _MAX_LAGS)
    return total_response(commands, motions, lags) if commands else None


def _turns(quaternions: np.ndarray) -> np.ndarray:
    """The rotation vectors `[T - 1, 3]`, in fixed axes, from each xyzw quaternion to the next."""
    before, after = quaternions[:-1], quaternions[1:]
    axis = before[:, 3:] * after[:, :3] - after[:, 3:] * before[:, :3] - np.cross(after[:, :3], before[:, :3])
    cosine, sine = np.sum(before * after, axis=1, keepdims=True), np.linalg.norm(axis, axis=1, keepdims=True)
    return np.sign(cosine) * axis * 2 * np.arctan2(sine, np.abs(cosine)) / np.maximum(sine, 1e-12)


def _lagged(commands: np.ndarray, lags: int) -> np.ndarray:
    """Return `[T × n, lags]`: each coordinate's command and the earlier ones, which are zero before the first."""
    padded = np.pad(commands, ((lags - 1, 0), (0, 0)))
    return np.stack([padded[lag : lag + len(commands)].ravel() for lag in range(lags)], axis=1)


def _robust_fit(rows: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Least absolute deviations, and from there Tukey's biweight, both by reweighted least squares."""
    weights, floor = np.ones(len(rows)), 1e-3 * np.abs(targets).mean() + 1e-12
    for iteration in range(30):
        weighted = rows.T * weights
        solution = np.linalg.lstsq(weighted @ rows, weighted @ targets, rcond=1e-10)[0]
        residuals = np.abs(targets - rows @ solution)
        if iteration < 20:
            weights = 1 / np.maximum(residuals, floor)
        else:
            weights = np.maximum(1 - (residuals / (_TUKEY * max(np.median(residuals), floor))) ** 2, 0) ** 2
    return solution

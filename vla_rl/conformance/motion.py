"""Checks that actions, state and frames mean what the spec says."""

import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

from vla_rl.conformance.probe import Probe, ended, expect, need

_AXES = "xyz"


def upright_images(probe: Probe) -> None:
    """While the tool rises, the picture must flow upwards: Lucas and Kanade's estimate over the whole frame."""
    need(probe.steerable and "scene" in probe.spec.cameras, "Cartesian motion and a scene camera")
    frames = [probe.start().images["scene"][0]]
    for _ in range(5):
        step = probe.step(probe.actions(1, (0, 0, 0.6)))
        frames.append(step.observation.on_host().images["scene"][0])
        if ended(step):
            break
    blur = max(1.0, len(frames[0]) / 64)
    smooth = gaussian_filter(np.array(frames, np.float32), (0, blur, blur, 0))
    upwards = (np.diff(smooth, axis=0) * np.gradient(smooth[1:] + smooth[:-1], axis=1)).sum()
    expect(upwards != 0, "the scene camera shows no change while the tool rises")
    expect(upwards > 0, "the tool sinks in the scene camera while it rises; the frames are upside down")


def translation(probe: Probe) -> None:
    need(probe.steerable and "eef_pos" in probe.spec.state, "Cartesian motion and eef_pos")
    part, half = probe.spec.action.coordinates[probe.position[0]], probe.spec.action.scale[1][probe.position]
    need(part.frame == "base", "actions in the base frame")
    for axis, unit in enumerate(np.eye(3)):
        before = probe.start().state["eef_pos"][0]
        moved = probe.run(probe.actions(3, (0.5 * unit).tolist())).state["eef_pos"][0] - before
        along = np.sign(part.unit or 0) * moved[axis]
        expect(_mostly(along, moved), f"+{_AXES[axis]} moves eef_pos by {moved.round(4).tolist()} m")
        reach = 1.5 * abs(part.unit or 0) * half[axis]
        expect(along < 1.5 * reach, f"+{_AXES[axis]} moves eef_pos {along:.3f} m where the spec allows {reach:.3f}")


def rotation(probe: Probe) -> None:
    need(
        probe.steerable and len(probe.rotation) == 3 and "eef_quat" in probe.spec.state, "Cartesian turns and eef_quat"
    )
    part = probe.spec.action.coordinates[probe.rotation[0]]
    need(part.frame == "base" and part.rotation != "euler_zyx", "turns about x, y and z of the base frame")
    for axis, unit in enumerate(np.eye(3)):
        before = Rotation.from_quat(probe.start().state["eef_quat"][0])
        after = Rotation.from_quat(probe.run(probe.actions(3, (0, 0, 0, *0.3 * unit))).state["eef_quat"][0])
        turned = (after * before.inv()).as_rotvec()
        expect(
            _mostly(np.sign(part.unit or 0) * turned[axis], turned),
            f"a turn about +{_AXES[axis]} turns eef_quat by {turned.round(3).tolist()} rad; its order must be xyzw",
        )


def gripper(probe: Probe) -> None:
    need(probe.has_gripper, "a gripper and finger_pos")
    widths, count = [], int(np.ceil(probe.spec.action.rate_hz / 2))
    grippers = probe.spec.action.grippers
    for commands in zip(*grippers.values(), strict=True):
        probe.start()
        actions = probe.actions(count)
        actions[:, list(grippers)] = commands
        widths.append(float(np.abs(probe.run(actions).state["finger_pos"]).sum()))
    expect(
        widths[1] < widths[0] - 1e-3,
        f"the fingers are {widths[0]:.4f} m apart after gripper_open and {widths[1]:.4f} m after gripper_close",
    )


def _mostly(along: float, vector: np.ndarray) -> bool:
    return bool(along > 1e-3 and along > 0.85 * np.linalg.norm(vector))

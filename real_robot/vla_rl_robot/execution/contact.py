"""Whether the tool is against something, and what that does to its steps."""

import numpy as np

from vla_rl_robot.bridge import BridgeStatus
from vla_rl_robot.safety import SafetyConfig
from vla_rl_robot.safety.geometry import length

# Shares of `safety.max_force`: a force above the error of a Franka's estimate, and one that small steps do not add to.
_TOUCHING, _PRESSING = 0.3, 0.6


def contact_force(status: BridgeStatus, safety: SafetyConfig) -> np.ndarray | None:
    """The force `[3]` with which the surroundings push the tool, if they do. A held object's weight is no contact."""
    if status.state is None or status.state.force is None:
        return None
    force = np.array(status.state.force, float)
    if status.holds_object:
        force[2] = max(force[2], 0.0)
    return force if length(force) > _TOUCHING * safety.max_force else None


def press_share(force: np.ndarray, safety: SafetyConfig) -> float:
    """1 at the most force that actions build up."""
    return length(force) / (_PRESSING * safety.max_force)


def yielding(step: np.ndarray, owed: np.ndarray, force: np.ndarray, safety: SafetyConfig) -> np.ndarray:
    """A `step` `[3]` of a target that is `owed` ahead of a tool in contact, changed so that it winds nothing up.

    Steps into the surface build up force, but not to the limit. A step away from it starts on the surface.
    """
    normal = force / length(force)
    outward = float(step @ normal)
    if outward > 0:
        return step + max(-float(owed @ normal), 0.0) * normal
    return step - outward * normal if press_share(force, safety) > 1 else step

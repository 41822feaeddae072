"""How an episode differs from the plain scene, and the sensor noise that follows from that. Imports no MuJoCo."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from vla_rl.contracts import Episode, derive_seed

Vector = tuple[float, float, float]
_ZERO = (0.0, 0.0, 0.0)

CAMERAS = ("scene", "wrist")


@dataclass(frozen=True)
class Offset:
    """A camera's displacement in metres, and its turn as a rotation vector. Both are on the camera's own axes."""

    move: Vector = _ZERO
    turn: Vector = _ZERO


@dataclass(frozen=True)
class Variation:
    """One episode's changes to the scene, sampled or chosen. The defaults change nothing."""

    colours: Mapping[str, Vector] = field(default_factory=dict)  # RGB in [0, 1] of any of `scene.plain_colours()`
    light_turn: Vector = _ZERO  # a rotation vector
    light_gain: Vector = (1.0, 1.0, 1.0)  # of the lamp's red, green and blue
    ambient_gain: float = 1.0
    cameras: Mapping[str, Offset] = field(default_factory=dict)  # by role
    friction: float = 1.0  # a factor on every sliding friction
    mass: float = 1.0  # a factor on the cubes and the peg
    delay_s: float = 0.0  # until the controller gets an action; rounded to physics steps
    pixel_noise: float = 0.0  # standard deviations: of 255 levels,
    position_noise: float = 0.0  # of metres,
    angle_noise: float = 0.0  # and of radians
    outskirts: bool = False  # the props start outside their usual area


PLAIN = Variation()


def read_state(qpos: np.ndarray, tool: np.ndarray, hand: np.ndarray) -> dict[str, np.ndarray]:
    """The state fields, from the joints, the tool's position and the hand's wxyz quaternion."""
    w, x, y, z = hand.tolist()
    return {
        "eef_pos": tool.copy(),
        "eef_quat": np.array([x, y, z, w] if x >= 0 else [-x, -y, -z, -w]),
        "finger_pos": np.array([qpos[7], -qpos[8]]),  # LIBERO's signs
        "joint_pos": qpos[:7].copy(),
    }


def noise_seed(sensor: str, episode: Episode, actions: int) -> int:
    """Return the seed of a sensor's noise after so many `actions`. No running stream, so observing changes nothing."""
    return derive_seed("sensor", sensor, episode.start_seed, actions)


def noisy_state(state: Mapping[str, np.ndarray], variation: Variation, seed: int) -> dict[str, np.ndarray]:
    rng, metres, radians = np.random.default_rng(seed), variation.position_noise, variation.angle_noise
    sizes = {"eef_pos": metres, "eef_quat": radians / 2, "finger_pos": metres, "joint_pos": radians}
    noisy = {name: state[name] + rng.normal(0.0, size, state[name].shape) for name, size in sizes.items()}
    noisy["eef_quat"] /= np.copysign(np.linalg.norm(noisy["eef_quat"]), noisy["eef_quat"][0])
    return noisy


def noisy_frame(frame: np.ndarray, variation: Variation, seed: int) -> np.ndarray:
    noise = variation.pixel_noise * np.random.default_rng(seed).standard_normal(frame.shape, np.float32)
    return np.clip(frame + noise + 0.5, 0, 255).astype(np.uint8)

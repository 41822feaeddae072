"""What the robot reports of itself, and the noise on it."""

from collections.abc import Mapping

import numpy as np

from vla_rl.contracts import Episode, derive_seed
from vla_rl_sims.tabletop.variation import Variation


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
    """Noise follows from the moment, not from a running stream, so that observing changes nothing."""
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

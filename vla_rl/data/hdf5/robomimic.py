"""robomimic's files: upright frames, xyzw quaternions, and `obs[t]` before `actions[t]`."""

from pathlib import Path
from typing import Any

import h5py
import numpy as np

from vla_rl.contracts import ActionSpec, Camera
from vla_rl.data.hdf5.layout import Layout, json_attribute, numbered, pictures, present

_STATE = {
    "eef_pos": "robot0_eef_pos",
    "eef_quat": "robot0_eef_quat",
    "finger_pos": "robot0_gripper_qpos",
    "joint_pos": "robot0_joint_pos",
    # A second arm's keep their names.
    **{f"robot1_{name}": f"robot1_{name}" for name in ("eef_pos", "eef_quat", "gripper_qpos", "joint_pos")},
}
_LARGEST_DELTA = 1.5  # deltas lie in [-1, 1]; an absolute rotation of a gripper that points down is about π long


class Robomimic(Layout):
    simulator = "robosuite"
    how_to_render = (
        "Render them with robomimic's scripts/dataset_states_to_obs.py --camera_names agentview robot0_eye_in_hand."
    )

    def __init__(self, path: Path, file: h5py.File) -> None:
        arguments = json_attribute(file["data"], "env_args")
        settings = arguments.get("env_kwargs") or {}
        self.suite = self.task = arguments.get("env_name") or str(file["data"].attrs.get("env", path.stem))
        self.episodes = numbered(file["data"], "demo")
        self.cameras = {"scene": Camera("agentview_image"), "wrist": Camera("robot0_eye_in_hand_image")}
        self._shaped, self.rate_hz = settings.get("reward_shaping"), settings.get("control_freq")
        sample = self.sample(file)
        self.keys = _STATE | ({} if pictures(sample) else {"object": "object"})  # all that shows the scene, then
        if not arguments:  # as robosuite itself records
            self.how_to_render = f"Run robomimic's scripts/conversion/convert_robosuite.py on it. {self.how_to_render}"

        arm = settings.get("controller_configs") or {}
        arm = arm[0] if isinstance(arm, list) else arm  # one for each robot
        arm = arm.get("body_parts", {}).get("right", arm)  # robosuite 1.5 has a controller per part
        self.controller, self.action = arm.get("type", "an unnamed controller"), _action(arm, settings)
        # Converters to absolute actions leave the controller's settings as they were.
        first = sample["actions"][()] if "actions" in sample else np.zeros(0)
        if self.action and self.action.mode == "delta" and (np.abs(first[np.isfinite(first)]) > _LARGEST_DELTA).any():
            self.controller, self.action = "OSC_POSE deltas by its settings, but far outside [-1, 1]", None

    def state(self, obs: h5py.Group) -> dict[str, np.ndarray]:
        return present(obs, self.keys or {})

    def success(self, episode: h5py.Group) -> bool | None:
        if "success" in episode.attrs:
            return bool(episode.attrs["success"])
        if self._shaped or not len(rewards := episode.get("rewards", ())):
            return None
        sparse = self._shaped is False or np.isin(rewards[()], (0, 1)).all()
        return bool(rewards[-1] > 0) if sparse else None

    def instruction(self, episode: h5py.Group) -> str | None:
        return json_attribute(episode, "ep_meta").get("lang") or None


def _action(arm: dict[str, Any], settings: dict[str, Any]) -> ActionSpec | None:
    """robosuite's operational-space controller with fixed gains. Its gripper closes at 1."""
    if arm.get("type") != "OSC_POSE" or arm.get("impedance_mode", "fixed") != "fixed" or "control_freq" not in settings:
        return None
    rate = float(settings["control_freq"])
    if not arm.get("control_delta", True) or arm.get("input_type") == "absolute":
        return ActionSpec(mode="absolute", metres_per_unit=1.0, radians_per_unit=1.0, rate_hz=rate)
    if "output_max" not in arm:
        return None
    scale = np.broadcast_to(np.divide(arm["output_max"], arm.get("input_max", 1)), 6).tolist()
    if scale != [scale[0]] * 3 + [scale[3]] * 3:
        return None
    return ActionSpec(metres_per_unit=scale[0], radians_per_unit=scale[3], rate_hz=rate)

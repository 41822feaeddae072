"""Isaac Lab's recordings: robomimic's groups, the task's own names under `obs/`, and `obs[t]` before `actions[t]`."""

import re
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from vla_rl.contracts import ActionSpec
from vla_rl.data.hdf5.layout import Layout, cameras_by_name, json_attribute, numbered, numbers, pictures, present

_FRANKA = ActionSpec(metres_per_unit=0.5, radians_per_unit=0.5, gripper_close=-1.0, gripper_open=1.0)
_STOCK_TASK = re.compile(r"Isaac\w*-(Stack|Lift)-Cube-Franka-IK-Rel")
_STOCK_RATES_HZ = {"Stack": 20.0, "Lift": 50.0}
_GYM = 2  # robomimic's number for the kind of environment, which Isaac Lab writes


def is_isaac(data: h5py.Group, episode: h5py.Group) -> bool:
    arguments = json_attribute(data, "env_args")
    marked = str(arguments.get("env_name")).startswith("Isaac") or "success" in episode.attrs
    return arguments.get("type") == _GYM and (marked or "initial_state" in episode)


class IsaacLab(Layout):
    simulator = "isaac"
    how_to_render = "Isaac Lab records them from a Visuomotor task that is run with --enable_cameras."

    def __init__(self, path: Path, file: h5py.File) -> None:
        arguments = json_attribute(file["data"], "env_args")
        self.suite = self.task = arguments.get("env_name") or path.stem
        self.episodes, self.controller = numbered(file["data"], "demo"), f"Isaac Lab's {self.task}"
        sample = self.sample(file)
        self.cameras = cameras_by_name({key: key for key in pictures(sample)})
        self._wxyz = "format_version" not in file.attrs  # which Isaac Lab 3 writes, with xyzw

        # Its `joint_pos` is measured from the default pose, so it is not ours.
        self.keys = {"eef_pos": "eef_pos", "eef_quat": "eef_quat"} | ({} if self.cameras else {"object": "object"})
        self.keys["finger_pos" if numbers(sample).get("gripper_pos") == 2 else "gripper_pos"] = "gripper_pos"

        timing = arguments.get("sim_args") or {}
        if timing.get("dt") and timing.get("decimation"):
            self.rate_hz = round(1 / (timing["dt"] * timing["decimation"]), 6)
        self.action = None
        if stock := _STOCK_TASK.match(self.task):
            self.action = replace(_FRANKA, rate_hz=self.rate_hz or _STOCK_RATES_HZ[stock[1]])
            self.action_notes = (f"The actions of {path} are taken for those of the unmodified {self.task}.",)

    def state(self, obs: h5py.Group) -> dict[str, np.ndarray]:
        state = present(obs, self.keys or {})
        if self._wxyz and "eef_quat" in state:
            state["eef_quat"] = np.roll(state["eef_quat"], -1, axis=1)
        return state

    def success(self, episode: h5py.Group) -> bool | None:
        return bool(episode.attrs["success"]) if "success" in episode.attrs else None

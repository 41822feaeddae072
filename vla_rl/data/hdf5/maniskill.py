"""ManiSkill 3's trajectories: upright frames, wxyz quaternions, and T + 1 observations around T actions."""

from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from vla_rl.contracts import ActionSpec, Camera, InputError
from vla_rl.data.hdf5.layout import Layout, numbered
from vla_rl.storage import read_json

_PANDAS = {"panda", "panda_wristcam"}
_DEFAULT_RATE_HZ = 20
_GRIPPER = ActionSpec(gripper_close=-1.0, gripper_open=1.0)
_JOINTS = replace(_GRIPPER, size=8, space="joint", rotation="none", metres_per_unit=0.0)
_PANDA_ACTIONS = {
    # The controller scales a rotation by its lower bound, which is negative.
    "pd_ee_delta_pose": replace(_GRIPPER, rotation="euler_xyz", metres_per_unit=0.1, radians_per_unit=-0.1),
    "pd_ee_delta_pos": replace(_GRIPPER, size=4, rotation="none", metres_per_unit=0.1, radians_per_unit=0.0),
    "pd_joint_delta_pos": replace(_JOINTS, radians_per_unit=0.1),
    "pd_joint_pos": replace(_JOINTS, mode="absolute", radians_per_unit=1.0),
}


class ManiSkill(Layout):
    simulator, extra_observations = "maniskill", 1
    how_to_render = "Render them with `python -m mani_skill.trajectory.replay_trajectory -o rgb --save-traj`."

    def __init__(self, path: Path, file: h5py.File) -> None:
        if not (beside := path.with_suffix(".json")).exists():
            raise InputError(f"{path} is a ManiSkill file, and its task and controller are in {beside}. Put it there.")
        facts = read_json(beside, "env_info", "episodes")
        settings = facts["env_info"].get("env_kwargs", {})
        self.suite = self.task = facts["env_info"]["env_id"]
        self.episodes = [f"/traj_{each['episode_id']}" for each in facts["episodes"]]
        if sorted(self.episodes) != sorted(numbered(file, "traj")):
            raise InputError(f"{path} and {beside} list different episodes. Use the two files of one recording.")
        self.cameras = {"scene": Camera("sensor_data/base_camera/rgb"), "wrist": Camera("sensor_data/hand_camera/rgb")}

        modes = {each["control_mode"] for each in facts["episodes"]}
        if len(modes) > 1:
            raise InputError(f"{path} mixes the control modes {', '.join(sorted(modes))}. Replay it into one.")
        robots = [str(settings.get("robot_uids")), *file[self.episodes[0]].get("env_states/articulations", ())]
        self._panda, mode = not _PANDAS.isdisjoint(robots), modes.pop()
        self.controller = f"{mode} of {'a Panda' if self._panda else 'a robot that is not known to be a Panda'}"
        rate = (settings.get("sim_config") or {}).get("control_freq")
        known = _PANDA_ACTIONS.get(mode) if self._panda else None
        self.action = known and replace(known, rate_hz=float(rate or _DEFAULT_RATE_HZ))
        if known and not rate:
            self.notes = (f"{beside} states no control rate. ManiSkill's default is {_DEFAULT_RATE_HZ} Hz.",)

    def state(self, obs: h5py.Group) -> dict[str, np.ndarray]:
        state, joints = {}, obs["agent/qpos"][()]
        if "extra/tcp_pose" in obs:
            pose = obs["extra/tcp_pose"][()]
            state = {"eef_pos": pose[:, :3], "eef_quat": pose[:, [4, 5, 6, 3]]}
        if not self._panda:
            return state | {"joint_pos": joints}
        # Our two fingers have opposite signs, as in robosuite.
        return state | {"finger_pos": joints[:, 7:] * np.array([1, -1], joints.dtype), "joint_pos": joints[:, :7]}

    def success(self, episode: h5py.Group) -> bool | None:
        return bool(episode["success"][-1]) if "success" in episode else None

"""ManiSkill 3's trajectories: upright frames, wxyz quaternions, and T + 1 observations around T actions."""

from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from vla_rl.contracts import ActionSpec, InputError
from vla_rl.data.demonstration import Unusable
from vla_rl.data.files import require_contents
from vla_rl.data.hdf5.layout import Layout, arrays, as_rows, cameras_by_name, numbered, pictures
from vla_rl.storage import read_json

_PANDAS = {"panda", "panda_wristcam"}
_STATE_GROUPS = ("agent/qpos", "extra/")
_DEFAULT_RATE_HZ = 20
_GRIPPER = ActionSpec(gripper_close=-1.0, gripper_open=1.0)
_JOINTS = replace(_GRIPPER, size=8, space="joint", rotation="none", metres_per_unit=0.0)
_PANDA_ACTIONS = {
    # The controller scales a rotation by its lower bound, which is negative.
    "pd_ee_delta_pose": replace(_GRIPPER, rotation="euler_xyz", metres_per_unit=0.1, radians_per_unit=-0.1),
    "pd_ee_delta_pos": replace(_GRIPPER, size=4, rotation="none", metres_per_unit=0.1, radians_per_unit=0.0),
    "pd_joint_delta_pos": replace(_JOINTS, radians_per_unit=0.1),
    "pd_joint_pos": replace(_JOINTS, mode="absolute", radians_per_unit=1.0),
    "pd_joint_vel": replace(_JOINTS, mode="velocity", radians_per_unit=1.0),
}
_PANDA_ACTIONS |= {
    mode.replace("delta", "target_delta"): replace(action, mode="target_delta")
    for mode, action in _PANDA_ACTIONS.items()
    if action.mode == "delta"
}
_SO100 = replace(_JOINTS, size=6, radians_per_unit=0.0, gripper_close=0.0, gripper_open=0.0)  # its joints' steps differ
_SO100_ACTIONS = {"pd_joint_delta_pos": _SO100, "pd_joint_pos": replace(_SO100, mode="absolute", radians_per_unit=1.0)}
_STICK_ACTIONS = {
    mode: replace(action, size=action.size - 1, gripper_close=0.0, gripper_open=0.0)
    for mode, action in _PANDA_ACTIONS.items()
}
_ACTIONS = dict.fromkeys(_PANDAS, _PANDA_ACTIONS) | {"panda_stick": _STICK_ACTIONS, "so100": _SO100_ACTIONS}


class ManiSkill(Layout):
    simulator, extra_observations = "maniskill", 1
    how_to_render = (
        "Render them with `python -m mani_skill.trajectory.replay_trajectory --traj-path FILE -o rgb --save-traj`."
    )

    def __init__(self, path: Path, file: h5py.File) -> None:
        if not (beside := path.with_suffix(".json")).exists():
            raise InputError(f"{path} is a ManiSkill file, and its task and controller are in {beside}. Put it there.")
        facts = read_json(require_contents(beside), "env_info", "episodes")
        settings = facts["env_info"].get("env_kwargs") or {}
        self.suite = self.task = facts["env_info"]["env_id"]
        listed, stored = {f"/traj_{each['episode_id']}": each for each in facts["episodes"]}, numbered(file, "traj")
        self.episodes = [name for name in stored if name in listed]
        if not self.episodes:
            raise InputError(f"{path} and {beside} list different episodes. Use the two files of one recording.")
        if odd := sorted(listed.keys() ^ set(stored)):
            finding = f"{odd[0][1:]} is in only one of {path} and {beside.name}, as after an interrupted recording"
            self.lost = (Unusable(finding, "Use the two files of one recording.", len(odd)),)
        self._outcomes = {name: each.get("success") for name, each in listed.items()}
        sample = self.sample(file)
        self.cameras = cameras_by_name({key.split("/")[-2]: key for key in pictures(sample) if key.endswith("/rgb")})

        modes = {listed[name].get("control_mode") or settings.get("control_mode", "") for name in self.episodes}
        if len(modes) > 1:
            raise InputError(f"{path} mixes the control modes {', '.join(sorted(modes))}. Replay it into one.")
        robots, mode = [str(settings.get("robot_uids")), *sample.get("env_states/articulations", ())], modes.pop()
        robot = next((name for name in robots if name in _ACTIONS), "a robot that is not known to be a Panda")
        self._panda, self.controller = robot in _PANDAS, f"{mode} of {robot}"
        self.rate_hz = (settings.get("sim_config") or {}).get("control_freq")
        known = _ACTIONS.get(robot, {}).get(mode)
        self.action = known and replace(known, rate_hz=float(self.rate_hz or _DEFAULT_RATE_HZ))
        if known and not self.rate_hz:
            self.action_notes = (f"{beside} states no control rate. ManiSkill's default is {_DEFAULT_RATE_HZ} Hz.",)

    def state(self, obs: h5py.Group) -> dict[str, np.ndarray]:
        """The fields that `sim=maniskill` gives."""
        state, found = {}, {key: as_rows(each) for key, each in arrays(obs).items() if key.startswith(_STATE_GROUPS)}
        if (pose := found.pop("extra/tcp_pose", None)) is not None:
            state = {"eef_pos": pose[:, :3], "eef_quat": pose[:, [4, 5, 6, 3]]}
        if (joints := found.get("agent/qpos")) is not None and self._panda:
            # Our two fingers have opposite signs, as in robosuite.
            state |= {"finger_pos": joints[:, 7:] * np.array([1, -1], joints.dtype), "joint_pos": joints[:, :7]}
        elif joints is not None:
            state["joint_pos"] = joints
        for key, values in found.items():
            if key.startswith("extra/") and values.dtype.kind == "f":  # such as a goal that no camera shows
                state.setdefault(key.removeprefix("extra/"), values)
        return state

    def success(self, episode: h5py.Group) -> bool | None:
        ended = episode["success"][-1] if len(episode.get("success", ())) else self._outcomes[episode.name]
        return None if ended is None else bool(ended)

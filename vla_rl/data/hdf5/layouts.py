"""The HDF5 formats of robomimic, LIBERO, Isaac Lab and ManiSkill: a group per episode, with `actions` and `obs`."""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from vla_rl.contracts import ActionSpec, Camera, InputError
from vla_rl.contracts.conventions import quaternion
from vla_rl.data.demonstration import UnusableData
from vla_rl.data.files import require_contents
from vla_rl.storage import read_json

_SAMPLED = 3  # episodes, among which the most complete one describes the file


class Layout(ABC):
    """What one HDF5 file says about itself. It keeps no HDF5 object, since those are invalid once the file closes."""

    simulator: str
    suite: str
    task: str
    episodes: list[str]  # the groups' names, in order
    action: ActionSpec | None  # None: the file does not say, or names a controller that is not known here
    controller: str  # its name, for messages
    cameras: Mapping[str, Camera]  # the usual ones by role; a key is a path under `obs/`
    how_to_render: str  # advice for a file that has no images
    extra_observations: int = 0  # beyond one for each action
    observed_after_action: bool = False  # whether row t of `obs` was taken after `actions[t]`
    keys: Mapping[str, str] | None = None  # each state field's path under `obs/`; if given, unread arrays are noted
    rate_hz: float | None = None  # if the file states it
    lost: tuple[UnusableData, ...] = ()
    notes: tuple[str, ...] = ()
    action_notes: tuple[str, ...] = ()  # what `action` assumes

    @abstractmethod
    def __init__(self, path: Path, file: h5py.File) -> None: ...

    @abstractmethod
    def state(self, obs: h5py.Group) -> dict[str, np.ndarray]:
        """Return the state fields `[rows, n]` of an episode's `obs`, under vla-rl's names."""

    @abstractmethod
    def success(self, episode: h5py.Group) -> bool | None: ...

    def instruction(self, episode: h5py.Group) -> str | None:
        return None

    def sample(self, file: h5py.File) -> h5py.Group:
        """Return the most complete of the first episodes, since one may be empty or lack an array."""
        first = [file[name] for name in self.episodes[:_SAMPLED]]
        return max(first, key=lambda episode: sum(bool(each.size) for each in arrays(episode).values()))


def arrays(group: h5py.Group) -> dict[str, h5py.Dataset]:
    """Return every array below `group` by its path, in the order of writing if the file keeps that."""
    found: dict[str, h5py.Dataset] = {}
    for name, item in group.items():
        if isinstance(item, h5py.Group):
            found |= {f"{name}/{key}": each for key, each in arrays(item).items()}
        elif isinstance(item, h5py.Dataset) and item.ndim:
            found[name] = item
    return found


def image_sizes(episode: h5py.Group) -> dict[str, tuple[int, int]]:
    """Return (height, width) of each array of colour frames under `obs/`. Channels may come first, or include alpha."""
    found = {}
    for key, item in arrays(episode).items():
        if key.startswith("obs/") and item.dtype == np.uint8 and item.ndim == 4:
            if item.shape[3] in (3, 4):
                found[key.removeprefix("obs/")] = item.shape[1:3]
            elif item.shape[1] == 3:
                found[key.removeprefix("obs/")] = item.shape[2:]
    return found


def array_widths(episode: h5py.Group) -> dict[str, int]:
    """Return the numbers in a row of each numeric array, by its path under `obs/` or else under the episode."""
    found = {key: each for key, each in arrays(episode).items() if each.ndim <= 3 and each.dtype.kind in "biuf"}
    outside = {key: each for key, each in found.items() if not key.startswith(("obs/", "next_obs/"))}
    inside = {key[4:] if key[4:] not in outside else key: each for key, each in found.items() if key[:4] == "obs/"}
    return {key: math.prod(each.shape[1:]) for key, each in (inside | outside).items()}


def rows_of(episode: h5py.Group, key: str) -> np.ndarray:
    """Read `[T, n]` by a key of `array_widths`."""
    return as_rows(episode[key] if isinstance(episode.get(key), h5py.Dataset) else episode[f"obs/{key}"])


def as_rows(array: h5py.Dataset) -> np.ndarray:
    return array[()].reshape(len(array), math.prod(array.shape[1:]))


def cameras_by_name(keys: Mapping[str, str]) -> dict[str, Camera]:
    """Give roles as simulators do: the first hand camera is `wrist`, the first other `scene`; the rest keep names."""
    cameras: dict[str, Camera] = {}
    for name, key in keys.items():
        role = "wrist" if re.search("wrist|hand", name.lower()) else "scene"
        cameras[name if role in cameras or role in keys else role] = Camera(key)
    return cameras


def numbered(group: h5py.Group, prefix: str) -> list[str]:
    """Return the groups `PREFIX_0`, `PREFIX_1`, ... in numeric order. HDF5 would put 10 before 2."""
    names = [name for name in group if re.fullmatch(rf"{prefix}_\d+", name)]
    return [group[name].name for name in sorted(names, key=lambda name: int(name.rpartition("_")[2]))]


def json_attribute(group: h5py.Group, name: str) -> dict[str, Any]:
    return json.loads(group.attrs.get(name, "{}")) or {}


def read_fields(obs: h5py.Group, keys: Mapping[str, str]) -> dict[str, np.ndarray]:
    """Read those of `keys` that exist, and return them by field."""
    return {field: as_rows(obs[key]) for field, key in keys.items() if key in obs}


_ROBOMIMIC_STATE = {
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
        self.keys = _ROBOMIMIC_STATE | (
            {} if image_sizes(sample) else {"object": "object"}
        )  # without images, only this shows the scene
        if not arguments:  # as robosuite itself records
            self.how_to_render = f"Run robomimic's scripts/conversion/convert_robosuite.py on it. {self.how_to_render}"

        arm = settings.get("controller_configs") or {}
        arm = arm[0] if isinstance(arm, list) else arm  # one for each robot
        arm = arm.get("body_parts", {}).get("right", arm)  # robosuite 1.5 has a controller per part
        self.controller, self.action = arm.get("type", "an unnamed controller"), _robosuite_action(arm, settings)
        # Converters to absolute actions leave the controller's settings as they were.
        first = sample["actions"][()] if "actions" in sample else np.zeros(0)
        if self.action and self.action.mode == "delta" and (np.abs(first[np.isfinite(first)]) > _LARGEST_DELTA).any():
            self.controller, self.action = "OSC_POSE deltas by its settings, but far outside [-1, 1]", None

    def state(self, obs: h5py.Group) -> dict[str, np.ndarray]:
        return read_fields(obs, self.keys or {})

    def success(self, episode: h5py.Group) -> bool | None:
        if "success" in episode.attrs:
            return bool(episode.attrs["success"])
        if self._shaped or not len(rewards := episode.get("rewards", ())):
            return None
        sparse = self._shaped is False or np.isin(rewards[()], (0, 1)).all()
        return bool(rewards[-1] > 0) if sparse else None

    def instruction(self, episode: h5py.Group) -> str | None:
        return json_attribute(episode, "ep_meta").get("lang") or None


def _robosuite_action(arm: dict[str, Any], settings: dict[str, Any]) -> ActionSpec | None:
    """Return the action of robosuite's operational-space controller with fixed gains, or None for any other."""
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


_LIBERO_STATE = {"eef_pos": "ee_pos", "eef_quat": "ee_ori", "finger_pos": "gripper_states", "joint_pos": "joint_states"}
_ARM = slice(1, 8)  # in a simulator state of time, qpos and qvel
_CLEARLY = 3.0  # how many times nearer to one state than to the other the observed joints must be


class Libero(Layout):
    simulator, action, controller = "libero", ActionSpec(), "OSC_POSE"
    how_to_render = "Render them with LIBERO's scripts/create_dataset.py --use-camera-obs."

    def __init__(self, path: Path, file: h5py.File) -> None:
        data = file["data"]
        self.suite, self.task = path.absolute().parent.name, path.stem.removesuffix("_demo")
        self.episodes = numbered(data, "demo")
        # Raw OpenGL frames begin with the lowest row.
        flipped = data.attrs.get("macros_image_convention", "opengl") not in ("opencv", b"opencv")
        keys = {"scene": "agentview_rgb", "wrist": "eye_in_hand_rgb"}
        self.cameras = {role: Camera(key, upside_down=flipped) for role, key in keys.items()}

        # Evaluations take the words from the task's name. `problem_info` often words it otherwise.
        words = re.sub(r"^[A-Z_]+SCENE\d+_", "", self.task).split("_")
        stored = "".join(json_attribute(data, "problem_info").get("language_instruction", "")).strip('"')
        self._instruction = " ".join(words) if path.stem.endswith("_demo") and len(words) > 2 else stored or None

        # LIBERO records after each action, and adds attributes. OpenVLA records before, and adds none.
        measured = _recorded_late(self.sample(file))
        self.observed_after_action = "problem_info" in data.attrs if measured is None else measured
        if self.observed_after_action:
            self.notes = (
                "LIBERO recorded each observation after its action, so it is paired with the next one, and each "
                "episode's first action is left out.",
            )

    def state(self, obs: h5py.Group) -> dict[str, np.ndarray]:
        state = read_fields(obs, _LIBERO_STATE)
        return state | ({"eef_quat": quaternion(state["eef_quat"])} if "eef_quat" in state else {})

    def success(self, episode: h5py.Group) -> bool | None:
        return bool(episode["rewards"][-1] > 0) if len(episode.get("rewards", ())) else None

    def instruction(self, episode: h5py.Group) -> str | None:
        return self._instruction


def _recorded_late(episode: h5py.Group) -> bool | None:
    """Return whether the observed joints are those after each action, or None if that is unclear.

    In both kinds of LIBERO file, the simulator state `states[t]` precedes `actions[t]`.
    """
    if "states" not in episode or "obs/joint_states" not in episode:
        return None
    simulated, observed = episode["states"][:, _ARM], episode["obs/joint_states"][()]
    if simulated.shape != observed.shape or len(observed) < 3:
        return None
    early, late = (np.abs(observed[:-1] - joints).mean() for joints in (simulated[:-1], simulated[1:]))
    if _CLEARLY * late < early:
        return True
    return False if _CLEARLY * early < late else None


_FRANKA = ActionSpec(metres_per_unit=0.5, radians_per_unit=0.5, gripper_close=-1.0, gripper_open=1.0)
_FRANKA_TASK = re.compile(r"Isaac\w*-(Stack|Lift)-Cube-Franka-IK-Rel")
_FRANKA_RATES_HZ = {"Stack": 20.0, "Lift": 50.0}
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
        self.cameras = cameras_by_name({key: key for key in image_sizes(sample)})
        self._wxyz = "format_version" not in file.attrs  # which Isaac Lab 3 writes, with xyzw

        # Its `joint_pos` is measured from the default pose, so it is not the field of that name.
        self.keys = {"eef_pos": "eef_pos", "eef_quat": "eef_quat"} | ({} if self.cameras else {"object": "object"})
        self.keys["finger_pos" if array_widths(sample).get("gripper_pos") == 2 else "gripper_pos"] = "gripper_pos"

        timing = arguments.get("sim_args") or {}
        if timing.get("dt") and timing.get("decimation"):
            self.rate_hz = round(1 / (timing["dt"] * timing["decimation"]), 6)
        self.action = None
        if task := _FRANKA_TASK.match(self.task):
            self.action = replace(_FRANKA, rate_hz=self.rate_hz or _FRANKA_RATES_HZ[task[1]])
            self.action_notes = (f"The actions of {path} are taken for those of the unmodified {self.task}.",)

    def state(self, obs: h5py.Group) -> dict[str, np.ndarray]:
        state = read_fields(obs, self.keys or {})
        if self._wxyz and "eef_quat" in state:
            state["eef_quat"] = np.roll(state["eef_quat"], -1, axis=1)
        return state

    def success(self, episode: h5py.Group) -> bool | None:
        return bool(episode.attrs["success"]) if "success" in episode.attrs else None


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
        if not (json_path := path.with_suffix(".json")).exists():
            raise InputError(
                f"{path} is a ManiSkill file, and its task and controller are in {json_path}. Put it there."
            )
        facts = read_json(require_contents(json_path), "env_info", "episodes")
        settings = facts["env_info"].get("env_kwargs") or {}
        self.suite = self.task = facts["env_info"]["env_id"]
        listed, stored = {f"/traj_{each['episode_id']}": each for each in facts["episodes"]}, numbered(file, "traj")
        self.episodes = [name for name in stored if name in listed]
        if not self.episodes:
            raise InputError(f"{path} and {json_path} list different episodes. Use the two files of one recording.")
        if unmatched := sorted(listed.keys() ^ set(stored)):
            finding = (
                f"{unmatched[0][1:]} is in only one of {path} and {json_path.name}, as after an interrupted recording"
            )
            self.lost = (UnusableData(finding, "Use the two files of one recording.", len(unmatched)),)
        self._outcomes = {name: each.get("success") for name, each in listed.items()}
        sample = self.sample(file)
        self.cameras = cameras_by_name({key.split("/")[-2]: key for key in image_sizes(sample) if key.endswith("/rgb")})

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
            self.action_notes = (f"{json_path} states no control rate. ManiSkill's default is {_DEFAULT_RATE_HZ} Hz.",)

    def state(self, obs: h5py.Group) -> dict[str, np.ndarray]:
        """Return the fields that `sim=maniskill` gives."""
        state, found = {}, {key: as_rows(each) for key, each in arrays(obs).items() if key.startswith(_STATE_GROUPS)}
        if (pose := found.pop("extra/tcp_pose", None)) is not None:
            state = {"eef_pos": pose[:, :3], "eef_quat": pose[:, [4, 5, 6, 3]]}
        if (joints := found.get("agent/qpos")) is not None and self._panda:
            # In `finger_pos` the two fingers have opposite signs, as in robosuite.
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

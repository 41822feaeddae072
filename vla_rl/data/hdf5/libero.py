"""LIBERO's own files, and those that OpenVLA's script regenerates from them."""

import re
from pathlib import Path

import h5py
import numpy as np

from vla_rl.contracts import ActionSpec, Camera
from vla_rl.contracts.conventions import quaternion
from vla_rl.data.hdf5.layout import Layout, json_attribute, numbered, present

_STATE = {"eef_pos": "ee_pos", "eef_quat": "ee_ori", "finger_pos": "gripper_states", "joint_pos": "joint_states"}
_ARM = slice(1, 8)  # in a simulator state of time, qpos and qvel
_CLEARLY = 3.0  # times nearer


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
        self.late = "problem_info" in data.attrs if measured is None else measured
        if self.late:
            self.notes = (
                "LIBERO recorded each observation after its action, so it is paired with the next one, and each "
                "episode's first action is left out.",
            )

    def state(self, obs: h5py.Group) -> dict[str, np.ndarray]:
        state = present(obs, _STATE)
        return state | ({"eef_quat": quaternion(state["eef_quat"])} if "eef_quat" in state else {})

    def success(self, episode: h5py.Group) -> bool | None:
        return bool(episode["rewards"][-1] > 0) if len(episode.get("rewards", ())) else None

    def instruction(self, episode: h5py.Group) -> str | None:
        return self._instruction


def _recorded_late(episode: h5py.Group) -> bool | None:
    """In both kinds of file `states[t]` precedes `actions[t]`. Are the observed joints those of the next state?"""
    if "states" not in episode or "obs/joint_states" not in episode:
        return None
    simulated, observed = episode["states"][:, _ARM], episode["obs/joint_states"][()]
    if simulated.shape != observed.shape or len(observed) < 3:
        return None
    early, late = (np.abs(observed[:-1] - joints).mean() for joints in (simulated[:-1], simulated[1:]))
    return True if _CLEARLY * late < early else False if _CLEARLY * early < late else None

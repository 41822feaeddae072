"""Episodes whose every frame, state and action tells its episode and time, and whose frames tell their way up."""

import hashlib

import numpy as np
from scipy.spatial.transform import Rotation

from vla_rl.contracts import ActionSpec, EnvSpec, Episode, Observation, Task
from vla_rl.data.config import DataConfig
from vla_rl.data.demonstration import Demonstration
from vla_rl.data.reading import read_demonstrations

SIZE = (64, 80)
LENGTHS = (5, 7, 6)
TEXTS = ("open the drawer", "put the bowl on the plate", "open the drawer")
ROLES = ("scene", "wrist")


def frames(episode, rows, role):
    """Upright: the grey tells the time, and the top left corner the episode and the camera."""
    pictures = np.empty((rows, *SIZE, 3), np.uint8)
    pictures[:] = (30 + 25 * np.arange(rows))[:, None, None, None]
    pictures[:, :32, :32] = (40 + 60 * (episode % 3), 200 if role == "scene" else 60, 120)
    return pictures


def actions(episode, rows):
    values = 0.1 * np.arange(rows)[:, None] + 0.01 * episode - 0.05 * np.arange(7)
    values[:, -1] = np.where(np.arange(rows) < 2, -1, 1)
    return values.astype(np.float32)


def rotation_vectors(episode, rows):
    """They pass through half a turn, as those of a gripper that points down do."""
    axis = np.array([0.9, 0.3, -0.1 - 0.1 * episode])
    return (np.pi - 0.2 + 0.1 * np.arange(rows))[:, None] * axis / np.linalg.norm(axis)


def state(episode, rows):
    time = np.arange(rows)[:, None]
    return {
        "eef_pos": 0.01 * time + [episode, 0.2, 0.3],
        "eef_quat": Rotation.from_rotvec(rotation_vectors(episode, rows)).as_quat(),
        "finger_pos": (0.04 - 0.002 * time) * [1, -1],
        "joint_pos": 0.02 * time + np.arange(7) / 10,
    }


def state_vectors(episode, rows):
    fields = state(episode, rows)
    return np.hstack([fields["eef_pos"], rotation_vectors(episode, rows), fields["finger_pos"]]).astype(np.float32)


def spec(group="sim"):
    tasks = tuple(Task(index, text, text, 9) for index, text in enumerate(TEXTS[:2]))
    sizes = {name: values.shape[1] for name, values in state(0, 1).items()}
    return EnvSpec("script", "script", tasks, dict.fromkeys(ROLES, SIZE), sizes, ActionSpec(), group=group)


def observations(episode, rows):
    images = {role: frames(episode, rows, role) for role in ROLES}
    return Observation(images, state(episode, rows), (TEXTS[episode % 2],) * rows)


def played(episode, success=True, rows=None, split="train", **fields):
    """It has `rows` observations, and one action fewer. A person takes over for the second action."""
    rows = rows or LENGTHS[episode % 3]
    start, steps = Episode("script", episode % 2, split, episode), np.arange(rows - 1)
    given = {"episode": start, "success": success, "intervened": steps == 1} | fields
    return Demonstration.in_memory("", observations(episode, rows), actions(episode, rows - 1), **given)


def record(writer, *arguments, **fields):
    writer.add(played(*arguments, **fields))


def read(path, **keys):
    return read_demonstrations(
        DataConfig(path=[str(each) for each in path] if isinstance(path, list) else str(path), **keys)
    )


def assert_follows_the_script(demonstration, episode, rows, lossy=False, start=0):
    seen = demonstration.observations()
    assert np.array_equal(demonstration.actions, actions(episode, start + rows)[start:])
    assert list(seen.images) == list(ROLES) and {"eef_pos", "eef_quat", "finger_pos"} <= set(seen.state)
    for role in ROLES:
        errors = np.abs(seen.images[role].astype(int) - frames(episode, start + rows, role)[start:])
        assert errors.mean(axis=(1, 2, 3)).max() <= (4 if lossy else 0), "a step in time is 25, and a flip more"
    for name, values in seen.state.items():
        np.testing.assert_allclose(values, state(episode, start + rows)[name][start:], atol=1e-6)


def fingerprint(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest())
        for path in (folder, *folder.rglob("*"))
    }

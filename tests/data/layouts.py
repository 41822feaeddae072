"""The script as each library stores it, built without vla-rl from the layouts in those libraries' sources."""

import io
import json

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tests.data import script

KEYS = {"scene": "observation.images.image", "wrist": "observation.images.image2"}
OSC = {"type": "OSC_POSE", "input_max": 1, "output_max": [0.05] * 3 + [0.5] * 3, "control_delta": True}


def write_mp4(path, frames, codec=(), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(
            "h264", rate=20, options={"crf": "15", "threads": "1", **dict(codec)}
        )  # with B-frames
        stream.height, stream.width = frames.shape[1:3]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")))
        container.mux(stream.encode())


def png(frame):
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, format="png")
    return {"bytes": buffer.getvalue(), "path": "frame.png"}


def lerobot_features(video):
    camera = {
        "dtype": "video" if video else "image",
        "shape": (*script.SIZE, 3),
        "names": ["height", "width", "channels"],
    }
    return {
        **{key: dict(camera) for key in KEYS.values()},
        "observation.state": {"dtype": "float32", "shape": (8,), "names": None},
        "action": {"dtype": "float32", "shape": (7,), "names": None},
    }


def lerobot_v2(root, version="v2.1", video=False, fps=20):
    """In the `libero` conventions: mirrored frames, and an axis-angle state."""
    tasks, start, episodes, statistics = list(dict.fromkeys(script.TEXTS)), 0, [], []
    for number, (rows, text) in enumerate(zip(script.LENGTHS, script.TEXTS, strict=True)):
        time = np.arange(rows)
        columns = {
            "observation.state": pa.FixedSizeListArray.from_arrays(script.state_vectors(number, rows).ravel(), 8),
            "action": pa.array(list(script.actions(number, rows))),
            "timestamp": (time / fps).astype(np.float32),
            "frame_index": time,
            "episode_index": np.full(rows, number),
            "index": start + time,
            "task_index": np.full(rows, tasks.index(text)),
        }
        for role, key in KEYS.items():
            mirrored = script.frames(number, rows, role)[:, :, ::-1]
            if video:
                write_mp4(root / f"videos/chunk-{number // 2:03d}/{key}/episode_{number:06d}.mp4", mirrored)
            else:
                columns[key] = [png(frame) for frame in mirrored]
        (root / f"data/chunk-{number // 2:03d}").mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), root / f"data/chunk-{number // 2:03d}/episode_{number:06d}.parquet")
        episodes.append({"episode_index": number, "tasks": [text], "length": rows})
        moments = {
            name: getattr(script.actions(number, rows), name)(0).tolist() for name in ("min", "max", "mean", "std")
        }
        statistics.append({"episode_index": number, "stats": {"action": moments | {"count": [rows]}}})
        start += rows
    scalars = dict.fromkeys(("frame_index", "episode_index", "index", "task_index"), "int64") | {"timestamp": "float32"}
    info = {
        "codebase_version": version,
        "total_episodes": len(episodes),
        "total_frames": start,
        "total_tasks": len(tasks),
        "total_videos": 2 * len(episodes) * video,
        "total_chunks": 2,
        "chunks_size": 2,
        "fps": fps,
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4" if video else None,
        "features": lerobot_features(video)
        | {k: {"dtype": v, "shape": [1], "names": None} for k, v in scalars.items()},
    }
    files = {"episodes": episodes, "tasks": [{"task_index": index, "task": text} for index, text in enumerate(tasks)]}
    (root / "meta").mkdir()
    (root / "meta/info.json").write_text(json.dumps(info))
    for name, lines in (files | ({"episodes_stats": statistics} if version == "v2.1" else {})).items():
        (root / f"meta/{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return root


def libero(path, regenerated=False, episodes=(0, 1, 2), states=True):
    """Observations 0 to 5 of the script around actions 0 to 4. LIBERO keeps the later five, OpenVLA the earlier."""
    kept = slice(0, 5) if regenerated else slice(1, 6)
    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        if not regenerated:
            data.attrs["problem_info"] = json.dumps({"language_instruction": "Worded otherwise"})
            data.attrs["macros_image_convention"] = "opengl"
        for number in episodes:
            demo, state = data.create_group(f"demo_{number}"), script.state(number, 6)
            demo["actions"], demo["rewards"] = script.actions(number, 5).astype(float), np.uint8([0, 0, 0, 0, 1])
            if states:
                demo["states"] = np.hstack([np.zeros((6, 1)), state["joint_pos"], np.zeros((6, 20))])[:5]
            demo["obs/ee_pos"], demo["obs/ee_ori"] = state["eef_pos"][kept], script.rotation_vectors(number, 6)[kept]
            demo["obs/ee_states"] = np.hstack([demo["obs/ee_pos"], demo["obs/ee_ori"]])
            demo["obs/gripper_states"], demo["obs/joint_states"] = state["finger_pos"][kept], state["joint_pos"][kept]
            for role, key in (("scene", "agentview_rgb"), ("wrist", "eye_in_hand_rgb")):
                demo[f"obs/{key}"] = script.frames(number, 6, role)[kept, ::-1]
    return path


def robomimic(path, controller=OSC, task="Lift", cameras=("agentview", "robot0_eye_in_hand")):
    """Episode 1 fails."""
    settings = {"control_freq": 20, "controller_configs": controller, "robots": ["Panda"], "reward_shaping": False}
    names = {"eef_pos": "eef_pos", "eef_quat": "eef_quat", "finger_pos": "gripper_qpos", "joint_pos": "joint_pos"}
    with h5py.File(path, "w") as file:
        file.create_group("data").attrs["env_args"] = json.dumps({"env_name": task, "type": 1, "env_kwargs": settings})
        for number, rows in enumerate(script.LENGTHS):
            demo = file.create_group(f"data/demo_{number}")
            demo["actions"], demo["dones"] = script.actions(number, rows).astype(float), np.arange(rows) == rows - 1
            demo["rewards"] = demo["dones"][()] * float(number != 1)
            arrays = {f"robot0_{names[name]}": values for name, values in script.state(number, rows + 1).items()}
            for role, camera in zip(script.ROLES, cameras, strict=False):
                arrays[f"{camera}_image"] = script.frames(number, rows + 1, role)
            for key, values in arrays.items():
                demo[f"obs/{key}"], demo[f"next_obs/{key}"] = values[:-1], values[1:]
    return path


def maniskill(path, mode="pd_ee_delta_pose", robot="panda_wristcam"):
    """Episode 1 succeeds on the way, and not at its end."""
    with h5py.File(path, "w") as file:
        for number, rows in enumerate(script.LENGTHS):
            group, state = file.create_group(f"traj_{number}"), script.state(number, rows + 1)
            group["actions"], group["success"] = (
                script.actions(number, rows),
                np.arange(rows) == rows - 1 - (number == 1),
            )
            group["obs/agent/qpos"] = np.float32(np.hstack([state["joint_pos"], np.abs(state["finger_pos"])]))
            group["obs/extra/tcp_pose"] = np.float32(
                np.hstack([state["eef_pos"], np.roll(state["eef_quat"], 1, axis=1)])
            )
            group[f"env_states/articulations/{robot}"] = np.zeros((rows + 1, 31), np.float32)
            for role, camera in (("scene", "base_camera"), ("wrist", "hand_camera")):
                pictures = script.frames(number, rows + 1, role)
                group.create_dataset(f"obs/sensor_data/{camera}/rgb", data=pictures, compression="gzip")
    facts = {
        "env_info": {"env_id": "StackCube-v1", "env_kwargs": {"obs_mode": "rgb", "control_mode": mode}},
        "episodes": [{"episode_id": number, "control_mode": mode} for number in range(3)],
    }
    path.with_suffix(".json").write_text(json.dumps(facts))
    return path

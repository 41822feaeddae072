"""Small LeRobot datasets, which a test bends into the forms that people publish. Built without vla-rl.

A picture's grey and the first coordinate of its action both tell the episode and the time.
"""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.data import layouts
from vla_rl.data.config import DataConfig
from vla_rl.data.reading import read_demonstrations

FPS, LENGTH, SIZE, CAMERA = 20, 8, (16, 32), "observation.images.top"
TASKS = ("push the block", "lift the block")
ACTION = "action: {size: 3, space: joint, mode: absolute, rate_hz: 20}\n"
CONVENTIONS = f"{ACTION}cameras: {{scene: {{key: {CAMERA}}}}}\nstate: [joint_pos]\n"


def greys(episode, times):
    return 20 + 64 * (episode % 3) + 8 * np.asarray(times)


def pictures(levels):
    return np.broadcast_to(np.uint8(levels)[:, None, None, None], (len(levels), *SIZE, 3))


class Dataset:
    """Change `rows`, `listed`, `frames`, `tasks` and `info`, then `write`. Version 3.0 puts all into one file each."""

    def __init__(self, folder, version="v3.0", episodes=3):
        self.root, self.shared, time = folder / "data", version == "v3.0", np.arange(LENGTH)
        self.conventions = CONVENTIONS
        self.rows, self.listed, self.frames = [], [], [greys(number, time) for number in range(episodes)]
        for number in range(episodes):
            state = np.float32(greys(number, time)[:, None] + np.arange(3) / 4)
            self.rows.append(
                {
                    "observation.state": -state,
                    "action": state,
                    "timestamp": np.float32(time / FPS),
                    "frame_index": time,
                    "episode_index": np.full(LENGTH, number),
                    "task_index": np.full(LENGTH, number % 2),
                }
            )
            self.listed.append({"episode_index": number, "tasks": [TASKS[number % 2]], "length": LENGTH})
            if self.shared:
                span = {"from_timestamp": number * LENGTH / FPS, "to_timestamp": (number + 1) * LENGTH / FPS}
                place = {"chunk_index": 0, "file_index": 0}
                self.listed[-1] |= {f"data/{key}": value for key, value in place.items()}
                self.listed[-1] |= {f"videos/{CAMERA}/{key}": value for key, value in (place | span).items()}
        self.tasks = [{"task_index": index, "task": text} for index, text in enumerate(TASKS)]
        self.info = {"codebase_version": version, "fps": FPS, "total_episodes": episodes, "chunks_size": 1000}
        self.features = {CAMERA: {"dtype": "video", "shape": [*SIZE, 3]}}

    def each_row(self, change):
        for columns in self.rows:
            columns.update(change(columns) or {})

    def without(self, *keys):
        for entry in (*self.rows, *self.listed, self.info):
            for key in keys:
                entry.pop(key, None)

    def write(self):
        tables = [pa.table({key: _column(values) for key, values in columns.items()}) for columns in self.rows]
        numbers = {key: np.shape(values)[1:] for key, values in self.rows[0].items() if key not in self.features}
        features = {key: {"dtype": "float32", "shape": list(shape) or [1]} for key, shape in numbers.items()}
        self._put("meta/info.json").write_text(json.dumps(self.info | {"features": features | self.features}))
        videos = [key for key, feature in self.features.items() if feature["dtype"] == "video"]
        if self.shared:
            pq.write_table(pa.concat_tables(tables), self._put("data/chunk-000/file-000.parquet"))
            pq.write_table(pa.Table.from_pylist(self.listed), self._put("meta/episodes/chunk-000/file-000.parquet"))
            pq.write_table(pa.Table.from_pylist(self.tasks), self._put("meta/tasks.parquet"))
            clips = {f"videos/{key}/chunk-000/file-000.mp4": np.concatenate(self.frames) for key in videos}
        else:
            clips = {}
            for listed, table, levels in zip(self.listed, tables, self.frames, strict=True):
                name = f"episode_{int(listed['episode_index']):06d}"
                pq.write_table(table, self._put(f"data/chunk-000/{name}.parquet"))
                clips |= {f"videos/chunk-000/{key}/{name}.mp4": levels for key in videos}
            for name, lines in (("episodes", self.listed), ("tasks", self.tasks)):
                self._put(f"meta/{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        for file, levels in clips.items():
            layouts.write_mp4(self.root / file, pictures(levels))
        return self

    def read(self, **keys):
        """As `sft` does."""
        (file := self.root.parent / "conventions.yaml").write_text(self.conventions)
        return read_demonstrations(DataConfig(str(self.root), **{"conventions": str(file), **keys}), to_imitate=True)

    def _put(self, file):
        (self.root / file).parent.mkdir(parents=True, exist_ok=True)
        return self.root / file


def _column(values):
    return pa.array(values.tolist() if isinstance(values, np.ndarray) and values.ndim > 1 else values)


def paired(data):
    """The episodes' numbers, once each picture is seen to be that of its action."""
    for each in data.episodes:
        shown = each.observations().images["scene"].mean(axis=(1, 2, 3))
        np.testing.assert_allclose(shown, each.actions[:, 0], atol=3, err_msg="a step in time is 8")
    return [int(each.actions[0, 0] - 20) // 64 for each in data.episodes]

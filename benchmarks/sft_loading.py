"""Samples a second from the same videos and cores: `sft`'s streaming against LeRobot's DataLoader.

python benchmarks/sft_loading.py [--frames 900] [--batches 30]

LeRobot writes two 256-pixel cameras of the tabletop's expert, mirrored as LIBERO's are, at its default quality and
key-frame interval. Each side then gives batches of 32 as uint8 tensors with state and 50 actions, and trains nothing.
LeRobot gets its best back end and number of workers. torchcodec needs FFmpeg's shared libraries.

They shuffle differently. LeRobot seeks to every sample, so its batches are uniform over the dataset. `sft` decodes
shuffled episodes in order into a buffer, here of 0.25 GiB, and draws from that.
"""

import argparse
import os
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import datasets
import numpy as np
import psutil
import torch
from lerobot.configs.video import RGBEncoderConfig
from lerobot.datasets import LeRobotDataset

from vla_rl.commands.collect import collect
from vla_rl.contracts import Observation
from vla_rl.contracts.machine import usable_cores
from vla_rl.data.config import DataConfig
from vla_rl.data.examples import supply_examples
from vla_rl.data.reading import read_demonstrations
from vla_rl.policy import Batch
from vla_rl.policy.batch import frames_on
from vla_rl.policy.conventions import LIBERO

CODECS = {"H.264": "h264", "AV1": "libsvtav1"}
SIDE, BATCH, HORIZON, FPS, EPISODE = 256, 32, 50, 20, 150
BUDGET = 2**28
WARM_UP = 6  # batches: they empty what either side prepared before the clock started
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Inputs(Batch):
    scene: torch.Tensor
    wrist: torch.Tensor
    state: torch.Tensor


class Unprocessed:
    """In a policy's place: it takes what LeRobot's loader gives, and leaves the rest to the device."""

    conventions, history, lead, horizon = LIBERO, 1, 0, HORIZON

    def encode(self, observation: Observation) -> Inputs:
        state = torch.from_numpy(LIBERO.state_vector(observation))
        return Inputs(*frames_on(observation, LIBERO, CPU).values(), state)


def record(root: Path) -> list[dict]:
    """The rows of a few of the expert's episodes."""
    collect(f"data.path={root}", f"sim.image_size={SIDE}", "data.episodes_per_task=1", "sim.workers=0")
    rows = []
    for each in read_demonstrations(DataConfig(path=str(root))).episodes[:4]:
        seen = each.observations()
        columns = {**LIBERO.frames(seen), "observation.state": LIBERO.state_vector(seen), "action": each.actions}
        rows += [{key: values[step] for key, values in columns.items()} for step in range(len(each))]
    return rows


def write(root: Path, rows: list[dict], frames: int, codec: str) -> None:
    features = {
        key: {"dtype": "video" if value.dtype == np.uint8 else "float32", "shape": value.shape, "names": None}
        for key, value in rows[0].items()
    }
    encoding = {"rgb_encoder": RGBEncoderConfig(vcodec=codec), "streaming_encoding": True}
    dataset = LeRobotDataset.create("local/videos", FPS, features, root, encoder_drop_on_full=False, **encoding)
    for count, row in enumerate(islice(cycle(rows), frames), start=1):
        dataset.add_frame(row | {"task": "pick up the cube"})
        if count % EPISODE == 0 or count == frames:
            dataset.save_episode()
    dataset.finalize()


def ours(root: Path) -> Iterator[object]:
    episodes = read_demonstrations(DataConfig(path=str(root), conventions="libero")).episodes
    generator = torch.Generator().manual_seed(0)
    with supply_examples(Unprocessed(), episodes, BUDGET, 0, 16, 0, usable_cores()) as supply:
        if not supply.how.startswith("streamed"):
            raise SystemExit("The pictures fit in the buffer, so nothing would be streamed. Raise --frames.")
        while True:
            yield supply.draw(BATCH, generator).encoded(slice(None))


def theirs(root: Path, backend: str, workers: int) -> Iterator[object]:
    ahead = {"action": [step / FPS for step in range(HORIZON)]}
    dataset = LeRobotDataset("local/videos", root, delta_timestamps=ahead, video_backend=backend, return_uint8=True)
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=10**9)  # so that no epoch's end idles the workers
    yield from torch.utils.data.DataLoader(dataset, BATCH, sampler=sampler, num_workers=workers)


def cpu_seconds() -> float:
    own = psutil.Process()
    return sum(sum(each.cpu_times()[:2]) for each in [own, *own.children(recursive=True)])


def measure(name: str, batches: Iterator[object], count: int) -> np.ndarray:
    """Samples a second, and a CPU second."""
    with closing(batches):
        for _ in islice(batches, WARM_UP):
            pass
        start = np.array([time.perf_counter(), cpu_seconds()])
        for _ in islice(batches, count):
            pass
        rates = count * BATCH / (np.array([time.perf_counter(), cpu_seconds()]) - start)
    print(f"| {name} | {rates[0]:.0f} | {rates[1]:.0f} |", flush=True)
    return rates


def backends() -> list[str]:
    try:
        import torchcodec.decoders  # noqa: F401
    except (ImportError, OSError, RuntimeError):
        print("torchcodec cannot be loaded, so LeRobot lacks its fastest back end and the ratios are too high.")
        return ["pyav"]
    return ["torchcodec", "pyav"]


def compare(codec: str, root: Path, count: int) -> str:
    """The back end is chosen with one worker for each core, and then the number of workers."""
    cores = usable_cores()

    def lerobot(backend: str, workers: int) -> np.ndarray:
        name = f"{codec}: LeRobot, {backend}, {workers} workers"
        return measure(name, theirs(root, backend, workers), max(count, 8 * workers))

    by_backend = {backend: lerobot(backend, cores) for backend in backends()}
    best = max(by_backend, key=lambda backend: by_backend[backend][0])
    # No workers comes last: it leaves decoders open in this process, which later workers would inherit and corrupt.
    rates = [*by_backend.values(), *(lerobot(best, workers) for workers in (cores + 1, 2 * cores, 0))]
    wall, cpu = measure(f"{codec}: sft", ours(root), 4 * count) / np.max(rates, axis=0)
    return f"{codec}: {wall:.1f} times LeRobot's best on {cores} cores, and {cpu:.1f} times for each CPU second"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--frames", type=int, default=900, help="of each camera")
    parser.add_argument("--batches", type=int, default=30, help="timed for LeRobot; sft gets four times as many")
    options = parser.parse_args()
    os.environ["SVT_LOG"] = "1"  # errors only
    warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores are tried on purpose
    datasets.disable_progress_bars()
    torch.set_num_threads(1)  # as in a DataLoader's workers
    with tempfile.TemporaryDirectory() as folder:
        datasets.config.HF_DATASETS_CACHE = Path(folder, "cache")
        rows = record(Path(folder, "expert"))
        for codec in CODECS.values():
            write(Path(folder, codec), rows, options.frames, codec)
        print("| Loader | Samples a second | A CPU second |\n|---|---|---|")
        ratios = [compare(name, Path(folder, codec), options.batches) for name, codec in CODECS.items()]
    print(*ratios, sep="\n")


if __name__ == "__main__":
    main()

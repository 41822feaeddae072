"""`vla-rl eval` against the installed `lerobot-eval`, each as a whole command.

Both get one exported small π0, the same official start states of LIBERO, step limit, chunk, cores and OpenGL frames.
The weights are random, so every episode runs to its limit on both sides, and both execute as many actions.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

import vla_rl
from vla_rl.contracts import Episode
from vla_rl.contracts.machine import usable_cores
from vla_rl_policies.pi0 import Pi0TinyConfig
from vla_rl_sims.libero import LiberoConfig
from vla_rl_sims.libero.assets import libero_folder, obtain_assets
from vla_rl_sims.osc.opengl import backend_variables, working_opengl

_TARGET = 5.0
_SAMPLE_S = 0.2
_IMAGE = 256  # LIBERO's usual size, and less than LeRobot's default of 360


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", default="libero_object")
    parser.add_argument("--tasks", type=int, nargs="+", default=[0])
    parser.add_argument("--episodes", type=int, default=6, help="per task")
    parser.add_argument("--max-steps", type=int, help="default: LeRobot's limit for the suite")
    parser.add_argument("--chunk", type=int, default=10, help="actions executed per observation")
    parser.add_argument("--batch", type=int, help="LeRobot's environments at once; default: one per core")
    parser.add_argument("--keep", type=Path, help="a new folder for the checkpoint, the runs and their logs")
    options = parser.parse_args()
    sim = LiberoConfig(suite=options.suite, tasks=options.tasks, protocol="lerobot", max_steps=options.max_steps)

    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.keep or Path(temporary)).absolute()
        checkpoint = export_small_pi0(sim, options.chunk, folder)
        with sim.open() as env:  # Numba compiles the controller once after an install, which is not timed
            env.reset([0], [Episode(sim.suite, options.tasks[0], "test", 0)])
        ours = run_ours(sim, checkpoint, folder / "ours", options)
        theirs = run_lerobot(sim, checkpoint, folder / "lerobot", options)

    limit, episodes = sim.spec().tasks[0].max_steps, len(options.tasks) * options.episodes
    print(f"\n{episodes} episodes of {sim.suite}, {limit} actions each, in chunks of {options.chunk}")
    print(f"{usable_cores()} cores; two cameras of {_IMAGE} pixels; {working_opengl()}\n")
    print("| Command | Time, s | CPU s |\n|---|---|---|")
    for name, (wall_s, cpu_s) in {"lerobot-eval": theirs, "vla-rl eval": ours}.items():
        print(f"| `{name}` | {wall_s:.1f} | {cpu_s:.1f} |")
    ratio = theirs[0] / ours[0]
    print(f"| Ratio | {ratio:.1f}× | {theirs[1] / ours[1]:.1f}× |")
    print(f"\nThe target of {_TARGET:g}× in time is {'met' if ratio >= _TARGET else 'MISSED'}.")


def export_small_pi0(sim: LiberoConfig, chunk: int, folder: Path) -> Path:
    saved = folder / "saved"
    saved.mkdir(parents=True)
    Pi0TinyConfig(chunk=chunk, conventions="libero").load(sim.spec(), torch.device("cpu")).save(saved)
    return vla_rl.export(f"policy.path={saved}", "sim=libero", f"run.dir={folder / 'checkpoint'}")


def run_ours(sim: LiberoConfig, checkpoint: Path, folder: Path, options: argparse.Namespace) -> tuple[float, float]:
    """With its defaults: stock physics, OpenGL, videos and the report."""
    limit = sim.spec().tasks[0].max_steps
    arguments = ["sim=libero", f"sim.suite={sim.suite}", f"sim.tasks={options.tasks}", "sim.protocol=lerobot"]
    arguments += [f"sim.max_steps={limit}", f"sim.image_size={_IMAGE}", f"eval.episodes={options.episodes}"]
    arguments += [f"policy.path={checkpoint}", f"policy.chunk={options.chunk}", "device=cpu", f"run.dir={folder}"]
    costs = timed(["vla-rl", "eval", *arguments], folder, {})
    steps = [json.loads(line)["steps"] for line in (folder / "episodes.jsonl").read_text().splitlines()]
    if steps != [limit] * len(options.tasks) * options.episodes:
        sys.exit(f"Our episodes took {steps} actions, so the two commands do not do the same work.")
    return costs


def run_lerobot(sim: LiberoConfig, checkpoint: Path, folder: Path, options: argparse.Namespace) -> tuple[float, float]:
    """Faster than with its defaults: a process on every core, soft resets, and our smaller frames."""
    batch = min(options.batch or usable_cores(), options.episodes)
    if options.episodes % batch:
        sys.exit(f"LeRobot would play spare episodes. Make --episodes a multiple of its batch, {batch}.")
    settings = {
        "policy.path": checkpoint,
        "policy.device": "cpu",
        "policy.n_action_steps": options.chunk,
        "env.discover_packages_path": "small_pi0",
        "env.type": "libero",
        "env.task": sim.suite,
        "env.task_ids": options.tasks,
        "env.episode_length": sim.spec().tasks[0].max_steps,
        "env.observation_height": _IMAGE,
        "env.observation_width": _IMAGE,
        "env.hard_reset": "false",
        "eval.n_episodes": options.episodes,
        "eval.batch_size": batch,
        "eval.use_async_envs": "true",
        "output_dir": folder,
    }
    command = ["lerobot-eval", *(f"--{key}={value}" for key, value in settings.items())]
    plugin = {"PYTHONPATH": str(Path(__file__).absolute().parent), "SMALL_PI0": str(checkpoint)}
    costs = timed(command, folder, stock_libero_home(folder.with_name("home")) | plugin)
    if "All keys loaded successfully" not in (log := folder.with_suffix(".log").read_text()):
        sys.exit(f"LeRobot went on without the checkpoint's weights:\n{log[-4000:]}")
    overall = json.loads((folder / "eval_info.json").read_text())["overall"]
    if (overall["n_episodes"], overall["n_success"]) != (len(options.tasks) * options.episodes, 0):
        sys.exit(f"LeRobot reports {overall}, so the two commands do not do the same work.")
    return costs


def stock_libero_home(home: Path) -> dict[str, str]:
    """Variables under which stock LIBERO finds our assets, and leaves the real home alone but for shader caches."""
    (home / ".cache" / "libero").mkdir(parents=True)
    (home / ".cache" / "libero" / "assets").symlink_to(obtain_assets(None))
    root = libero_folder()
    paths = {"benchmark_root": root, "bddl_files": root / "bddl_files", "init_states": root / "init_files"}
    (home / "config.yaml").write_text(json.dumps(paths | {"datasets": home, "assets": home}, default=str))
    cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    return {"HOME": str(home), "LIBERO_CONFIG_PATH": str(home), "XDG_CACHE_HOME": cache}


def timed(command: list[str], folder: Path, variables: dict[str, str]) -> tuple[float, float]:
    """Wall and CPU seconds, from the start of the interpreter to its exit, its workers included."""
    variables = {**os.environ, **backend_variables(working_opengl().backend), "HF_HUB_OFFLINE": "1", **variables}
    log, program = folder.with_suffix(".log"), Path(sys.executable).with_name(command[0])
    print("$", *command, flush=True)
    cpu_s: dict[int, float] = {}  # by process: LeRobot's workers belong to a fork server, so `os.times` misses them
    started = time.monotonic()
    with log.open("w") as output:
        process = subprocess.Popen(
            [program, *command[1:]], env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
        root = psutil.Process(process.pid)
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                for each in [root, *root.children(recursive=True)]:
                    cpu_s[each.pid] = sum(each.cpu_times()[:2])
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SAMPLE_S)
    wall_s = time.monotonic() - started
    if process.returncode:
        sys.exit(f"{command[0]} exited with status {process.returncode}:\n{log.read_text()[-4000:]}")
    print(f"{wall_s:.1f} s, and {sum(cpu_s.values()):.1f} s of CPU time", flush=True)
    return wall_s, sum(cpu_s.values())


if __name__ == "__main__":
    main()

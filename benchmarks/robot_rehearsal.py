"""From the simulator to the virtual Franka over ROS 1, and residual RL there after a harder shift.

python benchmarks/robot_rehearsal.py runs/rehearsal [policy] [transfer] [residual]

The last two parts run in real time. Without the first, they take its result from `rehearsal_policy/`. What the folder
already holds is not repeated.
"""

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from measure import percent, run

import vla_rl
from vla_rl.evaluation.statistics import paired_difference

_EPISODES = "eval.episodes=17"  # of each of six tasks
_ARM = "robot=virtual_ros1", "robot.scene.randomise=true"
_DELAY, _GAIN, _EAGER = "robot.scene.delay_s=0.1", "robot.gain=2", "policy.chunk=1"
_PPO = "sim.max_delay_s=0.25", "algo.iterations=120", "algo.anneal_iterations=120", "val.episodes=20"
_SHIFT = "robot.scene.shift=vision", "robot.scene.rig=0", "robot.gain=1.3"  # so the lag is only partly made up for
_RESIDUAL = "algo.max_actions=12000 algo.rotation_bound=0 algo.gain_bound=1 algo.penalty=0.1"


def make_policy(folder: Path) -> bool:
    """Perception, imitation and PPO, each with everything randomised."""
    base, shown = folder / "base" / "mini_randomised", folder / "demonstrations"
    if not base.exists():
        rebuild = [sys.executable, "-m", "vla_rl_policies.mini.rebuild", str(base.parent), "--sim=randomised"]
        subprocess.run(rebuild, check=True)
    if not shown.exists():
        vla_rl.collect("sim.randomise=true", "sim.max_delay_s=0.2", f"data.path={shown}", "data.episodes_per_task=100")
    run("sft", folder / "sft", f"policy.path={base}", f"data.path={shown}", "sft.steps=6000")
    run("train", folder / "ppo", f"policy.path={folder / 'sft' / 'policy'}", "sim.randomise=true", *_PPO, _EPISODES)
    return True


def chosen_policy(folder: Path) -> str:
    made = folder / "ppo" / "policy"
    return f"policy.path={made if made.exists() else Path(__file__).with_name('rehearsal_policy')}"


@contextmanager
def served(*policy: str) -> Iterator[tuple[str, str]]:
    command = [sys.executable, "-u", str(Path(__file__).parents[1] / "scripts" / "serve.py"), *policy, "serve.port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stdout if (found := re.search(r"ws://\S*:\d+", line)))
            yield "policy=remote", f"policy.url={url}"
        finally:
            server.terminate()


def outcomes(folder: Path, stage: str = "eval") -> dict[tuple[int, int], bool]:
    rows = map(json.loads, (folder / "episodes.jsonl").read_text().splitlines())
    return {(row["task"], row["index"]): row["success"] for row in rows if row["stage"] == stage}


def difference(first: dict[tuple[int, int], bool], second: dict[tuple[int, int], bool]) -> tuple[float, str]:
    assert first.keys() == second.keys()
    won, lost = sum(second[each] > first[each] for each in first), sum(second[each] < first[each] for each in first)
    change = paired_difference(won, lost, len(first))
    points = 100 * change.difference
    return points, f"{points:+.1f} ({won} won, {lost} lost, p = {change.p:.2g})"


def transfer(folder: Path) -> bool:
    policy = chosen_policy(folder)
    runs = {"plain": run("eval", folder / "plain", policy, _EPISODES)}
    runs["randomised"] = run("eval", folder / "randomised", policy, _EPISODES, "sim.randomise=true")
    runs["plain-eager"] = run("eval", folder / "plain-eager", policy, _EPISODES, _EAGER)
    with served(policy, _EAGER) as remote:
        runs["arm"] = run("deploy", folder / "arm", *_ARM, _DELAY, _GAIN, *remote, _EPISODES)
    with served(policy) as remote:
        runs["arm-defaults"] = run("deploy", folder / "arm-defaults", *_ARM, _DELAY, *remote, _EPISODES)
    print("| Run | Success, % | Against the plain simulator, points |\n|---|---|---|")
    changes = {name: difference(outcomes(folder / "plain"), outcomes(folder / name)) for name in runs}
    for name, measured in runs.items():
        print(f"| {name} | {percent(measured.summary['eval'])} | {changes[name][1]} |", flush=True)
    return runs["plain"].summary["eval"]["success"] >= 0.8 and changes["arm"][0] >= -10


def residual(folder: Path) -> bool:
    policy, place = chosen_policy(folder), folder / "residual"
    measured = run("train", place, *_ARM, _DELAY, *_SHIFT, _EAGER, *_RESIDUAL.split(), policy, "eval.episodes=11")
    summary, minutes = measured.summary, sum(row["simulate_s"] + row["infer_s"] for row in measured.metrics) / 60
    points, change = difference(outcomes(place, "before"), outcomes(place, "after"))
    costs = f"{summary['env_steps']:,} | {minutes:.1f}"
    print("| Before, % | After, % | Change, points | Actions | Minutes, with resets |\n|---|---|---|---|---|")
    print(f"| {percent(summary['before'])} | {percent(summary['after'])} | {change} | {costs} |")
    return points >= 20 and minutes <= 30


def main() -> None:
    parts = {"policy": make_policy, "transfer": transfer, "residual": residual}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    options = parser.parse_args()
    met = [parts[name](options.folder.resolve()) for name in options.parts]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()

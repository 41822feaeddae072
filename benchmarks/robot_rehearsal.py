"""From the simulator to the virtual Franka, with default settings.

python benchmarks/robot_rehearsal.py runs/rehearsal [policy] [laws] [ros1] [ros2] [--ros2-python PATH]

`laws` runs on the simulated clock, and the last two in real time. Without the first part, they take its result from
`rehearsal_policy/`. What the folder already holds is not repeated.
"""

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path

from measure import percent, run

import vla_rl
from vla_rl.evaluation.statistics import paired_difference

_EPISODES = "eval.episodes=17"  # of each of six tasks
_LAWS = "serl", "franka_ros", "crisp", "franky"
_ALLOWED_POINTS = {0.1: 5, 0.2: 10}  # below the randomised simulator, by the delay in seconds
_PPO = "sim.max_delay_s=0.25", "algo.iterations=120", "algo.anneal_iterations=120", "val.episodes=20"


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


def outcomes(folder: Path) -> dict[tuple[int, int], bool]:
    rows = map(json.loads, (folder / "episodes.jsonl").read_text().splitlines())
    return {(row["task"], row["index"]): row["success"] for row in rows}


def difference(first: dict[tuple[int, int], bool], second: dict[tuple[int, int], bool]) -> tuple[float, str]:
    assert first.keys() == second.keys()
    won, lost = sum(second[each] > first[each] for each in first), sum(second[each] < first[each] for each in first)
    change = paired_difference(won, lost, len(first))
    points = 100 * change.difference
    return points, f"{points:+.1f} ({won} won, {lost} lost, p = {change.p:.2g})"


def simulator(folder: Path) -> Path:
    run("eval", place := folder / "simulator", chosen_policy(folder), _EPISODES, "sim.randomise=true")
    return place


def row(folder: Path, name: str, delay_s: float, *arguments: str) -> bool:
    """Deploy, and print the result against the simulator's on the same episodes."""
    place, scene = folder / f"{name}-{delay_s}", ("robot.scene.randomise=true", f"robot.scene.delay_s={delay_s}")
    summary = run("deploy", place, *arguments, *scene, _EPISODES).summary
    (points, change), robot = difference(outcomes(simulator(folder)), outcomes(place)), summary["robot"]
    times = f"{robot['stretch']:.1f} | {robot['acting_seconds'] / summary['eval']['episodes']:.1f}"
    print(f"| {name} | {delay_s} | {percent(summary['eval'])} | {change} | {times} | {robot['holds']} |", flush=True)
    return points >= -_ALLOWED_POINTS[delay_s]


def laws(folder: Path) -> bool:
    arm = "robot=virtual", "robot.scene.clock=simulated", chosen_policy(folder)
    cases = product(_ALLOWED_POINTS, _LAWS)
    met = [row(folder, law, delay, *arm, f"robot.scene.controller={law}") for delay, law in cases]
    return all(met)


def through_ros(folder: Path, name: str, *arguments: str) -> bool:
    with served(chosen_policy(folder)) as remote:
        return row(folder, name, 0.1, f"robot=virtual_{name}", *remote, *arguments)


def main() -> None:
    parts = {
        "policy": make_policy,
        "laws": laws,
        "ros1": lambda folder: through_ros(folder, "ros1"),
        "ros2": lambda folder: through_ros(folder, "ros2", f"robot.python={options.ros2_python}"),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--ros2-python", default=sys.executable, help="an interpreter that has rclpy")
    options = parser.parse_args()
    print("| Arm | Delay, s | Success, % | Against the simulator | Stretch | Episode, s | Holds |\n" + "|---" * 7 + "|")
    met = [parts[name](options.folder.resolve()) for name in options.parts]
    summary = json.loads((simulator(options.folder.resolve()) / "summary.json").read_text())
    print(f"The randomised simulator: {percent(summary['eval'])}")
    sys.exit(not all(met))


if __name__ == "__main__":
    main()

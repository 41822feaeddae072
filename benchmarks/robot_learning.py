"""Whether learning on an arm does harm: under a lag, after a knocked camera, and with a person who rescues.

python -m benchmarks.robot_learning runs/learning [lag] [camera] [rescue] [--seeds 0 1 2 3 4]

Validation is off, as on a robot, and the algorithms have their default settings or a recipe's. What the folder already
holds is not repeated, so several of these commands can share one.
"""

import argparse
import json
import shutil
import sys
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

import vla_rl
from vla_rl.contracts import Env, Episode, Observation, Step
from vla_rl.contracts.observation import Array
from vla_rl.evaluation.statistics import paired_difference
from vla_rl_sims.tabletop import TabletopConfig

Outcomes = dict[tuple[int, int], bool]  # by task and index

_BASE = f"policy.path={Path(__file__).with_name('rehearsal_policy')}"
_QUIET = "val.episodes=0", "eval.videos=0"
_LAG = "sim.randomise=true", "sim.max_delay_s=0.3", "sim.workers=0"
_BUDGETS, _LAG_EPISODES = (2_000, 10_000, 30_000), "eval.episodes=150"  # of each of six tasks
_ARM = "robot=virtual", "robot.scene.clock=simulated", "robot.scene.randomise=true", "robot.scene.delay_s=0.1"
_KNOCKS = {"sideways": "0,0.175,0", "upwards": "0.175,0,0", "none": "0,0,0"}  # 10 degrees of the wrist camera
_ARM_MINUTES, _ARM_EPISODES = 30, "eval.episodes=17"
_RESCUED = "sim._target_=benchmarks.robot_learning.RescuedConfig", "sim.workers=0"
_LEARNERS = {
    "residual": "recipe=residual_insert algo.max_actions=30000",
    "dsrl": "recipe=dsrl_pick_place algo.max_actions=30000 eval.episodes=34",
    "rlpd": "recipe=rlpd_reach",
}
_PATIENCE = (0.5, 0.9)  # of the step limit


class Rescued(Env):
    """In a train episode that is still going when a person's patience ends, the scripted expert takes over."""

    def __init__(self, env: Env) -> None:
        self._env, self.spec, self.slots = env, env.spec, env.slots
        self._patience = np.zeros(env.slots)  # the actions that are left of it
        self._submitted: deque[tuple[list[int], np.ndarray]] = deque()

    def reset(self, slots: Sequence[int], episodes: Sequence[Episode], film: Collection[int] = ()) -> Observation:
        for slot, episode in zip(slots, episodes, strict=True):
            share = np.random.default_rng(episode.start_seed).uniform(*_PATIENCE)
            self._patience[slot] = share * self.spec.task_of(episode).max_steps if episode.split == "train" else np.inf
        return self._env.reset(slots, episodes, film)

    def submit(self, slots: Sequence[int], actions: Array, frames: int = 1) -> None:
        slots, actions = list(slots), np.array(actions)
        taken, chunk = self._patience[slots] <= 0, actions.shape[1]
        if taken.any():
            expert = np.array(self._env.expert_actions(np.array(slots)[taken].tolist(), 0.0))
            expert[:, self.spec.action.indices("position", "rotation")] /= chunk  # it looks once for each chunk
            actions[taken] = expert[:, None]
        self._env.submit(slots, actions, frames)
        self._submitted.append((slots, taken[:, None].repeat(chunk, axis=1)))

    def wait(self) -> Step:
        (slots, taken), step = self._submitted.popleft(), self._env.wait()
        self._patience[slots] -= step.steps
        return replace(step, intervened=taken)

    def close(self) -> None:
        self._env.close()


@dataclass
class RescuedConfig(TabletopConfig):
    def open(self) -> Env:
        return Rescued(super().open())


def run(command: str, folder: Path, *arguments: str) -> dict[str, Any]:
    """Its summary."""
    if not (folder / "summary.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        getattr(vla_rl, command)(*arguments, f"run.dir={folder}")
    return json.loads((folder / "summary.json").read_text())


def rows(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def outcomes(folder: Path, stage: str = "eval") -> Outcomes:
    played = [row for row in rows(folder / "episodes.jsonl") if row["stage"] == stage]
    return {(row["task"], row["index"]): row["success"] for row in played}


def change(before: Outcomes, after: Outcomes) -> tuple[float, str]:
    """In points, and in words with its paired 95% interval."""
    assert before.keys() == after.keys()
    won, lost = sum(after[each] > before[each] for each in before), sum(after[each] < before[each] for each in before)
    found = paired_difference(won, lost, len(before))
    low, high = found.ci95
    return 100 * found.difference, f"{100 * found.difference:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"


def percent(played: Outcomes) -> str:
    return f"{100 * fmean(played.values()):.1f}"


def lag(folder: Path, seeds: Sequence[int]) -> bool:
    """One run for each seed is ended at each budget and then resumed, which equals a run that never stopped."""

    def tested(name: str, policy: str) -> Outcomes:
        run("eval", folder / name, *_LAG, _LAG_EPISODES, "eval.videos=0", policy)
        return outcomes(folder / name)

    base, points, table = tested("base", _BASE), [], []
    for seed in seeds:
        place, changes = folder / f"seed{seed}", []
        for budget in _BUDGETS:
            if not (kept := folder / f"seed{seed}-{budget}").exists():
                fresh = "algo=residual", _BASE, *_LAG, *_QUIET, "eval.episodes=1", f"seed={seed}"
                settings = ("run.resume=true",) if place.exists() else fresh
                vla_rl.train(*settings, f"algo.max_actions={budget}", f"run.dir={place}")
                shutil.copytree(place, kept, ignore=shutil.ignore_patterns("replay", "checkpoints"))
            if json.loads((kept / "summary.json").read_text())["kept_start"]:  # it takes the base's very actions
                changes.append((0.0, "the base"))
            else:
                changes.append(change(base, tested(f"{kept.name}-test", f"policy.path={kept / 'policy'}")))
        points.append([each for each, _ in changes])
        table.append(f"| {seed} | {' | '.join(text for _, text in changes)} |")
    print(f"The base solves {percent(base)}% of {len(base)} test episodes. Changes from it, in points:")
    print(f"| Seed | {' | '.join(f'{budget:,} actions' for budget in _BUDGETS)} |\n|---|---|---|---|", *table, sep="\n")
    print(f"| Mean | {' | '.join(f'{mean:+.1f}' for mean in np.mean(points, axis=0))} |", flush=True)
    return bool(np.min(points) >= -3 and np.mean(points, axis=0)[-1] > 0)


def camera(folder: Path, seeds: Sequence[int]) -> bool:
    met, table = True, []
    for name, knock in _KNOCKS.items():
        arm = *_ARM, f"robot.scene.camera_offsets={{wrist:[0,0,0,{knock}]}}", "eval.videos=0"
        run("deploy", folder / f"{name}-base", *arm, _ARM_EPISODES, _BASE)
        base = outcomes(folder / f"{name}-base")
        for seed in seeds if name == "sideways" else seeds[:1]:
            place, test = folder / f"{name}-{seed}", folder / f"{name}-{seed}-test"
            run("train", place, "algo=recalibrate", *arm, _BASE, "eval.episodes=1", f"seed={seed}")
            run("deploy", test, *arm, _ARM_EPISODES, f"policy.path={place / 'policy'}")
            metrics, after = rows(place / "metrics.jsonl"), outcomes(test)
            (points, text), minutes = change(base, after), sum(row["robot_minutes"] for row in metrics)
            table.append(f"| {name} | {seed} | {percent(base)} | {percent(after)} | {text} | {minutes:.1f} |")
            met &= name != "sideways" or (points >= 20 and minutes <= _ARM_MINUTES)
    print("| Knock | Seed | Before, % | After, % | Change, points | Robot minutes, with resets |")
    print("|---" * 6 + "|", *table, sep="\n", flush=True)
    return met


def rescue(folder: Path, seeds: Sequence[int]) -> bool:
    shown, met, table = folder / "demonstrations", True, []
    if not shown.exists():
        vla_rl.collect("recipe=rlpd_reach", "sim.workers=0", f"data.path={shown}")
    for seed in seeds:
        for name, settings in _LEARNERS.items():
            place, data = folder / f"{name}-{seed}", [f"data.path={shown}"] if name == "rlpd" else []
            run("train", place, *settings.split(), *_RESCUED, *_QUIET, *data, f"seed={seed}")
            before, after, metrics = outcomes(place, "before"), outcomes(place, "after"), rows(place / "metrics.jsonl")
            (points, text), fifth = change(before, after), max(len(metrics) // 5, 1)
            curves = [
                " to ".join(
                    f"{100 * fmean(row.get(key, 0) for row in part):.0f}"
                    for part in (metrics[:fifth], metrics[-fifth:])
                )
                for key in ("success", "assisted_success")
            ]
            table.append(f"| {name} | {seed} | {percent(before)} | {percent(after)} | {text} | {' | '.join(curves)} |")
            met &= points >= 0
    print("| Run | Seed | Before, % | After, % | Change, points | Unaided in training, % | Assisted in training, % |")
    print("|---" * 7 + "|", *table, sep="\n", flush=True)
    return met


def main() -> None:
    parts = {"lag": lag, "camera": camera, "rescue": rescue}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    options = parser.parse_args()
    met = [parts[name](options.folder.resolve() / name, options.seeds) for name in options.parts]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()

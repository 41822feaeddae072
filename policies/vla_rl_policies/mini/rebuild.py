"""Rebuild the few-shot bases from nothing: `python -m vla_rl_policies.mini.rebuild FOLDER`."""

import argparse
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import vla_rl
from vla_rl.config.settings import load_settings
from vla_rl.contracts import SimConfig
from vla_rl.policy import TRAINED_IN
from vla_rl.runs.progress import Display
from vla_rl.storage import replacing
from vla_rl_policies.mini.heads import HEADS, new_policy, with_new_head
from vla_rl_policies.mini.perception import Glimpses, gather, position_errors, pretrain
from vla_rl_policies.mini.policy import MiniPolicy

_HELD_OUT_FRAMES = 2_000
_SPECIALIST_DEMONSTRATIONS = 5  # per task
_PERCEPTION_STEPS, _HEAD_STEPS = 8_000, 3_000


@dataclass(frozen=True)
class Course:
    """What the bases of one simulator learn from."""

    arguments: tuple[str, ...]
    frames: Mapping[str, int]  # labelled ones, by suite
    kinds: Mapping[str, str]  # the head of each base, by the base's name
    horizon: int = 4
    hold: int = 1  # see `gather`
    specialists: tuple[str, ...] = ()  # suites for each of which the flow base is fine-tuned


_LIBERO = Course(("recipe=libero_mini", "sim.tasks=null"), {"libero_object": 30_000}, {"libero_mini": "mini"}, 8, 3)
COURSES = {
    "tabletop": Course(
        (),
        {"reach": 6_000, "pick_place": 50_000, "stack": 20_000, "insert": 14_000},
        {kind: kind for kind in HEADS},
        specialists=("insert",),
    ),
    "randomised": Course(("sim.randomise=true",), {"pick_place": 120_000}, {"mini_randomised": "mini"}),
    "libero": _LIBERO,
    "libero_blind": replace(
        _LIBERO, arguments=(*_LIBERO.arguments, "sim.renderer=none"), kinds={"libero_blind": "mini"}
    ),
}


@dataclass
class _Sim:
    sim: SimConfig


def teach_perception(course: Course, scale: float, display: Display) -> MiniPolicy:
    """A policy that sees and cannot yet act."""
    rng = np.random.default_rng(0)
    specs, data = [], []
    held_out: dict[str, list[Glimpses]] = {}
    for suite, frames in course.frames.items():
        display.say(f"Gathering labelled frames of {suite}.")
        with load_settings(_Sim, [*course.arguments, f"sim.suite={suite}"]).sim.open() as env:
            data += gather(env, round(scale * frames), "train", rng, course.hold)
            held_out[suite] = gather(env, round(scale * _HELD_OUT_FRAMES), "val", rng, course.hold)
            specs.append(env.spec)
    policy, steps = new_policy(specs, course.horizon), round(scale * _PERCEPTION_STEPS)
    policy.fit_state_statistics(part.observation for part in data)
    display.say(f"Teaching the backbone where the named objects are, in {steps} steps.")
    with display.bar("Perception", steps) as show:
        pretrain(policy, data, steps, rng, lambda step, loss: show(step + 1, f"loss {loss:.3f}"))
    for suite, part in held_out.items():
        thing, goal = 1000 * np.median(position_errors(policy, part), axis=0)
        display.say(f"{suite}: median error on val layouts {thing:.1f} mm for the object, {goal:.1f} mm for its goal")
    return policy


def teach_heads(course: Course, seeing: MiniPolicy, folder: Path, work: Path, scale: float) -> None:
    """Every head learns from the same single demonstration of each task."""
    for suite in course.frames:
        vla_rl.collect(*course.arguments, f"sim.suite={suite}", f"data.path={work / suite}", "data.episodes_per_task=1")
    data = f"data.path={[str(work / suite) for suite in course.frames]}"
    for name, kind in course.kinds.items():
        untrained = work / f"{name}-untrained"
        (seeing if kind == seeing.kind else with_new_head(seeing, kind)).save(untrained)
        _fine_tune(untrained, data, folder / name, work, scale)


def teach_specialist(suite: str, folder: Path, work: Path, scale: float) -> None:
    data = f"data.path={work / f'more-{suite}'}"
    vla_rl.collect(f"sim.suite={suite}", data, f"data.episodes_per_task={_SPECIALIST_DEMONSTRATIONS}")
    _fine_tune(folder / "mini", data, folder / f"mini_{suite}", work, scale)


def _fine_tune(start: Path, data: str, base: Path, work: Path, scale: float) -> None:
    steps = f"sft.steps={round(scale * _HEAD_STEPS)}"
    summary = vla_rl.sft(f"policy.path={start}", data, steps, f"run.dir={work / base.name}", "device=cpu")
    with replacing(base) as aside:
        shutil.copytree(summary.dir / "policy", aside, ignore=shutil.ignore_patterns(TRAINED_IN))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for each base's checkpoint: new, or an earlier rebuild's")
    parser.add_argument("--sim", choices=COURSES, default="tabletop", help="libero_blind has no cameras: a baseline")
    parser.add_argument("--scale", type=float, default=1.0, help="of the frames and the training steps")
    parser.add_argument("--work", type=Path, help="a new folder in which to keep the stages")
    options = parser.parse_args()
    bases = {name for course in COURSES.values() for name in course.kinds}
    bases |= {f"mini_{suite}" for course in COURSES.values() for suite in course.specialists}
    if options.folder.exists() and {path.name for path in options.folder.iterdir()} - bases:
        parser.error(f"{options.folder} holds other files than mini checkpoints. Choose another folder.")
    if options.scale < 0.005 or (options.work and options.work.exists()):
        parser.error("--scale must be at least 0.005, and --work must not exist yet.")
    course = COURSES[options.sim]
    with tempfile.TemporaryDirectory() as scratch:
        seeing = teach_perception(course, options.scale, Display())
        folder, work = options.folder.resolve(), options.work or Path(scratch)
        teach_heads(course, seeing, folder, work, options.scale)
        for suite in course.specialists:
            teach_specialist(suite, folder, work, options.scale)
    print(f"Wrote {options.folder}")


if __name__ == "__main__":
    main()

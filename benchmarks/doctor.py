"""Which planted faults `vla-rl doctor` names, and whether it raises an alarm on healthy set-ups.

python -m benchmarks.doctor FOLDER [--parts healthy checkpoints ...]

It prints one Markdown row for each case, and exits with status 1 if any is not as it should be.
"""

import argparse
import contextlib
import re
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import vla_rl
from tests.doctor.plants import CHECKPOINTS, DATASETS, as_foreign, faulty_checkpoint, faulty_dataset
from vla_rl.diagnosis.findings import Diagnosis

_TABLETOP = ("sim.workers=0", "sim.slots=32", "algo.episodes=8")
_LIBERO = ("recipe=libero_mini", "sim.workers=0", "sim.slots=4", "sim.tasks=3", "algo.episodes=2", "doctor.episodes=4")
_ON_LIBERO = ("rotated frames", "mirrored frames", "swapped cameras", "BGR", "inverted gripper")


@dataclass(frozen=True)
class Case:
    name: str
    arguments: tuple[str, ...]
    faults: Collection[str] = ()  # the checks that should fail
    may_not_know: bool = False  # whether they may say instead that they cannot tell


def _collected(folder: Path, suite: str) -> Path:
    return vla_rl.collect("sim.workers=0", f"sim.suite={suite}", f"data.path={folder}", "data.episodes_per_task=2")


def healthy(work: Path) -> Iterator[Case]:
    for suite in ("pick_place", "reach", "stack", "insert"):
        yield Case(f"mini on {suite}", (*_TABLETOP, f"sim.suite={suite}"))
    for kind in ("mini_diffusion", "mini_token"):
        yield Case(kind, (*_TABLETOP, f"policy={kind}"))
    yield Case("mini_insert, residual", (*_TABLETOP, "recipe=residual_insert"))
    yield Case("mini, GRPO", (*_TABLETOP, "recipe=mini_grpo"))
    yield Case("mini, all randomised", (*_TABLETOP, "sim.randomise=true"))
    yield Case("mini, no expert", (*_TABLETOP, "doctor.expert=false"))
    for suite in ("pick_place", "reach", "insert"):
        scene = (*_TABLETOP, f"sim.suite={suite}")
        yield Case(f"mini with a {suite} dataset", (*scene, f"data.path={_collected(work / suite, suite)}"))
    yield Case("mini with a foreign dataset", (*_TABLETOP, *as_foreign(work / "pick_place", work / "foreign")))


def checkpoints(work: Path) -> Iterator[Case]:
    for number, (fault, (_, checks)) in enumerate(CHECKPOINTS.items()):
        arguments = (*_TABLETOP, f"policy.path={faulty_checkpoint(fault, work / str(number))}")
        yield Case(f"{fault}, with the expert", arguments, checks)
        yield Case(f"{fault}, no demonstrations", (*arguments, "doctor.expert=false"), checks, may_not_know=True)


def datasets(work: Path) -> Iterator[Case]:
    source = _collected(work / "source", "pick_place")
    for number, (fault, (_, check)) in enumerate(DATASETS.items()):
        foreign = as_foreign(faulty_dataset(fault, source, work / f"{number}-own"), work / str(number))
        yield Case(f"{fault}, start states unknown", (*_TABLETOP, *foreign, "doctor.expert=false"), [check])


def learnt(work: Path) -> Iterator[Case]:
    """The fault is in no statistic: `sft` has put it into the weights."""
    source = _collected(work / "source", "pick_place")
    for number, (fault, check) in enumerate(
        {"inverted gripper": "gripper", "absolute for delta": "action mode"}.items()
    ):
        data = faulty_dataset(fault, source, work / f"data-{number}")
        taught = vla_rl.sft(f"data.path={data}", "sft.steps=600", f"run.dir={work / str(number)}").dir / "policy"
        yield Case(f"{fault}, learnt from a dataset", (*_TABLETOP, f"policy.path={taught}"), [check])


def libero(work: Path) -> Iterator[Case]:
    yield Case("healthy mini", _LIBERO)
    for number, fault in enumerate(_ON_LIBERO):
        path = faulty_checkpoint(fault, work / str(number), "libero_mini")  # this base hardly uses colour
        yield Case(fault, (*_LIBERO, f"policy.path={path}"), CHECKPOINTS[fault][1], may_not_know=fault == "BGR")


def pi0(work: Path) -> Iterator[Case]:
    small = (*_TABLETOP, "sim.suite=reach")
    data = _collected(work / "data", "reach")
    taught = vla_rl.sft("policy=pi0_tiny", f"data.path={data}", "sft.steps=20", f"run.dir={work / 'sft'}").dir
    exported = vla_rl.export(f"policy.path={taught / 'policy'}", f"run.dir={work / 'exported'}")
    yield Case("healthy pi0_tiny", (*small, "policy=pi0_tiny"))
    yield Case("healthy export", (*small, f"policy.path={exported}"))
    yield Case("healthy export with its dataset", (*small, f"policy.path={exported}", f"data.path={data}"))


PARTS = {part.__name__: part for part in (healthy, checkpoints, datasets, learnt, libero, pi0)}


def judge(case: Case, diagnosis: Diagnosis) -> tuple[str, bool]:
    """What was said, and whether that is right: the planted faults and no others. A healthy case has no warning."""
    said = {
        status: {each.check for each in diagnosis.findings if each.status == status}
        for status in ("fault", "warning", "unknown")
    }
    text = "; ".join(f"{status}: {', '.join(sorted(said[status]))}" for status in ("fault", "warning") if said[status])
    if not case.faults:
        return text or "no alarm", not text
    if case.may_not_know and not said["fault"]:
        admits = any("without demonstrations" in each.text for each in diagnosis.findings)
        admits |= set(case.faults) <= said["unknown"] | said["warning"]
        return "; ".join(filter(None, ["cannot tell" * admits, text])), admits
    return text or "no alarm", said["fault"] == set(case.faults)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new one. Each case's output goes to its part's log")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--cases", default="", help="a regular expression for their names")
    options, verdicts = parser.parse_args(), []
    print("| Part | Case | `doctor` says | Right |\n|---|---|---|---|")
    for part in options.parts:
        (work := options.folder / part).mkdir(parents=True)
        with (work / "log").open("w") as log, contextlib.redirect_stdout(log):
            for case in (each for each in PARTS[part](work) if re.search(options.cases, each.name)):
                print(f"\n== {case.name}")
                text, right = judge(case, vla_rl.doctor(*case.arguments, f"run.dir={work / 'out'}"))
                verdicts.append(right)
                print(
                    f"| {part} | {case.name} | {text} | {'yes' if right else 'NO'} |", file=sys.__stdout__, flush=True
                )
    print(f"\n{sum(verdicts)} of {len(verdicts)} are right.")
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()

"""How soon the virtual Franka stops on each fault, at the default limits.

python -m benchmarks.robot_faults laws  # faults, contacts and a load under each controller, on a simulated clock
python -m benchmarks.robot_faults processes runs/faults  # parts of a deployment over ROS 1 fail, in real time
"""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tests.robot.lab import MOVING, Lab
from tests.robot.safety.station import FAULTS, LAWS, pressing, sinking, stopping
from vla_rl.algorithms import ResidualConfig
from vla_rl.data.config import DataConfig
from vla_rl.data.reading import read_demonstrations
from vla_rl_robot.safety import Reason, SafetyConfig

_LIMITS, _APPROACH_M = SafetyConfig(), 0.01
_COMMAND_S, _LEFT_N, _LUNGE_M, _SINKING_M = 0.2, 5.0, 0.005, 0.01  # the targets
_TOOL_S = 1.0  # for the tool to rest, which the controller decides: SERL's filters each target over 0.2 s
_DIRECTIONS = [tuple(sign * axis) for axis in np.eye(3) for sign in (1, -1)]
_CONDITIONS = {"plain": (), "100 ms of delay": ("robot.scene.delay_s=0.1",), "0.3 kg": ("robot.scene.payload_kg=0.3",)}
_POLICY, _LEARNER = _LIMITS.policy_timeout, ResidualConfig().learner_timeout_s
_FAULTS: dict[str, tuple[Callable[[Lab], object], float]] = {  # each with its deadline
    "server killed": (lambda lab: lab.server.kill(), _POLICY),
    "server frozen": (lambda lab: lab.server.suspend(), _POLICY),
    "cable to the server pulled": (lambda lab: setattr(lab.cable, "pulled", True), _POLICY),
    "cameras killed": (lambda lab: lab.cameras.kill(), _LIMITS.frame_timeout),
    "cameras frozen": (lambda lab: lab.cameras.suspend(), _LIMITS.frame_timeout),
    "state silent": (lambda lab: lab.arm.ask("fail", "state"), _LIMITS.state_timeout),
    "arm's node killed": (lambda lab: lab.node.kill(), _LIMITS.state_timeout),
    "learner killed": (lambda lab: lab.child("learner").kill(), 0.0),
    "learner frozen": (lambda lab: lab.child("learner").suspend(), _LEARNER),
    "command killed": (lambda lab: lab.command.kill(), 0.0),
    "command frozen": (lambda lab: lab.command.suspend(), _POLICY),
    "stop": (lambda lab: lab.arm.ask("say", "stop"), 0.0),
    "bridge killed": (lambda lab: lab.child("bridge").kill(), 0.0),
}


def laws() -> bool:
    """Each cell is the worst of six directions."""
    met = True
    for condition, settings in _CONDITIONS.items():
        print(f"\n{condition}: tool at rest, ms / travel, mm / back, mm\n")
        print(f"| Fault | Deadline, ms | Command at rest, ms | {' | '.join(LAWS)} |\n" + "|---" * 7 + "|")
        for fault, strike in FAULTS.items():
            cells, command_s = [], 0.0
            for law in LAWS:
                runs = [stopping(law, fault, *settings, direction=each) for each in _DIRECTIONS]
                tool_s, travel, back = np.max([(run.tool_s, run.travel, run.back) for run in runs], axis=0)
                command_s = max(command_s, *(run.command_s for run in runs))
                met &= all(run.reason is strike.reason for run in runs)
                met &= command_s <= _COMMAND_S and back < strike.back
                cells.append(f"{1e3 * tool_s:.0f} / {1e3 * travel:.0f} / {1e3 * back:.1f}")
            print(
                f"| {fault} | {1e3 * strike.deadline:.0f} | {1e3 * command_s:.0f} | {' | '.join(cells)} |", flush=True
            )
    return met


def contacts() -> bool:
    """A contact that ends in a reflex is counted apart: the arm then obeys no command."""
    met = True
    print("\nMost force, N / a second after the end, N / motion when the wall goes, mm\n")
    print(f"| Condition | Speed, m/s | {' | '.join(LAWS)} |\n" + "|---" * 6 + "|")
    for condition, settings in _CONDITIONS.items():
        for speed in (0.015, _LIMITS.translation_speed):
            cells = []
            for law in LAWS:
                runs = [pressing(law, speed, *settings, direction=each) for each in _DIRECTIONS]
                held = [(run.most, run.left, run.lunge) for run in runs if run.reason is not Reason.REFLEX]
                stuck = [run.left for run in runs if run.reason is Reason.REFLEX]
                parts = [f"reflex in {len(stuck)} of {len(runs)}, which leaves {max(stuck):.0f} N"] if stuck else []
                if held:
                    most, left, lunge = np.max(held, axis=0)
                    met &= left < _LEFT_N and lunge < _LUNGE_M
                    parts.insert(0, f"{most:.0f} / {left:.1f} / {1e3 * lunge:.1f}")
                cells.append("; ".join(parts))
            print(f"| {condition} | {speed} | {' | '.join(cells)} |", flush=True)
    return met


def loads() -> bool:
    met = True
    print("\nBelow the start after 30 s of near-zero actions with 0.3 kg, mm / at most, mm\n")
    print(f"| The load | Pace | {' | '.join(LAWS)} |\n" + "|---" * 6 + "|")
    for picked_up, load in ((False, "was there at arming"), (True, "comes as the episode begins")):
        for pace, settings in (("default", ()), ("clock", ("robot.pace.mode=clock",))):
            runs = [sinking(law, *settings, picked_up=picked_up) for law in LAWS]
            met &= pace == "clock" or max(at_last for at_last, _ in runs) < _SINKING_M
            cells = [f"{1e3 * at_last:.1f} / {1e3 * at_most:.1f}" for at_last, at_most in runs]
            print(f"| {load} | {pace} | {' | '.join(cells)} |", flush=True)
    return met


def processes(folder: Path, names: list[str]) -> bool:
    met = True
    print("| Fault | Deadline, ms | At rest, ms | Speed before, m/s | Travel, mm | Back, mm | Episodes kept |")
    print("|---" * 7 + "|")
    for name in names:
        fault, deadline = _FAULTS[name]
        with Lab(folder / name) as lab:
            lab.begin(*(("train", "eval.episodes=1") if "learner" in name else ("deploy",)), *lab.serve())
            if "learner" in name:
                lab.track(10.0)  # it has started by then
            before = np.median(lab.speeds(0.5)[1])
            fault(lab)
            began = time.monotonic()
            times, places = lab.track(deadline + 2.0)
            lab.interrupt()
        if "server" in name:  # its silence can only begin with a request
            deadline += next((each - began for each in lab.cable.asked if each > began), 0.0)
        speeds = np.linalg.norm(places[4:] - places[:-4], axis=1) / (times[4:] - times[:-4])
        rest = times[2:-2][speeds > MOVING].max(initial=began) - began
        travel, back = np.linalg.norm(places - places[0], axis=1).max(), _overshoot(places)
        recorded = read_demonstrations(DataConfig(str(lab.run_dir), split="all"))
        kept = sum(bool(each.success) for each in recorded.episodes)
        met &= kept == 2 and (travel <= _LIMITS.translation_lead if "bridge" in name else rest <= deadline + _TOOL_S)
        print(
            f"| {name} | {1e3 * deadline:.0f} | {1e3 * rest:.0f} | {before:.2f} | {1e3 * travel:.0f} "
            f"| {1e3 * back:.1f} | {kept} of 2 |",
            flush=True,
        )
    return met


def _overshoot(places: np.ndarray) -> float:
    """How far a path `[N, 3]` went beyond its end, in the direction from which it came there."""
    offsets = places - places[-1]
    distances = np.linalg.norm(offsets, axis=1)
    first = np.flatnonzero(distances > _APPROACH_M).max(initial=0)
    return float((offsets[first:] @ -offsets[first]).max() / distances[first])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("laws")
    real_time = parts.add_parser("processes")
    real_time.add_argument("folder", type=Path)
    real_time.add_argument("faults", nargs="*", default=list(_FAULTS))
    options = parser.parse_args()
    met = [laws(), contacts(), loads()] if options.part == "laws" else [processes(options.folder, options.faults)]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()

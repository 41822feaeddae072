"""How soon the virtual Franka stops when a part of a deployment over ROS 1 fails, at the default limits.

python -m benchmarks.robot_faults runs/faults
"""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tests.robot.lab import MOVING, Lab
from vla_rl.algorithms import ResidualConfig
from vla_rl.data.config import DataConfig
from vla_rl.data.reading import read_demonstrations
from vla_rl_robot.safety import SafetyConfig

_LIMITS, _ALLOWED_S, _NEAR_M = SafetyConfig(), 0.2, 0.002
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("faults", nargs="*", default=list(_FAULTS))
    options, met = parser.parse_args(), True
    print(
        "| Fault | Deadline, ms | Within 2 mm, ms | At rest, ms | Speed before, m/s | Travel, mm | Episodes kept "
        "| Next request, ms |\n" + "|---" * 8 + "|"
    )
    for name in options.faults:
        fault, deadline = _FAULTS[name]
        with Lab(options.folder / name) as lab:
            lab.begin(*(("train", "eval.episodes=1") if "learner" in name else ("deploy",)), *lab.serve())
            if "learner" in name:
                lab.track(10.0)  # it has started by then
            before = np.median(lab.speeds(0.5)[1])
            fault(lab)
            began = time.monotonic()
            times, places = lab.track(deadline + 1.5)
            lab.interrupt()
        speeds = np.linalg.norm(places[2:] - places[:-2], axis=1) / (times[2:] - times[:-2])
        rest, travel = (
            times[1:-1][speeds > MOVING].max(initial=began) - began,
            np.linalg.norm(places - places[0], axis=1).max(),
        )
        near = times[np.linalg.norm(places - places[-1], axis=1) > _NEAR_M].max(initial=began) - began
        kept = sum(
            bool(each.success) for each in read_demonstrations(DataConfig(str(lab.run_dir / "recorded"))).episodes
        )
        # A server's silence can only begin with a request.
        asked = [f"{1e3 * (each - began):.0f}" for each in lab.cable.asked if each > began and "server" in name]
        met &= kept == 2 and (travel <= _LIMITS.translation_lead if "bridge" in name else rest <= deadline + _ALLOWED_S)
        print(
            f"| {name} | {1e3 * deadline:.0f} | {1e3 * near:.0f} | {1e3 * rest:.0f} "
            f"| {before:.2f} | {1e3 * travel:.0f} | {kept} of 2 | {''.join(asked[:1])} |",
            flush=True,
        )
    sys.exit(not met)


if __name__ == "__main__":
    main()

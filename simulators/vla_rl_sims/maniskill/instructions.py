"""The instructions of ManiSkill's tasks. Its built-in tasks have none, so those with no download are listed here."""

from collections.abc import Sequence
from typing import Any

from vla_rl.contracts import InputError

INSTRUCTIONS = {
    "LiftPegUpright-v1": "stand the peg upright on the table",
    "PegInsertionSide-v1": "insert the orange end of the peg into the hole in the box",
    "PickCube-v1": "pick up the red cube and hold it at the goal",
    "PickCubeSO100-v1": "pick up the red cube and hold it at the goal",
    "PlaceSphere-v1": "put the blue ball in the bin",
    "PlugCharger-v1": "plug the charger into the socket",
    "PokeCube-v1": "poke the red cube onto the target with the peg",
    "PullCube-v1": "pull the blue cube onto the target",
    "PullCubeTool-v1": "pull the blue cube closer with the hook",
    "PushCube-v1": "push the blue cube onto the target",
    "PushT-v1": "push the red T onto the grey T",
    "RollBall-v1": "roll the blue ball to the target",
    "StackCube-v1": "stack the red cube on the green cube",
    "StackPyramid-v1": "put the red cube next to the green cube and stack the blue cube on both",
}


def task_instructions(env: Any, slots: Sequence[int]) -> list[str]:
    """Return the task's own instruction in each of `slots`, or an empty list if it has none."""
    given = env.get_language_instruction() if hasattr(env, "get_language_instruction") else None
    return [] if given is None else [given if isinstance(given, str) else str(given[slot]) for slot in slots]


def require_instruction(env: Any, expected: str, slots: Sequence[int]) -> None:
    """Refuse a task whose own instruction in any of `slots` is not `expected`."""
    for found in task_instructions(env, slots):
        if found != expected:
            raise InputError(
                f"The task's get_language_instruction() changed from {expected!r} to {found!r}, but a run has one "
                "instruction. Fix it with sim.kwargs, or set sim.instruction to words that are true of every episode."
            )

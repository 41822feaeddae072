"""What to do in each stock task that needs no download. ManiSkill gives these tasks no words of their own."""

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


def own_words(env: Any, slots: Sequence[int]) -> list[str]:
    """What the task says in each of these slots. Empty if it says nothing."""
    said = env.get_language_instruction() if hasattr(env, "get_language_instruction") else None
    return [] if said is None else [said if isinstance(said, str) else str(said[slot]) for slot in slots]


def refuse_other_words(env: Any, expected: str, slots: Sequence[int]) -> None:
    for words in own_words(env, slots):
        if words != expected:
            raise InputError(
                f"The task's get_language_instruction() changed from {expected!r} to {words!r}, but a run has one "
                "instruction. Fix it with sim.kwargs, or set sim.instruction to words that are true of every episode."
            )

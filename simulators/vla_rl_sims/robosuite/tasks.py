"""The tasks, by the names that robomimic gave them."""

from vla_rl.contracts import SPLITS, Episode, Task, unknown

SUITE = "robosuite"
STEP_LIMIT = 400

TASKS = (
    Task(0, "Lift", "lift the cube", STEP_LIMIT),
    Task(1, "Can", "put the can in its bin", STEP_LIMIT),
    Task(2, "Square", "put the square nut on the square peg", STEP_LIMIT),
)
ENVIRONMENTS = ("Lift", "PickPlaceCan", "NutAssemblySquare")
"""robosuite's class for each task."""


def start_seed(episode: Episode) -> tuple[int, int]:
    """The episode's 64 bits, in the 32-bit words that NumPy's global generator takes."""
    if episode.split not in SPLITS:
        raise unknown("split", episode.split, SPLITS)
    return divmod(episode.start_seed, 2**32)

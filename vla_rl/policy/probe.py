"""Made-up observations, for trying a policy without its simulator."""

import numpy as np

from vla_rl.contracts import EnvSpec, Observation


def probe_observation(spec: EnvSpec, count: int, history: int = 1) -> Observation:
    """Always the same: noise in the frames, small numbers in the state, and the tasks' instructions in turn."""
    rng = np.random.default_rng(0)

    def moment(earlier: tuple[Observation, ...] = ()) -> Observation:
        state = {name: 0.05 * rng.standard_normal((count, size), np.float32) for name, size in spec.state.items()}
        if "eef_quat" in state:  # pointing down
            quat = state["eef_quat"] + np.array([1, 0, 0, 0], np.float32)
            state["eef_quat"] = quat / np.linalg.norm(quat, axis=1, keepdims=True)
        images = {
            role: rng.integers(256, size=(count, *size, 3), dtype=np.uint8) for role, size in spec.cameras.items()
        }
        instructions = tuple(spec.tasks[row % len(spec.tasks)].instruction for row in range(count))
        return Observation(images, state, instructions, earlier)

    return moment(tuple(moment() for _ in range(history - 1)))

"""Check a policy's inputs: make up observations, and find states unlike those that it was trained on."""

from collections.abc import Iterator

import numpy as np
import torch

from vla_rl.contracts import AXIS_ANGLE, EnvSpec, Observation
from vla_rl.policy.base import Model, Policy

_FAR = 5.0  # normalised units, in which the training data lies within about ±1 (bounds) or ±3 (deviations)


def probe_observation(spec: EnvSpec, count: int, history: int = 1) -> Observation:
    """Return a fixed observation of `count` rows: noisy frames, a small state, and the instructions in turn."""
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


def far_from_statistics(model: Model, observation: Observation) -> Iterator[tuple[str, str]]:
    """Yield the name of each state coordinate that is far outside the policy's statistics, and a clause on it."""
    for policy in model.modules():
        if not isinstance(policy, Policy) or not policy.conventions.state:
            continue
        state = policy.conventions.state_vector(observation)
        if (normalised := policy.normalise_state(torch.from_numpy(state))) is None:
            continue
        fields = policy.conventions.state
        sizes = {name: 3 if name == AXIS_ANGLE else observation.state[name].shape[1] for name in fields}
        names = [f"{name}[{index}]" for name, size in sizes.items() for index in range(size)]
        for row, column in (normalised.abs() > _FAR).nonzero().tolist():
            clause = (
                f"{names[column]} is {state[row, column]:.3g}, which the policy's statistics normalise to "
                f"{normalised[row, column]:.3g}, where training data stays within about ±3"
            )
            yield names[column], clause


def state_caveats(model: Model, observation: Observation) -> list[str]:
    """Return warnings for a robot's operator: the state is unlike the policy's, or may be in another frame."""
    caveats = [
        f"The robot's {clause}. Check the reset pose, robot.state_frame and the policy's conventions."
        for _, clause in far_from_statistics(model, observation)
    ]
    readers = [each for each in model.modules() if isinstance(each, Model) and "eef_pos" in each.conventions.state]
    if readers and model.conventions.state_frame is None:
        caveats.append(
            f"{model.label} does not say in which frame it knows the tool's position, so robot.state_frame is not "
            "checked. State it as `state_frame` in policy.conventions=FILE."
        )
    return caveats

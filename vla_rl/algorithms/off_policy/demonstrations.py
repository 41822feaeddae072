"""Demonstrations as episodes for replay."""

from dataclasses import replace

import numpy as np
import torch

from vla_rl.algorithms.off_policy.agent import OffPolicyAgent
from vla_rl.algorithms.off_policy.experience import Experience
from vla_rl.contracts import EnvSpec, InputError
from vla_rl.contracts.conventions import AXIS_ANGLE, RESCALE_ADVICE, action_for, scaling_in_doubt
from vla_rl.data.config import DataConfig
from vla_rl.data.demonstration import Demonstration
from vla_rl.data.reading import read_demonstrations
from vla_rl.policy import Memory
from vla_rl.policy.base import Model
from vla_rl.policy.batch import concatenate
from vla_rl.policy.known import with_known


def usable_demonstrations(
    data: DataConfig, spec: EnvSpec, agent: OffPolicyAgent
) -> tuple[list[Demonstration], list[str]]:
    """Those of the tasks in `spec`, and what the user should know. Refuses data of another robot."""
    found, where = read_demonstrations(data), f"The demonstrations in {', '.join(map(str, data.paths))}"
    if scaling_in_doubt(found.spec.action, spec):
        raise InputError(f"{where} do not say how their actions are meant. {RESCALE_ADVICE}")
    conversion = action_for(found.spec.action, spec.action).conversion(spec.action)
    described = found.spec if conversion is None else replace(found.spec, action=spec.action)
    if problems := _misfits(described, spec, agent):
        raise InputError(
            f"{where} do not fit {spec.choice}: {'; '.join(problems)}. Record them with these {spec.group}.* settings, "
            "or give data.conventions= if it is only their description that is wrong."
        )
    assert conversion is not None
    wanted = {task.instruction for task in spec.tasks}
    chosen = [each for each in found.episodes if each.unseen.instructions[0] in wanted]
    chosen = [each for each in chosen if each.success is not False or len(each) > 1 or each.after]
    if not chosen:
        raise InputError(
            f"{where} are of other tasks, such as '{found.spec.tasks[0].instruction}', and this run's are such as "
            f"'{spec.tasks[0].instruction}'. Choose the same sim.suite and sim.tasks, or other demonstrations."
        )
    notes = list(found.notes)
    if len(chosen) < len(found.episodes):
        notes.append(f"{len(found.episodes) - len(chosen)} demonstrations are of other tasks, and are left out.")
    if unsaid := sum(each.success is None for each in chosen):
        notes.append(f"{unsaid} demonstrations do not say how they ended, and count as successes.")
    chosen = [replace(each, actions=conversion(each.actions)) for each in chosen]
    if clipped := sum(not np.allclose(spec.action.clip(each.actions), each.actions, atol=1e-4) for each in chosen):
        notes.append(f"{clipped} demonstrations have actions beyond the range of {spec.choice}, which are clipped.")
    return chosen, notes


def _misfits(theirs: EnvSpec, ours: EnvSpec, agent: OffPolicyAgent) -> list[str]:
    problems = [
        f"action {name} is {stored} there and {here} here"
        for name, (stored, here) in theirs.action.differences(ours.action).items()
    ]
    frame = with_known(theirs).state_frame
    if {frame, ours.state_frame} == {"base", "world"} and "eef_pos" in theirs.state:
        problems.append(f"the tool's position is in the {frame} frame there and the {ours.state_frame} frame here")
    for part in (each for each in agent.modules() if isinstance(each, Model)):
        for name in ("eef_quat" if each == AXIS_ANGLE else each for each in part.conventions.state):
            if (found := theirs.state.get(name, "missing")) != ours.state[name]:
                problems.append(f"the state field '{name}' is {found} there and {ours.state[name]} here")
        for role in part.conventions.cameras:
            if (size := theirs.cameras.get(role)) is None:
                problems.append(f"the camera '{role}' is missing there")
            elif size != ours.cameras[role] and not isinstance(part, OffPolicyAgent):  # which resizes its frames
                hint = f"{ours.group}.image_size={size[0]} would match"
                problems.append(f"the camera '{role}' is {size} there and {ours.cameras[role]} here ({hint})")
    return list(dict.fromkeys(problems))


def as_experience(demonstration: Demonstration, agent: OffPolicyAgent, seed: int) -> Experience:
    """The agent watches it, so that a residual's base says what it would have done.

    Only a robot's recording has an observation after the last action. A success can do without; a failure is then
    cut short before that action.
    """
    memory, success = Memory(np.random.default_rng(seed)), demonstration.success is not False
    percepts = [agent.look(each, [memory]).percept for each in demonstration.with_history(agent.history, to_end=True)]
    seen = concatenate([*percepts, percepts[-1]] if success and demonstration.after is None else percepts)
    actions = agent.conventions.action.clip(torch.tensor(demonstration.actions[: len(seen) - 1], dtype=torch.float32))
    flags = np.ones(len(demonstration), bool) if demonstration.intervened is None else demonstration.intervened
    by_person, choices = torch.tensor(flags[: len(actions)]), agent.chosen(actions, actions[:, None])
    return Experience(seen, choices, actions[:, None].clone(), by_person, len(actions), success, terminated=success)

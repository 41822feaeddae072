"""Demonstrations as episodes for replay, and the check that replay fits the machine."""

import math
import shutil
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from vla_rl.algorithms.base import Setup
from vla_rl.algorithms.off_policy.agent import OffPolicyAgent
from vla_rl.algorithms.off_policy.config import OffPolicyConfig
from vla_rl.algorithms.off_policy.replay import Experience, ReplayBuffers
from vla_rl.contracts import AXIS_ANGLE, EnvSpec, InputError, Step, action_for, derive_seed, require
from vla_rl.contracts.conventions import RESCALE_ADVICE, scaling_in_doubt
from vla_rl.data.config import DataConfig
from vla_rl.data.demonstration import Demonstration
from vla_rl.data.reading import read_demonstrations
from vla_rl.policy import Memory, Model, concatenate
from vla_rl.policy.conventions import with_known_values
from vla_rl.policy.memory import GIB, total_memory
from vla_rl.rewards.base import RewardModel

_SHARE_OF_MEMORY = 0.6
_MIB = 2**20


def usable_demonstrations(
    data: DataConfig, spec: EnvSpec, agent: OffPolicyAgent
) -> tuple[list[Demonstration], list[str]]:
    """Return those of the tasks in `spec`, and notes for the user. Refuses data of another robot."""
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
    chosen = [each for each in found.episodes if each.low_dim.instructions[0] in wanted]
    chosen = [each for each in chosen if each.success is not False or len(each) > 1 or each.final_low_dim]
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
    frame = with_known_values(theirs).state_frame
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


def as_experience(
    demonstration: Demonstration, agent: OffPolicyAgent, seed: int, reward_model: RewardModel | None = None
) -> Experience:
    """Return `demonstration` as `agent` encodes it, with what a residual's base would have done in each step.

    Only a robot's recording has an observation after the last action. A success can do without; a failure is then
    cut short before that action.
    """
    memory, success = Memory(np.random.default_rng(seed)), demonstration.success is not False
    observations = [
        agent.observe(each, [memory]).encoded for each in demonstration.with_history(agent.history, include_final=True)
    ]
    seen = concatenate(
        [*observations, observations[-1]] if success and demonstration.final_low_dim is None else observations
    )
    actions = agent.conventions.action.clip(torch.tensor(demonstration.actions[: len(seen) - 1], dtype=torch.float32))
    flags = np.ones(len(demonstration), bool) if demonstration.intervened is None else demonstration.intervened
    by_person, choices = torch.tensor(flags[: len(actions)]), agent.as_choice(actions, actions[:, None])
    episode = Experience(seen, choices, actions[:, None].clone(), by_person, len(actions), success, terminated=success)
    if reward_model is None:
        return episode
    return replace(episode, rewards=_label(reward_model, demonstration, actions.numpy(), success))


def _label(model: RewardModel, demonstration: Demonstration, actions: np.ndarray, success: bool) -> Tensor:
    """Return the reward `[T]` of each of `actions`, as if they had just been played."""
    observations = demonstration.with_history(1, include_final=True)
    observation, rewards = next(observations), []
    progress = model.checked_progress(observation)
    for time, action in enumerate(actions, start=1):
        observation = next(observations, observation)  # a success may lack its last
        last = np.array([time == len(actions)])
        won = last & success
        step = Step(
            observation, won[:, None].astype(np.float32), action[None, None], np.ones(1, int), won, won, last & ~won
        )
        reward, progress = model.label(step, progress)
        rewards.append(float(reward[0]))
    return torch.tensor(rewards)


class DemoLoader:
    """Reads and checks the demonstrations, and writes nothing until `store`. `notes` are sentences to print."""

    def __init__(self, config: OffPolicyConfig, agent: OffPolicyAgent, setup: Setup, buffers: ReplayBuffers) -> None:
        self._config, self._agent, self._setup, self._buffers = config, agent, setup, buffers
        longest = math.ceil(max(task.max_steps for task in setup.spec.tasks) / agent.chunk) + 1
        require(
            config.replay_steps >= longest, "algo.replay_steps", config.replay_steps, f"at least {longest}: an episode"
        )
        self._waiting: list[Demonstration] = []
        self.notes: list[str] = []
        copied = buffers.demonstrated_rows()  # a resumed run has its own copy
        if copied is None and setup.data is not None:
            if not setup.sparse_reward and setup.reward_model is None:
                raise InputError(
                    "Demonstrations hold none of the simulator's rewards, so reward=env cannot learn from them. Run "
                    "`sft` on them first and use algo=residual without data.path, or name a model with reward._target_."
                )
            self._waiting, self.notes = usable_demonstrations(setup.data, setup.spec, agent)
            agent.adapt_to(torch.from_numpy(np.concatenate([each.actions for each in self._waiting])).float())
            self.notes.append(f"Half of each batch comes from {len(self._waiting)} demonstrations.")
        elif copied is not None:  # so that it starts as it did, should the starting weights be needed again
            agent.adapt_to(buffers.demonstrated_actions())
        self._rows = copied or sum(len(each) + 1 for each in self._waiting)
        self.notes.append(self._require_room(config.replay_steps + self._rows))

    def store(self) -> None:
        if self._waiting:
            watched = (
                as_experience(
                    each, self._agent, derive_seed("demonstration", self._setup.seed, number), self._setup.reward_model
                )
                for number, each in enumerate(self._waiting)
            )
            with self._agent.offline():
                self._buffers.store_demonstrations(watched, self._rows)
            self._waiting = []

    def _require_room(self, rows: int) -> str:
        inputs, on_disk = self._agent.agent_spec.inputs, self._config.replay_on_disk
        numbers, frames = 4 * inputs.vector_size * rows, 3 * len(inputs.cameras) * math.prod(inputs.frame_size) * rows
        memory, disk, total = numbers + frames * (not on_disk), numbers + frames, total_memory(torch.device("cpu"))
        smaller = "algo.replay_steps or algo.image_size" if frames else "algo.replay_steps"
        if memory > _SHARE_OF_MEMORY * total:
            raise InputError(
                f"Replay would take {memory / GIB:.1f} GiB of this machine's {total / GIB:.1f}. Lower "
                f"{smaller}{', or set algo.replay_on_disk=true' if memory > numbers else ''}."
            )
        nearest = next(path for path in self._setup.replay.absolute().parents if path.exists())
        free = shutil.disk_usage(nearest).free
        if disk > free and not self._setup.replay.exists():
            raise InputError(
                f"Replay would take {disk / GIB:.1f} GiB, and the disk of {nearest} has {free / GIB:.1f} "
                f"free. Choose another run.dir, or lower {smaller}."
            )
        return f"A full replay takes {memory / _MIB:,.0f} MiB of memory and {disk / _MIB:,.0f} MiB of disk."

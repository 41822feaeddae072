"""Demonstrations as episodes for replay, and the check that replay fits the machine."""

import math
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vla_rl.algorithms.base import Setup
from vla_rl.algorithms.off_policy.agent import Circumstances, OffPolicyAgent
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
from vla_rl.rewards.base import OwnRewards, RewardModel
from vla_rl.rollout.play import drop_plans

_SHARE_OF_MEMORY = 0.6
_MIB = 2**20
_HOST = torch.device("cpu")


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
    chosen = [each for each in chosen if each.success is not False or len(each) > agent.chunk or each.final_low_dim]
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
    chosen = [each.converted(conversion) for each in chosen]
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
    demonstration: Demonstration,
    agent: OffPolicyAgent,
    seed: int,
    reward_model: RewardModel | None = None,
    step_limit: int = 0,
) -> Experience:
    """Return `demonstration` as `agent` encodes it, with what a residual's base would have done in each step.

    A step is as many actions as the agent's chunk. A policy's steps count as the agent's own would: a takeover
    overrules the action that it proposed, and an episode that was cut short has a future. An expert's steps count as a
    person's, as do those of an unknown actor.

    Only vla-rl's recordings have an observation after the last action. A success can do without; a failure is then
    cut short before its last step.
    """
    memory, success = Memory(np.random.default_rng(seed)), demonstration.success is not False
    actors, clip = demonstration.actors, agent.conventions.action.clip
    guided = np.ones(len(demonstration), bool) if actors is None else actors != "policy"
    overruled = demonstration.actor == "policy" and demonstration.proposed is not None and guided.any()
    looks, chunk, limit = [], agent.chunk, max(step_limit, len(demonstration))  # a person may have had longer
    has_final = demonstration.final_low_dim is not None
    for time, each in enumerate(demonstration.with_history(agent.history, include_final=True)):
        if overruled and 0 < time < len(guided) and guided[time - 1]:
            drop_plans(memory.kept)
        if time % chunk == 0 or time == len(demonstration):
            given = agent.observe(each, [memory], Circumstances(torch.tensor([1 - time / limit]).to(agent.device)))
            looks.append((given.encoded.to(_HOST), None if given.kept is None else given.kept.to(_HOST)))
    observations = [encoded for encoded, _ in looks]
    seen = concatenate([*observations, observations[-1]] if success and not has_final else observations)
    steps, terminated = len(seen) - 1, success or (has_final and bool(demonstration.terminated))
    terminated |= agent.sees_time_left and has_final and 0 < step_limit <= len(demonstration)
    count = min(steps * chunk, len(demonstration))
    times = torch.arange(steps * chunk).view(steps, chunk)
    taken, times = times < count, times.clamp(max=count - 1)  # the last action fills its chunk

    def chunks(actions: np.ndarray) -> Tensor:
        return clip(torch.tensor(actions, dtype=torch.float32))[times]

    actions, by_person = chunks(demonstration.actions), torch.tensor(guided)[times].any(dim=1)
    choices, executed = agent.as_choice(actions.flatten(1), actions), actions.where(taken[..., None], 0.0)
    episode = Experience(seen, choices, executed, by_person, count, success, terminated)
    if contexts := [kept for _, kept in looks[:steps] if kept is not None]:
        episode = replace(episode, contexts=concatenate(contexts))
    if overruled and demonstration.proposed is not None:
        own = chunks(demonstration.proposed)
        episode = replace(episode, proposed=agent.as_choice(own.flatten(1), own))
    if reward_model is None:
        return episode
    if isinstance(reward_model, OwnRewards):
        rewards = torch.from_numpy(reward_model.of_episode(demonstration, chunk))
    else:
        rewards = _label(reward_model, demonstration, actions[taken].numpy(), success, terminated)
    return replace(episode, rewards=rewards[times].where(taken, 0.0).sum(dim=1))


def _label(
    model: RewardModel, demonstration: Demonstration, actions: np.ndarray, success: bool, terminated: bool
) -> Tensor:
    """Return the reward `[T]` of each of `actions`, as if they had just been played."""
    observations = demonstration.with_history(1, include_final=True)
    observation, rewards = next(observations), []
    progress = model.checked_progress(observation)
    for time, action in enumerate(actions, start=1):
        observation = next(observations, observation)  # a success may lack its last
        last = np.array([time == len(actions)])
        won, ended = last & success, last & terminated
        step = Step(
            observation, won[:, None].astype(np.float32), action[None, None], np.ones(1, int), won, ended, last & ~ended
        )
        reward, progress = model.label(step, progress)
        rewards.append(float(reward[0]))
    return torch.tensor(rewards)


def free_disk(folder: Path) -> tuple[Path, int]:
    """Return the nearest parent of `folder` that exists, and the bytes that are free on its disk."""
    nearest = next(path for path in folder.absolute().parents if path.exists())
    return nearest, shutil.disk_usage(nearest).free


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
            self._waiting, self.notes = usable_demonstrations(setup.data, setup.spec, agent)
            if not setup.sparse_reward:
                self._keep_rewarded()
            agent.adapt_to(torch.from_numpy(np.concatenate([each.actions for each in self._waiting])).float())
            self.notes.append(f"Half of each batch comes from {len(self._waiting)} demonstrations.")
        elif copied is not None:  # so that it starts as it did, should the starting weights be needed again
            agent.adapt_to(buffers.demonstrated_actions())
        self._rows = copied or sum(math.ceil(len(each) / agent.chunk) + 1 for each in self._waiting)
        self.notes.append(self._require_room(config.replay_steps + self._rows))

    def store(self) -> None:
        if self._waiting:
            with self._agent.offline():
                self._buffers.store_demonstrations(self._encoded(), self._rows)
            self._waiting = []

    def _encoded(self) -> Iterator[Experience]:
        setup, room = self._setup, self._config.window_bytes() // 2
        limits = {task.instruction: task.max_steps for task in setup.spec.tasks}
        for number, each in enumerate(self._waiting):
            seed = derive_seed("demonstration", setup.seed, number)
            episode = as_experience(each, self._agent, seed, setup.reward_model, limits[each.low_dim.instructions[0]])
            room -= 0 if episode.contexts is None else episode.contexts.nbytes
            yield episode if room >= 0 else replace(episode, contexts=None)

    def _keep_rewarded(self) -> None:
        """Leave out the episodes that a dense reward cannot label, and refuse those without the simulator's own."""
        whole, model = [each for each in self._waiting if not each.diverged], self._setup.reward_model
        if not whole:
            raise InputError(
                "The physics diverged in all the demonstrations, so no reward can label them. Give others."
            )
        if diverged := len(self._waiting) - len(whole):
            self.notes.append(f"The physics diverged in {diverged} demonstrations, which are left out.")
        unpaid = [each for each in whole if each.env_rewards is None]
        if unpaid and (model is None or isinstance(model, OwnRewards)):
            raise InputError(
                f"{unpaid[0].name} holds none of the simulator's rewards, so reward=env cannot learn from it. Record "
                "the episodes in a simulator that gives rewards, as `train reward=env` with run.record_gib does. Or "
                "run `sft` on them and use algo=residual without data.path, or name a model with reward._target_."
            )
        self._waiting = whole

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
        nearest, free = free_disk(self._setup.replay)
        if disk > free and not self._setup.replay.exists():
            raise InputError(
                f"Replay would take {disk / GIB:.1f} GiB, and the disk of {nearest} has {free / GIB:.1f} "
                f"free. Choose another run.dir, or lower {smaller}."
            )
        return f"A full replay takes {memory / _MIB:,.0f} MiB of memory and {disk / _MIB:,.0f} MiB of disk."

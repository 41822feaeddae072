"""From a client's message to a request for the policy, and from the policy's actions to the answer."""

from dataclasses import asdict, dataclass
from itertools import count

import numpy as np

from vla_rl.contracts import EnvSpec, InputError, Observation
from vla_rl.contracts.conventions import AXIS_ANGLE, OF_TRAINING
from vla_rl.contracts.episode import derive_seed
from vla_rl.policy import Agent, Memory
from vla_rl.policy.base import Model
from vla_rl.policy.state_check import far_from_statistics
from vla_rl.runs.hashes import hash_checkpoint
from vla_rl.sampling.deployment import Sampled
from vla_rl.serving.batching import Answer, Request
from vla_rl.serving.frames import resized, same_shape, without_bars
from vla_rl.serving.log import Log
from vla_rl.serving.messages import Inputs, Message, read_flag
from vla_rl.serving.openpi import Example, Translator, lengthened
from vla_rl.serving.overlaps import read_overlap
from vla_rl.serving.wire import PROTOCOL, decode, encode


@dataclass
class Conversation:
    """What one connection keeps between messages."""

    memory: Memory | None = None  # None between episodes
    prompt: str = ""
    marks_episodes: bool = False  # whether it has ever sent `reset`


class Answering:
    def __init__(self, agent: Agent, spec: EnvSpec, seed: int, log: Log) -> None:
        self._agent, self._spec, self._seed, self._log = agent, spec, seed, log
        models = [part for part in agent.modules() if isinstance(part, Model)]  # outermost first
        self.inputs = _inputs(models, spec)
        with_state = [each for each in models if each.conventions.state] or models
        self._translator = Translator(self.inputs, with_state[-1].conventions, spec.action)
        self._resizes = isinstance(agent, Sampled) and agent.policy.resizes_frames
        self._queues = any(isinstance(each, Agent) and each.queues_actions for each in models)
        self._episodes, self._prompts = count(), {task.instruction for task in spec.tasks}

    def greeting(self) -> bytes:
        agent = self._agent
        described = {"protocol": PROTOCOL, "label": agent.label, "chunk": agent.chunk, "caveats": agent.caveats}
        described |= {"plans": True, "takes_overlaps": agent.takes_overlaps, "hash": hash_checkpoint(agent)}
        described |= {name: getattr(agent.conventions, name) for name in OF_TRAINING}
        return encode({"vla_rl": described | asdict(self.inputs) | {"action": asdict(self._spec.action)}})

    def read(self, data: bytes | str, conversation: Conversation) -> tuple[Request, Example | None]:
        """The request, and the example of openpi's whose length the answer must have."""
        message, example = self._translator.translate(decode(data))
        observation = self.inputs.read(message, self._fitted)
        plans, overlap = read_flag(message, "plan"), read_overlap(message, self._agent)
        memory = self._memory(message, observation.instructions[0], conversation)
        if plans or example is None or (self._queues and conversation.marks_episodes):
            return Request(observation, memory, plans, overlap), None
        length = example.length or max(example.executes, self._agent.chunk)
        return Request(observation, memory, overlap=overlap, length=length), example

    def write(self, answer: Answer, example: Example | None) -> bytes:
        action = self._spec.action
        actions = action.clip(answer.actions.astype(np.float32))
        if example is not None:
            predicted = 1 if self._queues else len(actions)  # a correction answers only the present observation
            if predicted < example.executes:
                rest = "follow the base's chunk without a new look" if self._queues else "hold the robot still"
                self._log.note(
                    f"openpi's {example.name} client executes {example.executes} actions of each answer, and this "
                    f"policy predicts {predicted}. The rest {rest}, so it will score differently than in "
                    f"`eval`. Set the client's {example.option} to {predicted}.",
                    topic=example.name,
                )
            actions = lengthened(actions, example.length or example.executes, action)
        return encode({"actions": actions, "server_timing": {"infer_ms": answer.infer_ms, "batch": answer.batch}})

    def check_state(self, observation: Observation) -> None:
        """Note a state that the policy's statistics say it has never seen. It runs on the policy's thread."""
        for name, clause in far_from_statistics(self._agent, observation):
            self._log.note(f"A client's {clause}. Check its sign, unit and frame.", topic=name)

    def _fitted(self, role: str, frames: np.ndarray) -> np.ndarray:
        camera = self.inputs.cameras[role]
        frames = without_bars(frames, camera)
        if not same_shape(size := frames.shape[1:3], camera):
            self._log.note(
                f"A client's {role} frames have {size[0]} × {size[1]} pixels, and the policy's camera has another "
                f"shape, {camera[0]} × {camera[1]}. Crop them as in training.",
                topic=f"images/{role}",
            )
        return frames if self._resizes else resized(frames, camera)

    def _memory(self, message: Message, prompt: str, conversation: Conversation) -> Memory:
        conversation.marks_episodes |= "reset" in message
        if read_flag(message, "reset") or conversation.memory is None or prompt != conversation.prompt:
            conversation.memory, conversation.prompt = self._new_memory(message, prompt), prompt
        elif not conversation.marks_episodes:
            self._forget_queues(conversation.memory)
        return conversation.memory

    def _new_memory(self, message: Message, prompt: str) -> Memory:
        if prompt not in self._prompts:
            self._log.note(f"The prompt {prompt!r} is not among the instructions of {self._spec.suite}.")
        seed = message.get("seed", derive_seed("served", self._seed, next(self._episodes)))
        if not isinstance(seed, int) or seed < 0:
            raise InputError("The key 'seed' must hold a whole number, 0 or more.")
        return Memory(np.random.default_rng(seed))

    def _forget_queues(self, memory: Memory) -> None:
        """openpi's `reset()` sends nothing, so any message of its client may be the first of an episode."""
        advice = "Set `reset` to true in the first message of each episode."
        for agent in list(memory.kept):
            if not agent.queues_actions:
                self._log.note(f"{agent.label} remembers earlier messages, and a client never resets it. {advice}")
            elif memory.kept.pop(agent):
                self._log.note(f"{agent.label} plans anew at every message of a client that never resets it. {advice}")


def _inputs(models: list[Model], spec: EnvSpec) -> Inputs:
    """What the agent or any policy beneath it reads."""
    read = [each.conventions for each in models]
    cameras = {role: spec.cameras[role] for each in read for role in each.cameras}
    fields = ("eef_quat" if name == AXIS_ANGLE else name for each in read for name in each.state)
    return Inputs(cameras, {name: spec.state[name] for name in fields}, models[0].history)

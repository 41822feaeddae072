"""From a client's message to a request for the policy and back, with notes on what the client gets wrong."""

import logging
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import count

import numpy as np

from vla_rl.contracts import OF_TRAINING, EnvSpec, InputError, Observation, derive_seed
from vla_rl.policy import Agent, Memory, Model
from vla_rl.policy.checks import far_from_statistics
from vla_rl.runs.hashes import hash_checkpoint
from vla_rl.sampling.deployment import SampledPolicy
from vla_rl.serving.batching import Answer, Request
from vla_rl.serving.messages import (
    PROTOCOL,
    Inputs,
    Message,
    decode,
    encode,
    read_flag,
    read_overlap,
    resized,
    same_shape,
    without_bars,
)
from vla_rl.serving.openpi import OpenpiClient, Translator, lengthened

_MOST_WAITING = 1000  # lines of the log
_MOST_TOPICS = 1000
_CLOSING_S = 1.0  # the longest wait for the last lines
_PACKAGE = logging.getLogger("vla_rl")


class Log(logging.Handler):
    """The server's output, written by a thread of its own so that a slow reader never blocks a client.

    Lines are dropped while too many wait, or if they cannot be written. It also takes the package's logged warnings.
    """

    def __init__(self, write: Callable[[str], object]) -> None:
        super().__init__(logging.WARNING)
        self._write = write
        self._topics: set[str] = set()
        self._waiting: queue.Queue[str | None] = queue.Queue(_MOST_WAITING)
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> None:
        self._thread.start()
        _PACKAGE.addHandler(self)

    def __exit__(self, *_: object) -> None:
        _PACKAGE.removeHandler(self)
        with suppress(queue.Full):
            self._waiting.put_nowait(None)
        self._thread.join(_CLOSING_S)

    def emit(self, record: logging.LogRecord) -> None:
        self.say(record.getMessage())

    def say(self, text: str) -> None:
        with suppress(queue.Full):
            self._waiting.put_nowait(text)

    def note(self, text: str, topic: str | None = None) -> None:
        """Say `text` only once for each `topic`, which by default is the text itself."""
        if (topic := topic or text) not in self._topics and len(self._topics) < _MOST_TOPICS:
            self._topics.add(topic)
            self.say(f"Note: {text}")

    def _run(self) -> None:
        while (text := self._waiting.get()) is not None:
            with suppress(OSError):
                self._write(text)


@dataclass
class ConnectionState:
    """What one connection keeps between messages."""

    memory: Memory | None = None  # None between episodes
    prompt: str = ""
    sends_reset: bool = False  # whether it has ever sent `reset`


class Responder:
    """Turns messages into `Request`s and `Answer`s into messages, and notes what a client seems to get wrong."""

    def __init__(self, agent: Agent, spec: EnvSpec, seed: int, log: Log) -> None:
        self._agent, self._spec, self._seed, self._log = agent, spec, seed, log
        models = [part for part in agent.modules() if isinstance(part, Model)]  # outermost first
        self.inputs = Inputs.of(agent, spec)
        with_state = [each for each in models if each.conventions.state] or models
        self._translator = Translator(self.inputs, with_state[-1].conventions, spec.action)
        self._resizes = isinstance(agent, SampledPolicy) and agent.policy.resizes_frames
        self._queues = any(isinstance(each, Agent) and each.queues_actions for each in models)
        self._episodes, self._prompts = count(), {task.instruction for task in spec.tasks}

    def greeting(self) -> bytes:
        """Return the metadata that each client gets on connecting."""
        agent = self._agent
        described = {"protocol": PROTOCOL, "label": agent.label, "chunk": agent.chunk, "caveats": agent.caveats}
        described |= {"plans": True, "takes_overlaps": agent.takes_overlaps, "hash": hash_checkpoint(agent)}
        described |= {name: getattr(agent.conventions, name) for name in OF_TRAINING}
        return encode({"vla_rl": described | asdict(self.inputs) | {"action": asdict(self._spec.action)}})

    def read(self, data: bytes | str, state: ConnectionState) -> tuple[Request, OpenpiClient | None]:
        """Return the request, and the openpi example client whose length of answer it needs, if any."""
        message, client = self._translator.translate(decode(data))
        observation = self.inputs.read(message, self._fit_frames)
        plans, overlap = read_flag(message, "plan"), read_overlap(message, self._agent)
        memory = self._memory(message, observation.instructions[0], state)
        if plans or client is None or (self._queues and state.sends_reset):
            return Request(observation, memory, plans, overlap), None
        length = client.length or max(client.executes, self._agent.chunk)
        return Request(observation, memory, overlap=overlap, length=length), client

    def write(self, answer: Answer, client: OpenpiClient | None) -> bytes:
        action = self._spec.action
        actions = action.clip(answer.actions.astype(np.float32))
        if client is not None:
            predicted = 1 if self._queues else len(actions)  # a correction answers only the present observation
            if predicted < client.executes:
                rest = "follow the base's chunk without a new look" if self._queues else "hold the robot still"
                self._log.note(
                    f"openpi's {client.name} client executes {client.executes} actions of each answer, and this "
                    f"policy predicts {predicted}. The rest {rest}, so it will score differently than in "
                    f"`eval`. Set the client's {client.option} to {predicted}.",
                    topic=client.name,
                )
            actions = lengthened(actions, client.length or client.executes, action)
        return encode({"actions": actions, "server_timing": {"infer_ms": answer.infer_ms, "batch": answer.batch}})

    def check_state(self, observation: Observation) -> None:
        """Note a state that lies far outside the policy's statistics. This runs on the policy's thread."""
        for name, clause in far_from_statistics(self._agent, observation):
            self._log.note(f"A client's {clause}. Check its sign, unit and frame.", topic=name)

    def _fit_frames(self, role: str, frames: np.ndarray) -> np.ndarray:
        camera = self.inputs.cameras[role]
        frames = without_bars(frames, camera)
        if not same_shape(size := frames.shape[1:3], camera):
            self._log.note(
                f"A client's {role} frames have {size[0]} × {size[1]} pixels, and the policy's camera has another "
                f"shape, {camera[0]} × {camera[1]}. Crop them as in training.",
                topic=f"images/{role}",
            )
        return frames if self._resizes else resized(frames, camera)

    def _memory(self, message: Message, prompt: str, state: ConnectionState) -> Memory:
        state.sends_reset |= "reset" in message
        if read_flag(message, "reset") or state.memory is None or prompt != state.prompt:
            state.memory, state.prompt = self._new_memory(message, prompt), prompt
        elif not state.sends_reset:
            self._forget_queues(state.memory)
        return state.memory

    def _new_memory(self, message: Message, prompt: str) -> Memory:
        if prompt not in self._prompts:
            self._log.note(f"The prompt {prompt!r} is not among the instructions of {self._spec.suite}.")
        seed = message.get("seed", derive_seed("served", self._seed, next(self._episodes)))
        if not isinstance(seed, int) or seed < 0:
            raise InputError("The key 'seed' must hold a whole number, 0 or more.")
        return Memory(np.random.default_rng(seed))

    def _forget_queues(self, memory: Memory) -> None:
        """Drop queued actions. openpi's `reset()` sends nothing, so any message may be an episode's first."""
        advice = "Set `reset` to true in the first message of each episode."
        for agent in list(memory.kept):
            if not agent.queues_actions:
                self._log.note(f"{agent.label} remembers earlier messages, and a client never resets it. {advice}")
            elif memory.kept.pop(agent):
                self._log.note(f"{agent.label} plans anew at every message of a client that never resets it. {advice}")

"""From a client's message to a request for the policy, and from the policy's actions to the answer."""

import logging
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import count

import numpy as np

from vla_rl.contracts import AXIS_ANGLE, OF_TRAINING, EnvSpec, InputError, Observation, RunError, derive_seed
from vla_rl.policy import Agent, Memory, Model, Overlap
from vla_rl.policy.checks import far_from_statistics
from vla_rl.runs.hashes import hash_checkpoint
from vla_rl.sampling.deployment import SampledPolicy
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
from vla_rl.serving.openpi import Example, Translator, lengthened

_MOST_WAITING = 1000
_MOST_TOPICS = 1000
_CLOSING_S = 1.0
_PACKAGE = logging.getLogger("vla_rl")


class Log(logging.Handler):
    """Lines are dropped while too many wait, and when they cannot be written. It takes the policy's warnings too."""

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
        """Once for each `topic`, which is the text itself by default."""
        if (topic := topic or text) not in self._topics and len(self._topics) < _MOST_TOPICS:
            self._topics.add(topic)
            self.say(f"Note: {text}")

    def _run(self) -> None:
        while (text := self._waiting.get()) is not None:
            with suppress(OSError):
                self._write(text)


@dataclass(frozen=True)
class Answer:
    actions: np.ndarray  # [N, D], finite
    infer_ms: float
    batch: int


@dataclass(frozen=True)
class Request:
    observation: Observation  # a batch of one
    memory: Memory
    plans: bool = False  # whether it wants every predicted action, and not only a chunk
    overlap: Overlap | None = None
    length: int | None = None  # it wants this many in place of a chunk, or all that are predicted if those are fewer
    made_up: bool = False  # whether it comes from the server itself
    answer: Future[Answer] = field(default_factory=Future)


class Batcher:
    """`check` sees the clients' observations before the policy does."""

    def __init__(self, agent: Agent, largest: int, check: Callable[[Observation], None] | None = None) -> None:
        self._agent, self._largest, self._check = agent, largest, check
        self._waiting: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self.busy_since: float | None = None  # by `time.monotonic`
        self.failed = False  # whether the last request did

    def submit(self, request: Request) -> None:
        self._waiting.put(request)

    def stop(self) -> None:
        self._waiting.put(None)

    def run(self) -> None:
        """Until `stop`. It never waits for a batch to fill, so a lone client pays nothing for batching."""
        while self._answer_waiting():
            pass

    def _answer_waiting(self) -> bool:
        """Whether to go on."""
        batch = [self._waiting.get()]
        while len(batch) < self._largest and not self._waiting.empty():
            batch.append(self._waiting.get())
        by_size = defaultdict(list)
        for each in batch:
            if each is not None and each.answer.set_running_or_notify_cancel():
                by_size[tuple(frames.shape for frames in each.observation.images.values())].append(each)
        for requests in by_size.values():
            self.busy_since = time.monotonic()
            self._answer(requests)
        self.busy_since = None
        return all(each is not None for each in batch)

    def _answer(self, requests: Sequence[Request]) -> None:
        began, undoing = time.perf_counter(), [_undoer(each.memory) for each in requests]
        try:
            chunks = self._infer(requests)
        except Exception as error:  # whatever one observation causes must not reach the others
            if len(requests) == 1:
                self.failed = True
                requests[0].answer.set_exception(error)
                return
            for each, undo in zip(requests, undoing, strict=True):
                undo()
                self._answer([each])
            return
        infer_ms = 1000 * (time.perf_counter() - began)
        for each, chunk in zip(requests, chunks, strict=True):
            self.failed = not np.isfinite(chunk).all()
            if self.failed:
                each.answer.set_exception(RunError("The policy produced a non-finite action."))
            else:
                each.answer.set_result(Answer(chunk, infer_ms, len(requests)))

    def _infer(self, requests: Sequence[Request]) -> list[np.ndarray]:
        observation = Observation.concat([each.observation for each in requests])
        memories = [each.memory for each in requests]
        if self._check is not None and not any(each.made_up for each in requests):
            self._check(observation)
        if any(each.plans or each.overlap or each.length for each in requests):
            plans = self._agent.plan(observation, memories, [each.overlap for each in requests])
        else:
            plans = self._agent.act(observation, memories)
        return [self._wanted(each, plan) for each, plan in zip(requests, np.asarray(plans, np.float32), strict=True)]

    def _wanted(self, request: Request, plan: np.ndarray) -> np.ndarray:
        if request.length is None:
            return plan if request.plans else plan[: self._agent.chunk]
        kept = request.memory.kept
        while len(plan) < request.length and any(agent.queues_actions and queued for agent, queued in kept.items()):
            plan = np.concatenate([plan, self._agent.act(request.observation, [request.memory])[0]])
        return plan[: request.length]


def _undoer(memory: Memory) -> Callable[[], None]:
    """What puts `memory` back as it is now."""
    noise = memory.rng.bit_generator.state
    kept = {
        agent: each.copy() if isinstance(each, list | deque | dict) else each for agent, each in memory.kept.items()
    }

    def undo() -> None:
        memory.rng.bit_generator.state = noise
        memory.kept.clear()
        memory.kept.update(kept)

    return undo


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
        self._resizes = isinstance(agent, SampledPolicy) and agent.policy.resizes_frames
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

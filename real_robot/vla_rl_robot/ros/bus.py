"""The little that a driver and a node need of rospy or rclpy."""

from __future__ import annotations

import math
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

_REPEAT_S = 30.0  # between two warnings about one topic


class ServiceError(Exception):
    """A service is absent, did not answer or refused. The text is a sentence for the operator."""


@dataclass(frozen=True)
class Publisher:
    """No call blocks."""

    name: str
    send: Callable[[Mapping[str, Any]], None]  # takes fields by their dotted paths
    connected: Callable[[], bool]  # to any subscriber


@dataclass(frozen=True)
class ActionClient:
    """No call blocks."""

    name: str
    send: Callable[[Mapping[str, Any], Callable[[str], None]], None]  # calls back with the error, or "" for success
    connected: Callable[[], bool]


class Bus(ABC):
    """A `kind` is a type's name, such as "std_msgs/String". Nothing is latched."""

    def __init__(self) -> None:
        self._warned: dict[str, float] = {}

    @abstractmethod
    def subscribe(self, topic: str, kind: str, take: Callable[[Any], None]) -> None:
        """To measurements, of which only the latest matters."""

    @abstractmethod
    def listen(self, topic: str, kind: str, take: Callable[[Any], None], stops: bool = False) -> None:
        """To events, none of which is from before this call. With `stops`, old ones and doubles may come too."""

    @abstractmethod
    def publisher(self, topic: str, kind: str, depth: int = 1) -> Publisher: ...

    @abstractmethod
    def subscribers(self, topic: str) -> list[str]:
        """The names of the nodes that subscribe to a topic of ours."""

    @abstractmethod
    def action_client(self, action: str, kind: str) -> ActionClient: ...

    @abstractmethod
    def service_client(self, service: str, kind: str) -> Callable[[Mapping[str, Any]], Any]:
        """A function from a request's fields to the response. It blocks, and may raise a ServiceError."""

    @abstractmethod
    def serve_action(self, action: str, kind: str, take: Callable[[Any, Callable[[str], None]], None]) -> None:
        """`take` gets each goal, and a function with which any thread ends it: with an error, or "" for success."""

    @abstractmethod
    def serve(self, service: str, kind: str, answer: Callable[[Any], Mapping[str, Any]]) -> None:
        """`answer` gets each request, and returns the response's fields."""

    @abstractmethod
    def message(self, kind: str, fields: Mapping[str, Any]) -> Any:
        """A message to put in a field of another."""

    @abstractmethod
    def age(self, stamp: Any) -> float:
        """Of a header's stamp, in seconds on the ROS clock. One that was never set has the age 0."""

    @abstractmethod
    def stamp(self, age: float = 0.0) -> Any: ...

    def start(self) -> None:  # noqa: B027 - optional
        """Called once all topics, services and actions are set up."""

    @abstractmethod
    def close(self) -> None:
        """Delivers what was sent first."""

    def warn(self, about: str, text: str) -> None:
        now = time.monotonic()
        if now - self._warned.get(about, -math.inf) > _REPEAT_S:
            self._warned[about] = now
            line = f"{about}: {text}\n".encode()
            threading.Thread(target=os.write, args=(2, line), daemon=True).start()  # a paused terminal blocks

    def _guarded(self, topic: str, take: Callable[[Any], None]) -> Callable[[Any], None]:
        def guarded(message: Any) -> None:
            try:
                take(message)
            except Exception as error:
                self.warn(topic, f"a message was dropped: {error}")

        return guarded


def filled(message: Any, fields: Mapping[str, Any]) -> Any:
    for path, value in fields.items():
        *parents, name = path.split(".")
        setattr(reduce(getattr, parents, message), name, value)
    return message


def with_outcome(result: Any, error: str) -> Any:
    """An action's result. That of ErrorRecovery has no fields."""
    return filled(result, {"success": not error, "error": error} if hasattr(result, "success") else {})


def error_of(result: Any, succeeded: bool, text: str = "") -> str:
    """Empty if a goal succeeded. franka_gripper may report success as its status, and failure in its result."""
    if succeeded and getattr(result, "success", True):
        return ""
    return getattr(result, "error", "") or text or "The server gave no reason."

"""The part of rospy and rclpy that our drivers and the virtual Franka's nodes need, as one interface."""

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
    """A topic that we publish. No call blocks."""

    name: str
    send: Callable[[Mapping[str, Any]], None]  # takes fields by their dotted paths
    connected: Callable[[], bool]  # to any subscriber


@dataclass(frozen=True)
class ActionClient:
    """An action that we send goals to. No call blocks."""

    name: str
    send: Callable[[Mapping[str, Any], Callable[[str], None]], None]  # calls back with the error, or "" for success
    connected: Callable[[], bool]


class Bus(ABC):
    """A ROS node. A `kind` is a type's name, such as "std_msgs/String". Nothing is latched."""

    def __init__(self) -> None:
        self._warned: dict[str, float] = {}

    @abstractmethod
    def subscribe(self, topic: str, kind: str, take: Callable[[Any], None]) -> None:
        """Call `take` with a topic's measurements, of which only the latest matters."""

    @abstractmethod
    def listen(self, topic: str, kind: str, take: Callable[[Any], None], stops: bool = False) -> None:
        """Call `take` with each event from now on. With `stops`, old events and duplicates may come too."""

    @abstractmethod
    def publisher(self, topic: str, kind: str, depth: int = 1) -> Publisher: ...

    @abstractmethod
    def subscribers(self, topic: str) -> list[str]:
        """Return the names of the nodes that subscribe to one of our topics."""

    @abstractmethod
    def action_client(self, action: str, kind: str) -> ActionClient: ...

    @abstractmethod
    def service_client(self, service: str, kind: str) -> Callable[[Mapping[str, Any]], Any]:
        """Return a function from a request's fields to the response. It blocks, and may raise a ServiceError."""

    @abstractmethod
    def serve_action(self, action: str, kind: str, take: Callable[[Any, Callable[[str], None]], None]) -> None:
        """Call `take` with each goal, and a function that ends it from any thread: with an error, or ""."""

    @abstractmethod
    def serve(self, service: str, kind: str, answer: Callable[[Any], Mapping[str, Any]]) -> None:
        """Serve requests with `answer`, which returns the response's fields."""

    @abstractmethod
    def message(self, kind: str, fields: Mapping[str, Any]) -> Any:
        """Return a message to put in a field of another."""

    @abstractmethod
    def age(self, stamp: Any) -> float:
        """Return the age of a header's stamp, in seconds on the ROS clock. An unset stamp has the age 0."""

    @abstractmethod
    def stamp(self, age: float = 0.0) -> Any: ...

    def start(self) -> None:  # noqa: B027 - optional
        """Begin receiving, once all topics, services and actions are set up."""

    @abstractmethod
    def close(self) -> None:
        """Deliver what has been sent, and shut down."""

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
    """Set the `fields` of `message`, given by their dotted paths, and return it."""
    for path, value in fields.items():
        *parents, name = path.split(".")
        setattr(reduce(getattr, parents, message), name, value)
    return message


def with_outcome(result: Any, error: str) -> Any:
    """Fill in an action's result. That of ErrorRecovery has no fields."""
    return filled(result, {"success": not error, "error": error} if hasattr(result, "success") else {})


def error_of(result: Any, succeeded: bool, text: str = "") -> str:
    """Return a goal's error, or "". franka_gripper may report success in its status and failure in its result."""
    if succeeded and getattr(result, "success", True):
        return ""
    return getattr(result, "error", "") or text or "The server gave no reason."

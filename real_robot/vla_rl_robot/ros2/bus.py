"""rclpy as a `Bus`, within the API of Humble."""

from __future__ import annotations

import queue
import threading
import time
from array import array
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

import rclpy
import rclpy.action
from action_msgs.msg import GoalStatus
from rclpy.callback_groups import ReentrantCallbackGroup
from rclpy.duration import Duration
from rclpy.exceptions import InvalidTopicNameException
from rclpy.executors import SingleThreadedExecutor
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.serialization import deserialize_message
from rclpy.signals import SignalHandlerOptions
from rclpy.task import Future
from rclpy.time import Time
from rclpy.validate_full_topic_name import validate_full_topic_name

from vla_rl.contracts import InputError
from vla_rl_robot.ros.bus import ActionClient, Bus, Publisher, ServiceError, error_of, filled, with_outcome

_EVENTS = 100  # that may wait
# Topics of 1 kHz would keep the interpreter from the bridge's ticks, so a thread pauses after so much work.
_WORK_S, _PAUSE_S = 0.002, 0.001
_ANSWER_S = 5.0  # for a service
_FLUSH_S = 0.5  # at most, for each publisher


class Ros2Bus(Bus):
    """Subscribes best-effort and publishes reliably, which matches peers of both kinds. No old messages arrive."""

    def __init__(self, name: str, prefix: str) -> None:
        super().__init__()
        arguments = ["--ros-args", "--disable-external-lib-logs"]  # no log files
        try:
            rclpy.init(args=arguments, signal_handler_options=SignalHandlerOptions.NO)
            # An executor's every wait costs time for each of its entities, so requests and goals have their own.
            self._node, self._requests = (
                rclpy.create_node(each, enable_rosout=False, start_parameter_services=False)
                for each in (name, f"{name}_requests")
            )
        except RuntimeError as error:
            raise InputError(f"ROS 2 did not start ({error}). Check ROS_DOMAIN_ID and RMW_IMPLEMENTATION.") from None
        self._prefix, self._closing = prefix, threading.Event()
        self._publishers: list[Any] = []
        topics, self._executor = SingleThreadedExecutor(), SingleThreadedExecutor()
        topics.add_node(self._node)
        self._executor.add_node(self._requests)
        self._threads = [
            threading.Thread(target=self._spin, args=(each,), daemon=True) for each in (topics, self._executor)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def subscribe(self, topic: str, kind: str, take: Callable[[Any], None]) -> None:
        self._subscribe(topic, kind, take, 1, ReliabilityPolicy.BEST_EFFORT)

    def sample(self, topic: str, kind: str, take: Callable[[Any], None], period: float) -> None:
        """Like `subscribe`, but unpack at most one message a `period`. This is for large messages at 1 kHz."""
        make, due = _type(kind, "msg"), 0.0

        def unpack(data: bytes) -> None:
            nonlocal due
            if (now := time.monotonic()) >= due:
                due = now + period
                take(deserialize_message(data, make))

        quality = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)
        self._node.create_subscription(make, self._full(topic), self._guarded(topic, unpack), quality, raw=True)

    def listen(self, topic: str, kind: str, take: Callable[[Any], None], stops: bool = False) -> None:
        self._subscribe(topic, kind, take, _EVENTS, ReliabilityPolicy.BEST_EFFORT)
        if stops:  # so that one that is lost is sent again
            self._subscribe(topic, kind, take, _EVENTS, ReliabilityPolicy.RELIABLE)

    def publisher(self, topic: str, kind: str, depth: int = 1) -> Publisher:
        make = _type(kind, "msg")
        publisher = self._node.create_publisher(make, self._full(topic), depth)
        self._publishers.append(publisher)

        def send(fields: Mapping[str, Any]) -> None:
            # rclpy checks bytes one by one, and takes an array whole.
            whole = {path: array("B", value) if isinstance(value, bytes) else value for path, value in fields.items()}
            publisher.publish(filled(make(), whole))

        return Publisher(topic, send, lambda: publisher.get_subscription_count() > 0)

    def subscribers(self, topic: str) -> list[str]:
        return [each.node_name for each in self._node.get_subscriptions_info_by_topic(self._full(topic))]

    def count_publishers(self, topic: str) -> int:
        return int(self._node.count_publishers(self._full(topic)))

    def action_client(self, action: str, kind: str) -> ActionClient:
        make = _type(kind, "action")
        client = rclpy.action.ActionClient(self._requests, make, self._full(action))

        def send(fields: Mapping[str, Any], finish: Callable[[str], None]) -> None:
            def take_answer(future: Any) -> None:
                if future.result().accepted:
                    future.result().get_result_async().add_done_callback(take_result)
                else:
                    finish("The server refused the goal.")

            def take_result(future: Any) -> None:
                finish(error_of(future.result().result, future.result().status == GoalStatus.STATUS_SUCCEEDED))

            # On the executor's thread, or the answer could come before Humble's client has noted the request.
            goal = filled(make.Goal(), fields)
            self._executor.create_task(lambda: client.send_goal_async(goal).add_done_callback(take_answer))

        return ActionClient(action, send, client.server_is_ready)

    def service_client(self, service: str, kind: str) -> Callable[[Mapping[str, Any]], Any]:
        make = _type(kind, "srv")
        client = self._requests.create_client(make, self._full(service))

        def call(fields: Mapping[str, Any]) -> Any:
            if self._closing.is_set() or not client.service_is_ready():
                raise ServiceError(f"Nothing serves {service}.")
            request = filled(make.Request(), fields)
            answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
            self._executor.create_task(lambda: client.call_async(request).add_done_callback(answers.put))
            try:
                return answers.get(timeout=_ANSWER_S).result()
            except queue.Empty:
                raise ServiceError(f"{service} did not answer within {_ANSWER_S:g} s.") from None

        return call

    def serve_action(self, action: str, kind: str, take: Callable[[Any, Callable[[str], None]], None]) -> None:
        make = _type(kind, "action")

        async def execute(handle: Any) -> Any:
            ended = Future(executor=self._executor)
            ended.add_done_callback(lambda _: None)  # whose task wakes the executor
            take(handle.request, lambda error: self._executor.create_task(ended.set_result, error))
            error = await ended
            (handle.abort if error else handle.succeed)()
            return with_outcome(make.Result(), error)

        group = ReentrantCallbackGroup()  # a goal under way must not keep other callbacks waiting
        rclpy.action.ActionServer(self._requests, make, self._full(action), execute, callback_group=group)

    def serve(self, service: str, kind: str, answer: Callable[[Any], Mapping[str, Any]]) -> None:
        make = _type(kind, "srv")
        self._requests.create_service(
            make, self._full(service), lambda request, response: filled(response, answer(request))
        )

    def message(self, kind: str, fields: Mapping[str, Any]) -> Any:
        return filled(_type(kind, "msg")(), fields)

    def age(self, stamp: Any) -> float:
        nanoseconds = stamp.sec * 10**9 + stamp.nanosec
        return (self._node.get_clock().now().nanoseconds - nanoseconds) / 1e9 if nanoseconds else 0.0

    def stamp(self, age: float = 0.0) -> Any:
        return Time(nanoseconds=self._node.get_clock().now().nanoseconds - int(age * 1e9)).to_msg()

    def close(self) -> None:
        for publisher in self._publishers:
            publisher.wait_for_all_acked(Duration(seconds=_FLUSH_S))
        self._closing.set()
        for thread in self._threads:
            thread.join()
        self._node.destroy_node()
        self._requests.destroy_node()
        rclpy.shutdown()

    def _subscribe(self, topic: str, kind: str, take: Callable[[Any], None], depth: int, reliability: Any) -> None:
        quality = QoSProfile(depth=depth, reliability=reliability)
        self._node.create_subscription(_type(kind, "msg"), self._full(topic), self._guarded(topic, take), quality)

    def _full(self, name: str) -> str:
        full = f"{self._prefix}/{name.lstrip('/')}"
        try:
            validate_full_topic_name(full)
        except InvalidTopicNameException as error:
            raise InputError(f"ROS 2 refuses the name {name}. {error}") from None
        return full

    def _spin(self, executor: Any) -> None:
        spin_once, paused = self._guarded("ROS 2", executor.spin_once), time.thread_time()
        while not self._closing.is_set():
            spin_once(0.1)
            if time.thread_time() - paused > _WORK_S:
                time.sleep(_PAUSE_S)
                paused = time.thread_time()


def _type(kind: str, folder: str) -> Any:
    package, name = kind.split("/")
    try:
        return getattr(import_module(f"{package}.{folder}"), name)
    except (ImportError, AttributeError) as error:
        raise InputError(f"robot.python cannot import {kind} ({error}). Install or update {package}.") from None

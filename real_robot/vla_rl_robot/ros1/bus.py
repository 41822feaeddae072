"""rospy as a `Bus`."""

from __future__ import annotations

import socket
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from http.client import HTTPException
from typing import Any
from xmlrpc.client import Error as XmlRpcError

import actionlib
import geometry_msgs.msg  # noqa: F401 - one that is lacking is found here, and not halfway through connecting
import rosgraph
import rospy
import sensor_msgs.msg  # noqa: F401
from actionlib_msgs.msg import GoalStatus

from vla_rl.contracts import InputError
from vla_rl_robot.ros.bus import ActionClient, Bus, Publisher, ServiceError, error_of, filled, with_outcome
from vla_rl_robot.ros1.message_types import message_class, service_class

_BUFFER = 1 << 24  # bytes: rospy drops old messages only from what one read returns, and else lags ever more
_FLUSH_S = 0.2  # rospy's sending threads cannot be waited for


class Ros1Bus(Bus):
    def __init__(self, name: str, timeout: float) -> None:
        super().__init__()
        _require_master(timeout)
        rospy.init_node(name, argv=[], anonymous=True, disable_signals=True, disable_rosout=True)
        self._servers: list[Any] = []
        self._publishers: dict[str, Any] = {}

    def subscribe(self, topic: str, kind: str, take: Callable[[Any], None]) -> None:
        guarded = self._guarded(topic, take)
        rospy.Subscriber(topic, message_class(kind), guarded, queue_size=1, buff_size=_BUFFER, tcp_nodelay=True)

    def listen(self, topic: str, kind: str, take: Callable[[Any], None], stops: bool = False) -> None:
        publishers, _, _ = rosgraph.Master(rospy.get_name()).getSystemState()
        connections = dict.fromkeys(dict(publishers).get(rospy.resolve_name(topic), ()))  # by node

        def if_new(message: Any) -> None:
            # `rostopic pub` latches, so latching alone is no ground. What is replayed is the first message on a
            # connection to a node that was there before.
            header = message._connection_header
            before, connections[header["callerid"]] = connections.get(header["callerid"], header), header
            if header.get("latching") == "1" and before is not header:
                raise ValueError(f"{header['callerid']} may have latched it earlier. Send it again.")
            take(message)

        rospy.Subscriber(topic, message_class(kind), self._guarded(topic, take if stops else if_new), tcp_nodelay=True)

    def publisher(self, topic: str, kind: str, depth: int = 1) -> Publisher:
        make = message_class(kind)
        publisher = rospy.Publisher(topic, make, queue_size=depth, tcp_nodelay=True)  # without a queue, it blocks
        self._publishers[topic] = publisher

        def send(fields: Mapping[str, Any]) -> None:
            if not rospy.is_shutdown():  # as after `rosnode kill`
                publisher.publish(filled(make(), fields))

        return Publisher(topic, send, lambda: not rospy.is_shutdown() and publisher.get_num_connections() > 0)

    def subscribers(self, topic: str) -> list[str]:
        return [each.endpoint_id for each in list(self._publishers[topic].impl.connections)]

    def action_client(self, action: str, kind: str) -> ActionClient:
        goals = self.publisher(f"{action}/goal", f"{kind}ActionGoal", 10)
        waiting: dict[str, Callable[[str], None]] = {}  # by the goal's id

        def send(fields: Mapping[str, Any], finish: Callable[[str], None]) -> None:
            identifier = f"{rospy.get_name()}-{uuid.uuid4()}"
            waiting[identifier] = finish
            # The goal has no stamp, so the server orders it by its own clock.
            goals.send({"goal_id.id": identifier, **{f"goal.{key}": fields[key] for key in fields}})

        def take_result(message: Any) -> None:
            status = message.status
            if finish := waiting.pop(status.goal_id.id, None):
                finish(error_of(message.result, status.status == GoalStatus.SUCCEEDED, status.text))

        take = self._guarded(action, take_result)
        results = rospy.Subscriber(f"{action}/result", message_class(f"{kind}ActionResult"), take, tcp_nodelay=True)

        def connected() -> bool:
            """Return whether a server is there. A recorder subscribes to goals too, but has no results."""
            if not goals.connected():
                return False
            servers = {getattr(each, "callerid_pub", None) for each in list(results.impl.connections)}
            return not servers.isdisjoint(self.subscribers(goals.name))

        return ActionClient(action, send, connected)

    def service_client(self, service: str, kind: str) -> Callable[[Mapping[str, Any]], Any]:
        make = service_class(kind)
        proxy = None

        def call(fields: Mapping[str, Any]) -> Any:
            nonlocal proxy
            try:  # a persistent connection asks nothing of the master, but does not reconnect
                proxy = proxy or rospy.ServiceProxy(service, make, persistent=True)
                return proxy(filled(make._request_class(), fields))
            except (rospy.ServiceException, rospy.ROSException, OSError, HTTPException, XmlRpcError) as error:
                if proxy is not None:
                    proxy.close()
                proxy = None
                raise ServiceError(f"{service} did not answer ({error}).") from None

        return call

    def serve_action(self, action: str, kind: str, take: Callable[[Any, Callable[[str], None]], None]) -> None:
        def accept(handle: Any) -> None:
            def finish(error: str) -> None:
                end = handle.set_aborted if error else handle.set_succeeded
                end(with_outcome(message_class(f"{kind}Result")(), error))

            handle.set_accepted()
            take(handle.get_goal(), finish)

        self._servers.append(actionlib.ActionServer(action, message_class(f"{kind}Action"), accept, auto_start=False))
        self._servers[-1].start()

    def serve(self, service: str, kind: str, answer: Callable[[Any], Mapping[str, Any]]) -> None:
        make = service_class(kind)
        rospy.Service(service, make, lambda request: filled(make._response_class(), answer(request)))

    def message(self, kind: str, fields: Mapping[str, Any]) -> Any:
        return filled(message_class(kind)(), fields)

    def parameter(self, name: str) -> Any:
        """Return a parameter from the master, or None. This blocks."""
        return rospy.get_param(name, None)

    def age(self, stamp: Any) -> float:
        return 0.0 if stamp.is_zero() else (rospy.Time.now().to_nsec() - stamp.to_nsec()) / 1e9

    def stamp(self, age: float = 0.0) -> Any:
        return rospy.Time.from_sec(max(rospy.get_time() - age, 0.0))

    def close(self) -> None:
        time.sleep(_FLUSH_S)
        with suppress(OSError):  # the master may be gone
            rospy.signal_shutdown("closed")


def _require_master(timeout: float) -> None:
    """Refuse to start without a master, for which rospy would wait for ever."""
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(timeout)
    try:
        rosgraph.Master("/vla_rl").getPid()
    except (OSError, ValueError, HTTPException, XmlRpcError, rosgraph.MasterException) as error:
        raise InputError(
            f"No ROS master answers at {rosgraph.get_master_uri()} ({error}). Launch the arm's controller first, or "
            "set ROS_MASTER_URI to its master."
        ) from None
    finally:
        socket.setdefaulttimeout(before)

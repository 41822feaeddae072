"""The bridge, the safety layer and the virtual Franka in one process, on a simulated clock."""

from collections.abc import Callable
from typing import Any, cast

from vla_rl.contracts import EnvSpec
from vla_rl.process import Channel
from vla_rl_robot.bridge import Bridge
from vla_rl_robot.client import BridgeClient
from vla_rl_robot.env import FrankaEnv
from vla_rl_robot.rpc import RpcProcess
from vla_rl_robot.settings import FrankaSettings
from vla_rl_robot.virtual_franka.arm import TICK_S, VirtualArm
from vla_rl_robot.virtual_franka.relay import ChannelDriver

_INSTANT_S = 1e-9  # times that are nearer than this are the same


class _InProcess:
    """Stands in for an `RpcProcess` by calling `target` directly."""

    def __init__(self, target: object, now: Callable[[], float]) -> None:
        self._target, self._now = target, now

    def ask(self, method: str, *arguments: Any) -> Any:
        if method == "report":
            arguments = (self._now(), *arguments)
        return getattr(self._target, method)(*arguments)

    tell = ask


class Lockstep:
    """A virtual Franka whose time passes only while the robot waits, so that episodes repeat exactly.

    `env` is the `Robot`, and `arm` the `VirtualArm` behind it. This object also serves as the client's `Clock` and as
    the driver's `Channel`.
    """

    def __init__(self, config: FrankaSettings, spec: EnvSpec) -> None:
        self.config, self.time = config, 0.0
        self._arm_ticks = self._bridge_ticks = 0
        self.arm = VirtualArm(config, lambda *message: self.driver.take(*message))
        self.bridge = Bridge(config, self._connect)
        bridge, scene = (cast(RpcProcess, _InProcess(each, self.monotonic)) for each in (self.bridge, self.arm))
        client = BridgeClient(config, bridge, clock=self)
        client.connect()
        self.env = FrankaEnv(config, spec, client, scene)

    def monotonic(self) -> float:
        return self.time

    def sleep(self, seconds: float) -> None:
        end, period = self.time + seconds, 1 / self.config.control_hz
        while True:
            bridge_due, arm_due = (self._bridge_ticks + 1) * period, (self._arm_ticks + 1) * TICK_S
            if min(bridge_due, arm_due) > end + _INSTANT_S:
                break
            if bridge_due <= arm_due + _INSTANT_S:  # first, since a real bridge ticks as soon as an action comes
                self.time, self._bridge_ticks = max(self.time, bridge_due), self._bridge_ticks + 1
                self._tick_bridge()
            else:
                self.time, self._arm_ticks = max(self.time, arm_due), self._arm_ticks + 1
                self.arm.tick(self.time)
        self.time = max(self.time, end)

    def waiting(self) -> bool:
        return False

    def send(self, message: tuple[str, Any]) -> None:
        self.arm.receive(*message)

    def _tick_bridge(self) -> None:
        self.bridge.tick(self.time)

    def _connect(self, say: Callable[[str], None]) -> ChannelDriver:
        self.driver = ChannelDriver(say, cast(Channel, self), self.config)
        return self.driver

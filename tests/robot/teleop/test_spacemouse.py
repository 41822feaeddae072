"""pyspacemouse and easyhid are the real ones. Only hidapi's C functions are replaced, by a queue of USB reports."""

import struct
import time
from collections import deque
from importlib.util import find_spec

import numpy as np
import pytest

from tests.robot.lockstep import robot_config
from vla_rl.contracts import InputError
from vla_rl_robot.settings import TeleopConfig
from vla_rl_robot.teleop.devices import DeviceReader, SpaceMouse
from vla_rl_robot.teleop.inputs import open_inputs

pytestmark = pytest.mark.skipif(not find_spec("pyspacemouse"), reason="needs `make install`")
COMPACT, WIRELESS, PRO = 0xC635, 0xC62E, 0xC632
FULL = 350


class Hidapi:
    def __init__(self, ffi):
        self._ffi, self.product, self.plugged, self.permitted, self.reports = ffi, COMPACT, True, True, deque()
        self.handles, self.held = 0, None

    def push(self, x=0, y=0, z=0, rx=0, ry=0, rz=0):
        """In USB's frame: x to the right, y towards the user, z down, and right-handed turns."""
        if self.product == COMPACT:
            self.reports.extend([struct.pack("<B3h", 1, x, y, z), struct.pack("<B3h", 2, rx, ry, rz)])
        else:
            self.reports.append(struct.pack("<B6h", 1, x, y, z, rx, ry, rz))

    def press(self, *masks):
        self.reports.extend(struct.pack("<BI", 3, mask) for mask in masks)

    def hid_enumerate(self, vendor, product):
        self._path = self._ffi.new("char[]", b"spacemouse")
        found = {"path": self._path, "vendor_id": 0x256F, "product_id": self.product}
        return self._ffi.new("struct hid_device_info*", found) if self.plugged else self._ffi.NULL

    def hid_open_path(self, path):
        self.handles += self.permitted
        return self.permitted

    def hid_close(self, device):
        self.handles -= 1

    def hid_read(self, device, buffer, size):
        if not self.plugged:
            return -1
        report = self.reports.popleft()[:size] if self.reports else b""
        if self.held and not report:
            self.push(**self.held)
        self._ffi.memmove(buffer, report, len(report))
        return len(report)

    def hid_free_enumeration(self, *_):
        pass

    hid_set_nonblocking = hid_free_enumeration


@pytest.fixture
def usb(monkeypatch):
    from easyhid import easyhid

    monkeypatch.setattr(easyhid, "hidapi", Hidapi(easyhid.ffi))
    return easyhid.hidapi


@pytest.fixture
def connect(usb):
    desks = []
    yield lambda **keys: desks.append(Desk(**keys)) or desks[-1]
    for desk in desks:
        desk.reader.close()


class Desk:
    def __init__(self, **keys):
        self.said, self.stops, self.now = [], [], 0.0
        self.reader = DeviceReader(TeleopConfig("spacemouse", **keys), SpaceMouse, self.said.append, self.stops.append)

    def wait(self, seconds=0.01, each=lambda: None):
        for _ in range(round(seconds / 0.01)):
            self.now += 0.01
            each()
            self.reader.poll(self.now)
        return self

    @property
    def motion(self):
        return np.zeros(6) if self.reader.twist is None else self.reader.twist.motion


@pytest.mark.parametrize("product", [COMPACT, WIRELESS])
def test_the_tool_follows_the_cap_for_a_person_behind_the_base(usb, connect, product):
    usb.product = product
    desk = connect().wait(0.3)
    away, left, up = {"y": -FULL}, {"x": -FULL}, {"z": -FULL}
    for axis, push in enumerate([away, left, up, {"ry": -FULL}, {"rx": -FULL}, {"rz": -FULL}]):
        usb.push(**push)
        assert desk.wait().motion == pytest.approx(np.eye(6)[axis])


def test_axes_can_be_swapped_reversed_and_left_out_and_motion_rises_from_the_dead_zone(usb, connect):
    desk = connect(axes=(1, 0, 2, None, None, 5), scales=(-1, 1, 0.5, 1, 1, 1), dead_zone=0.2).wait(0.3)
    usb.push(x=-FULL * 6 // 10, y=-FULL // 10, z=-2 * FULL, rx=FULL)
    assert desk.wait().motion == pytest.approx([-0.5, 0, 0.5, 0, 0, 0])


def test_an_axis_that_is_pushed_from_the_start_counts_only_after_it_was_let_go(usb, connect):
    desk = connect().wait(0.03).wait(1.0, lambda: usb.push(z=FULL, rz=FULL))
    assert not desk.motion.any()
    usb.push(rz=FULL)
    usb.push(z=FULL, rz=FULL)
    assert desk.wait().motion == pytest.approx([0, 0, -1, 0, 0, 0])


@pytest.mark.parametrize("product", [COMPACT, WIRELESS, PRO])
def test_the_side_buttons_close_and_open_once_a_press_however_short(usb, connect, product):
    usb.product = product
    desk = connect().wait(0.3)
    usb.press(1, 0, 2)
    assert desk.wait(1.0).said == ["close", "open"]


def test_a_button_that_is_given_a_word_loses_its_own_and_an_unknown_one_is_refused(usb, connect):
    with pytest.raises(InputError, match=r"robot.teleop.buttons.stop: 'menu'.*left, right"):
        connect(buttons={"stop": "menu"})
    assert usb.handles == 0
    desk = connect(buttons={"gripper": "LEFT", "open": None}).wait(0.3)
    usb.press(1, 2, 0)
    assert desk.wait().said == ["gripper"]


@pytest.mark.parametrize("cause", ["was unplugged", "fell silent"])
def test_losing_it_while_it_steers_holds_the_arm_and_it_counts_again_from_rest(usb, connect, cause):
    desk = connect().wait(0.3).wait(1.0, lambda: usb.push(x=FULL))
    assert desk.motion.any()
    assert not desk.stops
    usb.plugged = cause != "was unplugged"
    assert not desk.wait(0.22).motion.any()
    assert desk.stops == [f"a SpaceMouse that {cause} while it steered"]
    usb.plugged = True
    assert not desk.wait(2.0, lambda: usb.push(x=FULL)).motion.any()
    usb.push()
    usb.push(x=FULL)
    assert desk.wait().motion.any()


def test_silence_at_rest_is_no_loss_and_unplugging_it_at_rest_holds_nothing(usb, connect, capsys):
    desk = connect().wait(0.3)
    usb.push(x=FULL)
    usb.push()
    desk.wait(5.0)
    assert "SpaceMouse fell" not in capsys.readouterr().out
    usb.plugged = False
    assert not desk.wait(3.0).stops
    assert capsys.readouterr().out.count("The SpaceMouse was unplugged") == 1


@pytest.mark.parametrize(
    ("lacking", "advice"), [("plugged", "Plug one in"), ("permitted", 'idVendor}=="256f"'), ("hidapi", "apt-get")]
)
def test_what_is_lacking_is_named(usb, monkeypatch, lacking, advice):
    setattr(usb, lacking, False)
    if lacking == "hidapi":
        monkeypatch.setattr("easyhid.easyhid.hidapi", object())
    with pytest.raises(InputError, match=advice), open_inputs(TeleopConfig("spacemouse"), pytest.fail, pytest.fail):
        pass


@pytest.mark.slow
def test_beside_a_running_bridge_it_steers_at_the_speed_limit_and_unplugging_it_holds_the_arm(usb, capsys):
    patient = (f"robot.safety.{each}_timeout=10" for each in ("state", "frame", "policy", "tick"))
    with robot_config("robot.teleop.device=spacemouse", *patient).open() as robot:
        client, deadline = robot.client, time.monotonic() + 60
        client.arm()
        time.sleep(0.5)  # in which it is seen at rest
        usb.press(1)
        usb.held = {"z": -FULL}
        assert client.wait_until(lambda _: np.any(client.operator.motion) or time.monotonic() > deadline)
        assert client.operator.motion == pytest.approx([0, 0, 0.1 * 0.1 / 0.05, 0, 0, 0])  # 0.1 m/s for 0.1 s
        assert client.operator.closed
        usb.plugged = False
        assert not client.wait_until(lambda _: time.monotonic() > deadline)
    said = capsys.readouterr().out
    assert "Buttons of the SpaceMouse: left = close, right = open" in said
    assert "Stopped by a SpaceMouse that was unplugged while it steered" in said
    assert usb.handles == 0

"""A 3Dconnexion SpaceMouse, through pyspacemouse."""

import math

from vla_rl.contracts import InputError, require_extra
from vla_rl_robot.teleop.device import Device, DeviceLostError, Reading

# It reports all the time while its cap is pushed, and not at all at rest. So silence is rest after a report of
# zeros or none at all, and a lost radio link after any other.
_SILENT_S = 0.2
_AT_REST = 0.05
_QUEUE = 64  # reports that Linux keeps for a reader
_SIDE_BUTTONS = (("left", "right"), ("menu", "fit"), ("btn_1", "btn_2"))  # the models' names for their first two


class SpaceMouse(Device):
    name = "SpaceMouse"

    def __init__(self) -> None:
        require_extra("robot", "robot.teleop.device=spacemouse", "pyspacemouse")
        import pyspacemouse

        try:
            found = pyspacemouse.get_connected_devices()
        except RuntimeError as error:
            raise InputError(
                "robot.teleop.device=spacemouse needs the hidapi library. Run `sudo apt-get install libhidapi-hidraw0`."
            ) from error
        if not found:
            raise InputError("robot.teleop.device=spacemouse, but no SpaceMouse is connected. Plug one in.")
        self._readings: list[Reading] = []
        try:
            self._mouse = pyspacemouse.open(
                callback=lambda state: self._readings.append(
                    Reading([state.x, state.y, state.z, state.roll, state.pitch, state.yaw], list(state.buttons))
                ),
                axis_convention=pyspacemouse.AxisConvention.ROS,
            )
        except RuntimeError as error:
            vendor = pyspacemouse.get_device_specs()[found[0]].vendor_id
            raise InputError(
                f"The {found[0]} cannot be opened, most likely for lack of permission. Write\n"
                f'  KERNEL=="hidraw*", ATTRS{{idVendor}}=="{vendor:04x}", MODE="0660", GROUP="plugdev"\n'
                "into /etc/udev/rules.d/70-spacemouse.rules, join that group, and plug it in again."
            ) from error
        self.buttons = [name.lower() for name in self._mouse.info.button_names]
        sides = next((pair for pair in _SIDE_BUTTONS if set(pair) <= set(self.buttons)), ())
        self.default_words = dict(zip(("close", "open"), sides, strict=False))
        self._latest = Reading([0.0] * 6, [0] * len(self.buttons))
        self._opened, self._heard = math.inf, -math.inf

    def read(self, now: float) -> list[Reading]:
        from easyhid import HIDException

        self._readings, self._opened = [], min(self._opened, now)
        try:
            for count in range(_QUEUE):
                self._mouse.read()  # one report
                if len(self._readings) == count:
                    break
        except HIDException as error:
            raise DeviceLostError("was unplugged") from error
        if self._readings:
            self._latest, self._heard = self._readings[-1], now
        elif now - self._heard > _SILENT_S and max(map(abs, self._latest.axes)) > _AT_REST:
            raise DeviceLostError("fell silent")
        if now - self._opened < _SILENT_S:  # the library's first zeros are no measurement
            return []
        return self._readings or [self._latest]

    def close(self) -> None:
        self._mouse.close()

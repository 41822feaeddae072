"""The layer that every command passes through on its way to a Franka. Needs only NumPy, and runs on Python 3.8.

A bridge makes one `Supervisor`, calls `tick` at 10 to 1000 Hz and publishes the `command` that comes back. A
command is always a position, of the tool or of the joints. Joint velocities are integrated here, because a
velocity that outlives its bridge would never stop.

The guarantees are about commands; how closely the arm follows is up to its controller. Where two conflict, the
earlier one wins:

1. Nothing is sent before the operator first arms, nor ever in a dry run.
2. A command is within the *lead* of the latest usable measurement, so a dead bridge leaves at most that to
   travel. A blocked arm makes the command wait. An arm that is pushed away from the command causes a hold, and
   one that is pushed away from a hold drags it along. A load that the controller's stiffness cannot carry at
   that distance therefore sinks.
3. A `Fault` holds the measured pose from the same tick on. That pose is latched once, even if it lies outside
   the workspace, and only arming ends a hold.
4. Commands keep to the workspace box and the rotation bound, and joint commands to the joint range. An arm that
   is armed outside one of these goes no further out, and the bound closes in behind it as it returns.
5. Commands keep to the speed, acceleration and jerk limits, however irregular the ticks.

4 and 5 never conflict. 5 gives way at two moments only, when a hold begins or is dragged and on arming: the
command then steps towards the measured pose. That relaxes an impedance controller, but a driver for a stiff
position interface must brake by its own means there.

What cannot be commanded is watched instead. With pose targets the controller chooses the joints, so a measured
joint that nears its stop causes a hold, and joint rates are not limited. With joint commands the tool's box,
rotation bound and speeds apply through the arm's kinematics, but its acceleration and jerk are limited only
through the joints', and a hold keeps to the joints' lead alone. Only the tool's origin is kept in the box: not
the elbow, the fingers or what they carry. None of this replaces the emergency stop.
"""

from vla_rl_robot.safety.config import SafetyConfig
from vla_rl_robot.safety.messages import ArmState, Decision, Fault, Mode, Reason, Space
from vla_rl_robot.safety.supervisor import Supervisor

__all__ = ["ArmState", "Decision", "Fault", "Mode", "Reason", "SafetyConfig", "Space", "Supervisor"]

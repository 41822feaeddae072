"""The layer that every command passes through on its way to a Franka. Needs only NumPy, and runs on Python 3.8.

A bridge makes one `Supervisor`, calls `tick` at 10 to 1000 Hz and publishes the `command` that comes back. A
command is always a position, of the tool or of the joints. Joint velocities are integrated here, because a
velocity that outlives its bridge would never stop.

docs/safety.md states the guarantees. They are about commands; how closely the arm follows is up to its controller.
When a hold or a rest begins, the command steps to the measured pose. That relaxes an impedance controller, but a
driver for a stiff position interface would have to brake by its own means there.
"""

from vla_rl_robot.safety.config import SafetyConfig
from vla_rl_robot.safety.messages import ArmState, Decision, Fault, LimitCounts, Mode, Reason, Space
from vla_rl_robot.safety.supervisor import Supervisor

__all__ = ["ArmState", "Decision", "Fault", "LimitCounts", "Mode", "Reason", "SafetyConfig", "Space", "Supervisor"]

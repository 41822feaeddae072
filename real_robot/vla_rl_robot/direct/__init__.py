"""A Franka without ROS: libfranka through franky, and cameras through OpenCV or librealsense."""

from vla_rl_robot.direct.driver import FrankaDirectConfig

__all__ = ["FrankaDirectConfig"]

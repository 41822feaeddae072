# @package _global_
defaults: [_any, _self_]
robot:
  _target_: vla_rl_robot.ros2.FrankaRos2Config
  safety: {arm: fr3}  # franka_ros2 drives no other

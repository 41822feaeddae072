# @package _global_
# Never run with its real assets, which are on NVIDIA's server. See docs/isaac.md.
sim:
  _target_: vla_rl_sims.isaac.IsaacConfig
  suite: IsaacContrib-Stack-Cube-Franka-IK-Rel-Visuomotor
  instruction: stack the red cube on the blue cube, then the green cube on the red cube
  success: terminations/success
  max_steps: 600
  cameras:
    scene: scene/table_cam
    wrist: scene/wrist_cam
  state:
    eef_pos: policy/eef_pos
    eef_quat: policy/eef_quat
    finger_pos: policy/gripper_pos
    joint_pos: scene/robot/joint_pos[0:7]  # policy/joint_pos is measured from the default pose
  action:
    size: 7
    space: cartesian
    frame: base
    mode: delta
    rotation: axis_angle
    metres_per_unit: 0.5
    radians_per_unit: 0.5
    rate_hz: 20
    gripper_close: -1
    gripper_open: 1

# @package _global_
# Never run with its real assets, which are on NVIDIA's server. See docs/isaac.md.
sim:
  _target_: vla_rl_sims.isaac.IsaacConfig
  suite: vla_rl_sims.isaac.lift:VlaRl-Lift-Cube-Franka
  instruction: lift the cube
  success: terminations/success
  max_steps: 250
  cameras:
    scene: scene/table_cam
    wrist: scene/wrist_cam
  state:
    eef_pos: scene/ee_frame/target_pos_w[0:3]
    eef_quat: scene/ee_frame/target_quat_w[0:4]
    finger_pos: gripper_pos
    joint_pos: scene/robot/joint_pos[0:7]
  action:
    size: 7
    space: cartesian
    frame: base
    mode: delta
    rotation: axis_angle
    metres_per_unit: 0.5
    radians_per_unit: 0.5
    rate_hz: 50
    gripper_close: -1
    gripper_open: 1

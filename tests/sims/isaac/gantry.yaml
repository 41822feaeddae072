defaults:
  - sim: isaac
sim:
  suite: tests.sims.isaac.gantry:Gantry
  instruction: reach the red block
  success: terminations/reached
  max_steps: 20
  cameras:
    scene: scene/front
    wrist: scene/wrist
  image_size: 64
  state:
    eef_pos: scene/tool/target_pos_w[0:3]
    eef_quat: policy/pose[3:7]
    finger_pos: policy/fingers
    joint_pos: scene/robot/joint_pos[0:6]
  action:
    size: 7
    space: cartesian
    frame: base
    mode: delta
    rotation: axis_angle
    metres_per_unit: 0.05
    radians_per_unit: 0.5
    rate_hz: 20
    gripper_close: -1
    gripper_open: 1

# A Franka as DROID sets it up, for policies trained on that dataset: see docs/pi0.md. Never run on a real arm.
defaults:
  - robot: franka_ros2
robot:
  # DROID's "velocity" of 1 is a target 0.2 rad away. The policy's share says how much of that its soft arm moved.
  action: {space: joint, mode: delta, rate_hz: 15, radians_per_unit: 0.2, gripper_close: 1, gripper_open: 0}
  max_steps: 600
  image_size: 224
  image_fit: pad
  reset:
    path: [0, -0.628319, 0, -2.513274, 0, 1.884956, 0]
  safety:
    reference: [0.923880, 0.382683, 0, 0]  # a Franka Hand in the reset pose: down, and turned by 45°
    max_rotation: 1.6  # to a level tool; DROID has no bound

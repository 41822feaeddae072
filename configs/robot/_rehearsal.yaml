# @package _global_
# The virtual Franka. Its limits are a real arm's, but for the room that the tabletop's tasks need.
robot:
  virtual: true
  unattended: true
  image_size: 64
  safety:
    box_low: [0.25, -0.35, 0.015]  # the fingertips reach 9 mm below the tool, and more when it tilts
    box_high: [0.72, 0.35, 0.45]
    max_rotation: 1.5

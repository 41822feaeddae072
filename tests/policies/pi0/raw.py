"""What LIBERO gives, for both sides of a comparison. Imports neither LeRobot nor vla-rl."""

import numpy as np

INSTRUCTIONS = ("open the drawer", "put the black bowl on the plate next to the stove", "push the plate")


def raw_observation(seed=0):
    """robosuite's output for each instruction, stacked. Its frames are upside down."""
    random, rows = np.random.default_rng(seed), len(INSTRUCTIONS)
    # Near half a turn about x, with both signs, as for a gripper that points down.
    quat = np.array([[1.0, 0, 0, 0], [-1.0, 0, 0, 0], [1.0, 0, 0, 0]]) + random.normal(0, 0.2, (rows, 4))
    return {
        "agentview_image": random.integers(0, 256, (rows, 64, 64, 3), dtype=np.uint8),
        "robot0_eye_in_hand_image": random.integers(0, 256, (rows, 64, 64, 3), dtype=np.uint8),
        "robot0_eef_pos": random.normal(0, 0.3, (rows, 3)),
        "robot0_eef_quat": quat / np.linalg.norm(quat, axis=1, keepdims=True),
        "robot0_gripper_qpos": random.uniform(-0.04, 0.04, (rows, 2)),
        "robot0_gripper_qvel": random.normal(size=(rows, 2)),
        "robot0_joint_pos": random.normal(size=(rows, 7)),
        "robot0_joint_vel": random.normal(size=(rows, 7)),
    }

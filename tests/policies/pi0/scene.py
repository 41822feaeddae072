"""A LIBERO-like spec and observations, and ways to use and edit a checkpoint. Imports no LeRobot."""

import json
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from vla_rl.contracts import ActionSpec, EnvSpec, Observation, Task
from vla_rl_policies.pi0 import Pi0Config

CPU = torch.device("cpu")
INSTRUCTIONS = ("open the drawer", "put the black bowl on the plate next to the stove", "push the plate")
SPEC = EnvSpec(
    simulator="libero",
    suite="libero_goal",
    tasks=tuple(Task(index, f"task_{index}", text, 100) for index, text in enumerate(INSTRUCTIONS)),
    cameras={"scene": (64, 64), "wrist": (64, 64)},
    state={"eef_pos": 3, "eef_quat": 4, "finger_pos": 2, "joint_pos": 7},
    action=ActionSpec(),
)
TABLETOP = replace(SPEC, simulator="tabletop", action=ActionSpec(rate_hz=10))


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


def observation(seed=0):
    """`raw_observation(seed)` as our simulators report it."""
    raw = raw_observation(seed)
    images = {"scene": raw["agentview_image"][:, ::-1], "wrist": raw["robot0_eye_in_hand_image"][:, ::-1]}
    state = {
        "eef_pos": raw["robot0_eef_pos"],
        "eef_quat": raw["robot0_eef_quat"],
        "finger_pos": raw["robot0_gripper_qpos"],
        "joint_pos": raw["robot0_joint_pos"],
    }
    return Observation(images, state, INSTRUCTIONS)


def load(folder, spec=SPEC, device=CPU, **settings):
    return Pi0Config(path=str(folder), **settings).load(spec, device)


def noise(policy):
    shape = (len(INSTRUCTIONS), policy.horizon, policy.width)
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(policy.device)


@torch.no_grad()
def act(policy, seen=None):
    """Plain Euler steps from t = 1 to t = 0."""
    context, x, steps = policy.encode(seen or observation()), noise(policy), policy.denoising_steps
    for step in range(steps):
        x = x - policy(context, x, torch.full((len(x),), 1 - step / steps, device=x.device)) / steps
    return policy.to_env(x, context)


@contextmanager
def edit_json(path):
    values = json.loads(path.read_text())
    yield values
    path.write_text(json.dumps(values))


@contextmanager
def edit_step(path, name):
    with edit_json(path) as pipeline:
        yield next(step for step in pipeline["steps"] if step["registry_name"] == name)


@contextmanager
def edit_tensors(path):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    yield tensors
    save_file(tensors, path)

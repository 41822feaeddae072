"""A LIBERO-like spec and observations, and ways to use and edit a checkpoint. Imports no LeRobot."""

import json
from contextlib import contextmanager
from dataclasses import replace

import torch
from safetensors.torch import load_file, save_file

from tests.policies.pi0.raw import INSTRUCTIONS, raw_observation
from vla_rl.contracts import ActionSpec, EnvSpec, Observation, Task
from vla_rl_policies.pi0 import Pi0Config, Pi05Config

CONFIGS = {"pi0": Pi0Config, "pi05": Pi05Config}
CPU = torch.device("cpu")
SPEC = EnvSpec(
    simulator="libero",
    suite="libero_goal",
    tasks=tuple(Task(index, f"task_{index}", text, 100) for index, text in enumerate(INSTRUCTIONS)),
    cameras={"scene": (64, 64), "wrist": (64, 64)},
    state={"eef_pos": 3, "eef_quat": 4, "finger_pos": 2, "joint_pos": 7},
    action=ActionSpec(),
)
TABLETOP = replace(SPEC, simulator="tabletop", action=ActionSpec(rate_hz=10))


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


def load(folder, spec=SPEC, device=CPU, kind="pi0", **settings):
    return CONFIGS[kind](path=str(folder), **settings).load(spec, device)


def noise(policy):
    shape = (len(INSTRUCTIONS), policy.horizon, policy.width)
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(policy.device)


def context_of(policy, seen=None):
    return policy.condition(policy.encode(seen or observation()))


def train_a_little(policy):
    generator = torch.Generator().manual_seed(2)
    for weight in policy.trainable().values():
        weight.data.add_(0.01 * torch.randn(weight.shape, generator=generator))
    return policy


def saved(policy, folder, how="save"):
    folder.mkdir()
    getattr(policy, how)(folder)
    return folder


@torch.no_grad()
def act(policy, seen=None):
    """Plain Euler steps from t = 1 to t = 0."""
    context, x, steps = context_of(policy, seen), noise(policy), policy.denoising_steps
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

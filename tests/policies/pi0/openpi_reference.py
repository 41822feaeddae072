"""openpi's files and its LIBERO transforms, stated in NumPy around LeRobot's port of its network."""

import json
import shutil

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_model
from scipy.spatial.transform import Rotation
from transformers import AutoTokenizer

from tests.policies.pi0 import upstream

STATISTICS = "assets/physical-intelligence/libero/norm_stats.json"
PALIGEMMA = "paligemma_with_expert.paligemma"


def skeleton(lerobot_folder):
    """A module with the weights, names and tied embedding of openpi's `PI0Pytorch`."""
    root = torch.nn.Module()
    for key, tensor in load_file(lerobot_folder / "model.safetensors").items():
        *path, leaf = key.removeprefix("model.").replace("vision_tower.", "vision_tower.vision_model.").split(".")
        module = root
        for name in path:
            if not hasattr(module, name):
                module.add_module(name, torch.nn.Module())
            module = getattr(module, name)
        module.register_parameter(leaf, torch.nn.Parameter(tensor.clone()))
    embedding = root.get_parameter(f"{PALIGEMMA}.model.language_model.embed_tokens.weight")
    root.get_submodule(f"{PALIGEMMA}.lm_head").weight = embedding
    return root


def norm_stats(relative, padded):
    """With one nearly constant action, on which the epsilon shows."""
    random, values = np.random.default_rng(0), {}
    for feature, size in (("state", 8), ("actions", 7)):
        mean, std = random.uniform(-0.3, 0.3, size), random.uniform(0.3, 0.8, size)
        mean[3] += {"state": 3.0, "actions": -3.0 * relative}[feature]
        if feature == "actions":
            mean[4], std[4] = 0.0, 1e-6
        columns = {"mean": mean, "std": std, "q01": mean - 2 * std, "q99": mean + 1.5 * std}
        values[feature] = {name: [*column.tolist(), *[0.0] * (32 - size) * padded] for name, column in columns.items()}
    return values


def write(folder, lerobot_folder, statistics, place=STATISTICS, horizon=None):
    """With a `horizon`, as the converter does; without, as the PyTorch trainer does."""
    (folder / place).parent.mkdir(parents=True)
    (folder / place).write_text(json.dumps({"norm_stats": statistics}))
    save_model(skeleton(lerobot_folder), folder / "model.safetensors")
    if horizon is None:
        (folder / "metadata.pt").write_bytes(b"a pickle that must stay unread")
    else:
        variants = {"paligemma_variant": "gemma_2b", "action_expert_variant": "gemma_300m"}
        config = {"action_dim": 32, "action_horizon": horizon, **variants, "precision": "bfloat16"}
        (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(lerobot_folder / "vla_rl_sizes.json", folder)
    return folder


def resize_with_pad(frame):
    image, canvas = Image.fromarray(frame), Image.new("RGB", (224, 224))
    ratio = max(image.width / 224, image.height / 224)
    image = image.resize((int(image.width / ratio), int(image.height / ratio)), resample=Image.BILINEAR)
    canvas.paste(image, (int((224 - image.width) / 2), int((224 - image.height) / 2)))
    return np.asarray(canvas)


def rotation_vector(quat):
    """robosuite's: it keeps the quaternion's sign, so the angle may pass π."""
    shortest = Rotation.from_quat(quat).as_rotvec()
    return shortest * (1 - 2 * np.pi / np.linalg.norm(shortest)) if quat[3] < 0 else shortest


def act(lerobot_folder, statistics, raw, prompts, noise, quantiles, relative, state_in_prompt):
    """What openpi's LIBERO client and server make of robosuite's `raw` observations."""
    rotations = np.stack([rotation_vector(quat) for quat in raw["robot0_eef_quat"]])
    state = np.concatenate([raw["robot0_eef_pos"], rotations, raw["robot0_gripper_qpos"]], axis=1)
    of_state, of_actions = (
        {name: np.array(column[:size]) for name, column in statistics[feature].items()}
        for feature, size in (("state", 8), ("actions", 7))
    )
    if quantiles:
        normalised = (state - of_state["q01"]) / (of_state["q99"] - of_state["q01"] + 1e-6) * 2 - 1
    else:
        normalised = (state - of_state["mean"]) / (of_state["std"] + 1e-6)

    tokenizer, policy = AutoTokenizer.from_pretrained(lerobot_folder / "tokenizer"), upstream.load(lerobot_folder)
    tokens = np.zeros((len(prompts), 200 if policy.name == "pi05" else 48), dtype=np.int64)
    lengths = []
    for row, prompt in enumerate(prompts):
        text = prompt.strip().replace("_", " ").replace("\n", " ")
        if state_in_prompt:
            bins = np.clip(np.floor((normalised[row] + 1) * 128), -1, 255).astype(int)
            ids = tokenizer.encode(f"Task: {text}, State: {' '.join(map(str, bins))};\nAction: ")
        else:
            ids = tokenizer.encode(text) + tokenizer.encode("\n")
        tokens[row, : len(ids)] = ids
        lengths.append(len(ids))
    text_mask = np.arange(tokens.shape[1]) < np.array(lengths)[:, None]

    cameras = [raw["agentview_image"], raw["robot0_eye_in_hand_image"], np.zeros_like(raw["agentview_image"])]
    frames = [np.stack([resize_with_pad(frame[::-1, ::-1].copy()) for frame in camera]) for camera in cameras]
    images = [torch.from_numpy(each / 255 * 2 - 1).float().permute(0, 3, 1, 2) for each in frames]
    inputs = [images, [torch.full((len(prompts),), seen) for seen in (True, True, False)]]
    inputs += [torch.from_numpy(tokens), torch.from_numpy(text_mask)]
    if policy.name == "pi0":
        inputs.append(torch.from_numpy(np.pad(normalised, ((0, 0), (0, 24)))).float())
    for name, buffer in policy.named_buffers():
        if name.endswith("inv_freq"):  # openpi casts the whole model to bfloat16 before it serves it
            buffer.copy_(buffer.bfloat16())
    policy.config.chunk_size = noise.shape[1]
    actions = policy.eval().model.sample_actions(*inputs, noise=noise.clone(), num_steps=10).numpy()[..., :7]

    if quantiles:
        actions = (actions + 1) / 2 * (of_actions["q99"] - of_actions["q01"] + 1e-6) + of_actions["q01"]
    else:
        actions = actions * (of_actions["std"] + 1e-6) + of_actions["mean"]
    if relative:
        actions[..., :6] += state[:, None, :6]
    return actions

"""Faults as users meet them: in a checkpoint's files, or in a dataset. `benchmarks/doctor.py` uses them too."""

import json
import shutil
from dataclasses import replace

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from vla_rl.contracts import Observation
from vla_rl.data.config import DataConfig
from vla_rl.data.demonstration import Demonstration
from vla_rl.data.lerobot.writer import DatasetWriter, plain_conventions
from vla_rl.data.reading import read_demonstrations
from vla_rl_policies.mini.config import BASE


def _flip(*roles, **flips):
    def plant(conventions, weights):
        for role in roles:
            conventions["cameras"][role].update(flips)

    return plant


def _swap(conventions, weights):
    (one, first), (other, second) = conventions["cameras"].items()
    conventions["cameras"] = {other: first, one: second}


def _bgr(conventions, weights):
    """The network that the same training gives on frames from OpenCV."""
    for name in weights:
        if name.endswith("features.0.0.weight"):
            weights[name] = weights[name].flip(1)


def _actions(coordinates, scale, offset=0.0):
    """The statistics of a dataset whose actions are `scale * action + offset`."""

    def plant(conventions, weights):
        weights["action_scale"][coordinates] *= scale
        weights["action_mean"][coordinates] = scale * weights["action_mean"][coordinates] + offset

    return plant


def _absolute(conventions, weights):
    """The statistics of a dataset of target positions."""
    weights["action_mean"][:3], weights["action_scale"][:3] = weights["state_mean"][:3], weights["state_scale"][:3] / 4


def _other_robot(conventions, weights):
    other = "mini" if conventions["action"]["rate_hz"] == 20 else "libero_mini"
    theirs = load_file(BASE / other / "model.safetensors")
    weights.update({name: theirs[name] for name in ("state_mean", "state_scale")})


def _both(*plants):
    return lambda conventions, weights: [plant(conventions, weights) for plant in plants]


_rotate = _flip("scene", "wrist", mirror=True, upside_down=True)

CHECKPOINTS = {
    "rotated frames": (_rotate, {"camera orientation"}),
    "mirrored frames": (_flip("scene", "wrist", mirror=True), {"camera orientation"}),
    "wrist upside down": (_flip("wrist", upside_down=True), {"camera orientation"}),
    "swapped cameras": (_swap, {"camera roles"}),
    "BGR": (_bgr, {"colour order"}),
    "inverted gripper": (_actions(-1, -1.0), {"gripper"}),
    "gripper from 0 to 1": (_actions(-1, 0.5, 0.5), {"gripper"}),
    "another robot's statistics": (_other_robot, {"state statistics"}),
    "state in another order": (lambda conventions, _: conventions["state"].reverse(), {"state layout"}),
    "actions in metres": (_actions(slice(3), 0.05), {"action scale"}),
    "actions 4 times too large": (_actions(slice(3), 4.0), {"action scale"}),
    "actions 4 times too small": (_actions(slice(3), 0.25), {"action scale"}),
    "actions off centre": (_actions(slice(3), 1.0, 0.8), {"action offset"}),
    "y reversed": (_actions(1, -1.0), {"action axes"}),
    "absolute for delta": (_absolute, {"action mode"}),
    "a missing tensor": (lambda _, weights: weights.pop("head.outputs.bias"), {"checkpoint"}),
    "a weight of NaN": (lambda _, weights: weights["head.outputs.bias"][0].fill_(torch.nan), {"checkpoint"}),
    "swapped, rotated and inverted": (
        _both(_swap, _rotate, _actions(-1, -1.0)),
        {"camera roles", "camera orientation", "gripper"},
    ),
}
"""By name: how to plant it, and the checks that should call it a fault."""


def faulty_checkpoint(fault, folder, base="mini"):
    shutil.copytree(BASE / base, folder)
    manifest, weights = json.loads((folder / "vla_rl.json").read_text()), load_file(folder / "model.safetensors")
    weights = {name: each.clone() for name, each in weights.items()}
    CHECKPOINTS[fault][0](manifest["conventions"], weights)
    (folder / "vla_rl.json").write_text(json.dumps(manifest))
    save_file({name: each.contiguous() for name, each in weights.items()}, folder / "model.safetensors")
    return folder


def _frames(change):
    return lambda seen, actions: (replace(seen, images=change(seen.images)), actions)


def _each(axes):
    return _frames(lambda images: {role: np.flip(frames, axes).copy() for role, frames in images.items()})


def _times(*factors, plus=0.0):
    return lambda seen, actions: (seen, actions * np.float32(factors) + np.float32(plus))


def _targets(seen: Observation, actions):
    return seen, np.concatenate([seen.state["eef_pos"] + 0.05 * actions[:, :3], actions[:, 3:]], axis=1)


DATASETS = {
    "rotated frames": (_each((1, 2)), "data orientation"),
    "mirrored frames": (_each(2), "data orientation"),
    "swapped cameras": (_frames(lambda seen: {"scene": seen["wrist"], "wrist": seen["scene"]}), "data camera roles"),
    "BGR": (_each(3), "data colour order"),
    "inverted gripper": (_times(1, 1, 1, 1, 1, 1, -1), "data gripper"),
    "gripper from 0 to 1": (_times(1, 1, 1, 1, 1, 1, 0.5, plus=[0] * 6 + [0.5]), "data gripper"),
    "actions in metres": (_times(0.05, 0.05, 0.05, 0.5, 0.5, 0.5, 1), "data action scale"),
    "actions twice too large": (_times(2, 2, 2, 1, 1, 1, 1), "data action scale"),
    "y reversed": (_times(1, -1, 1, 1, 1, 1, 1), "data action axes"),
    "absolute for delta": (_targets, "data action mode"),
}
"""Likewise. Most also fail their replay."""


def faulty_dataset(fault, source, folder):
    data = read_demonstrations(DataConfig(str(source)))
    writer = DatasetWriter(folder, data.spec, plain_conventions(data.spec), video=False)
    for each in data.episodes:
        seen, actions = DATASETS[fault][0](each.observations(), each.actions)
        writer.add(Demonstration.in_memory("", seen, actions, episode=each.episode, success=True))
    writer.publish()
    return folder


def as_foreign(source, folder):
    """The arguments for a copy of a dataset that, like another library's, does not know its start states."""
    shutil.copytree(source, folder)
    (folder / "meta/vla_rl.json").unlink()
    return f"data.path={folder}", f"data.conventions={folder / 'meta/conventions.json'}"

"""Teaching the backbone where the named things are. No action and no reward is kept or learned from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from vla_rl.contracts import Env, Episode, Observation
from vla_rl_policies.mini.policy import MiniPolicy

_FINE = 0.04  # metres: offsets are linear within this distance and logarithmic beyond
_FIRST_INDEX = 10**6  # clear of the layouts that `collect` demonstrates
_BATCH = 64


@dataclass(frozen=True)
class Glimpses:
    observation: Observation
    labels: np.ndarray  # [N, LANDMARKS, SIGHT]


def sight_labels(landmarks: np.ndarray, observation: Observation) -> np.ndarray:
    """Offsets from the tool, and yaws relative to it with a square's symmetry (zero if any yaw will do)."""
    offsets = landmarks[..., :3] - observation.state["eef_pos"][:, None]
    forward = Rotation.from_quat(observation.state["eef_quat"]).apply([1.0, 0.0, 0.0])
    turns = 4 * (landmarks[..., 3:] - np.arctan2(forward[:, 1], forward[:, 0])[:, None, None])
    labels = np.concatenate([np.arcsinh(offsets / _FINE), np.sin(turns), np.cos(turns)], axis=2)
    return np.nan_to_num(labels).astype(np.float32)


def gather(env: Env, frames: int, split: str, rng: np.random.Generator, hold: int = 1) -> list[Glimpses]:
    """Labelled frames. A clumsy expert, often shoved, moves the arm so that they cover mishaps too.

    Each action is repeated `hold` times, for an arm that moves little in one.
    """
    spec, slots = env.spec, list(range(env.slots))
    indices = count(_FIRST_INDEX)

    def start(slots: list[int]) -> None:  # a slot keeps its task, since building another may take seconds
        tasks = [spec.tasks[slot * len(spec.tasks) // env.slots].index for slot in slots]
        env.reset(slots, [Episode(spec.suite, task, split, next(indices)) for task in tasks])

    start(slots)
    shoves = np.zeros((env.slots, spec.action.size))
    kept: list[Glimpses] = []
    while len(kept) * env.slots < frames:
        actions = env.expert_actions(slots, imperfection=1.0)
        fresh = rng.normal(size=shoves.shape) * [0.7, 0.7, 0.5, 0.15, 0.15, 0.4, 0.8]
        shoves = np.where(rng.random((env.slots, 1)) < 0.12, fresh, 0.5 * shoves)
        step = env.step(slots, (actions + shoves)[:, None].repeat(hold, axis=1))
        if rng.random() < 0.6 * hold:  # neighbouring frames teach little
            kept.append(Glimpses(step.observation, sight_labels(env.landmarks(slots), step.observation)))
        ended = np.flatnonzero(step.terminated | step.truncated | (rng.random(env.slots) < 0.02)).tolist()
        if ended:
            start(ended)
    return kept


def pretrain(
    policy: MiniPolicy,
    data: Sequence[Glimpses],
    steps: int,
    rng: np.random.Generator,
    report: Callable[[int, float], None],
) -> None:
    """Fit the backbone to the labels, calling `report(step, loss)` after each step, then freeze it."""
    backbone = policy.backbone.requires_grad_(True).train()
    optimizer = torch.optim.AdamW(backbone.parameters(), weight_decay=0.02, betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, max_lr=4e-3, total_steps=steps, pct_start=0.05, cycle_momentum=False
    )
    weights = torch.tensor([1.0, 1.0, 1.0, 0.2, 0.2])
    for step in range(steps):
        batch = _draw(data, rng)
        errors = policy.look(batch.observation)[0] - torch.from_numpy(batch.labels)
        loss = (weights * errors.abs()).mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(backbone.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        report(step, loss.item())
    backbone.requires_grad_(False).eval()


@torch.no_grad()
def position_errors(policy: MiniPolicy, data: Sequence[Glimpses]) -> np.ndarray:
    """Metres `[N, LANDMARKS]` between the estimated and the true positions."""
    misses = [
        np.sinh(policy.look(part.observation)[0].numpy()[..., :3]) - np.sinh(part.labels[..., :3]) for part in data
    ]
    return _FINE * np.linalg.norm(np.concatenate(misses), axis=2)


def _draw(data: Sequence[Glimpses], rng: np.random.Generator) -> Glimpses:
    parts = [data[n] for n in rng.integers(len(data), size=_BATCH)]
    rows = [int(rng.integers(len(part.labels))) for part in parts]
    return Glimpses(
        Observation.concat([part.observation.take([row]) for part, row in zip(parts, rows, strict=True)]),
        np.stack([part.labels[row] for part, row in zip(parts, rows, strict=True)]),
    )

"""Rebuild the few-shot bases from scratch: `python -m vla_rl_policies.mini.rebuild FOLDER`.

The backbone first learns where the named objects are, from frames that the simulator labels. That stage uses no action
and no reward. Each head then learns from one demonstration of each task.
"""

import argparse
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np
import torch
from rich.progress import Progress
from scipy.spatial.transform import Rotation

import vla_rl
from vla_rl.contracts import Env, Episode, Observation
from vla_rl.policy import TRAINED_IN
from vla_rl.storage import replacing
from vla_rl_policies.mini.policy import HEADS, MiniPolicy, new_policy, with_new_head

_LINEAR_RANGE = 0.04  # metres: offsets are linear within this distance and logarithmic beyond
_FIRST_INDEX = 10**6  # clear of the layouts that `collect` demonstrates
_BATCH = 64

_HELD_OUT_FRAMES = 2_000
_SPECIALIST_DEMONSTRATIONS = 5  # per task
_PERCEPTION_STEPS, _HEAD_STEPS = 8_000, 3_000


@dataclass(frozen=True)
class BaseRecipe:
    """The data and the heads from which the bases of one simulator are built."""

    arguments: tuple[str, ...]
    frames: Mapping[str, int]  # the number of labelled frames, by suite
    kinds: Mapping[str, str]  # the head of each base, by the base's name
    horizon: int = 4
    hold: int = 1  # see `gather`
    specialists: tuple[str, ...] = ()  # suites for each of which the flow base is fine-tuned
    slots: int = 128  # that gather frames at once


_LIBERO = BaseRecipe(
    ("recipe=libero_mini", "sim.tasks=null"), {"libero_object": 30_000}, {"libero_mini": "mini"}, 8, 3, slots=40
)


BASE_RECIPES = {
    "tabletop": BaseRecipe(
        (),
        {"reach": 6_000, "pick_place": 50_000, "stack": 20_000, "insert": 14_000},
        {kind: kind for kind in HEADS},
        specialists=("insert",),
    ),
    "randomised": BaseRecipe(("sim.randomise=true",), {"pick_place": 120_000}, {"mini_randomised": "mini"}),
    "libero": _LIBERO,
    "libero_blind": replace(
        _LIBERO, arguments=(*_LIBERO.arguments, "sim.renderer=none"), kinds={"libero_blind": "mini"}
    ),
}


@dataclass(frozen=True)
class LabelledFrames:
    observation: Observation
    labels: np.ndarray  # [N, LANDMARKS, POSE_SIZE]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for each base's checkpoint: new, or an earlier rebuild's")
    parser.add_argument(
        "--sim", choices=BASE_RECIPES, default="tabletop", help="libero_blind has no cameras: a baseline"
    )
    parser.add_argument("--scale", type=float, default=1.0, help="of the frames and the training steps")
    parser.add_argument("--work", type=Path, help="a new folder in which to keep the stages")
    options = parser.parse_args()
    bases = {name for recipe in BASE_RECIPES.values() for name in recipe.kinds}
    bases |= {f"mini_{suite}" for recipe in BASE_RECIPES.values() for suite in recipe.specialists}
    if options.folder.exists() and {path.name for path in options.folder.iterdir()} - bases:
        parser.error(f"{options.folder} holds other files than mini checkpoints. Choose another folder.")
    if options.scale < 0.005 or (options.work and options.work.exists()):
        parser.error("--scale must be at least 0.005, and --work must not exist yet.")
    recipe = BASE_RECIPES[options.sim]
    with tempfile.TemporaryDirectory() as scratch:
        pretrained = train_backbone(recipe, options.scale)
        folder, work = options.folder.resolve(), options.work or Path(scratch)
        train_heads(recipe, pretrained, folder, work, options.scale)
        for suite in recipe.specialists:
            train_specialist(suite, folder, work, options.scale)
    print(f"Wrote {options.folder}")


def train_backbone(recipe: BaseRecipe, scale: float) -> MiniPolicy:
    """Return a policy whose backbone is trained and whose head is not."""
    rng = np.random.default_rng(0)
    specs, data = [], []
    held_out: dict[str, list[LabelledFrames]] = {}
    for suite, frames in recipe.frames.items():
        print(f"Gathering labelled frames of {suite}.")
        with vla_rl.make_env(*recipe.arguments, sim={"suite": suite, "slots": recipe.slots}, device="cpu") as opened:
            env = opened.batched
            data += gather(env, round(scale * frames), "train", rng, recipe.hold)
            held_out[suite] = gather(env, round(scale * _HELD_OUT_FRAMES), "val", rng, recipe.hold)
            specs.append(env.spec)
    policy, steps = new_policy(specs, recipe.horizon), round(scale * _PERCEPTION_STEPS)
    policy.fit_state_statistics(part.observation for part in data)
    print(f"Teaching the backbone where the named objects are, in {steps} steps.")
    with Progress(transient=True) as bars:
        bar = bars.add_task("Perception", total=steps)
        pretrain(policy, data, steps, rng, lambda _, loss: bars.update(bar, advance=1, description=f"loss {loss:.3f}"))
    for suite, part in held_out.items():
        thing, goal = 1000 * np.median(position_errors(policy, part), axis=0)
        print(f"{suite}: median error on val layouts {thing:.1f} mm for the object, {goal:.1f} mm for its goal")
    return policy


def train_heads(recipe: BaseRecipe, pretrained: MiniPolicy, folder: Path, work: Path, scale: float) -> None:
    """Train each head on the same single demonstration of each task, and write the bases to `folder`."""
    for suite in recipe.frames:
        vla_rl.collect(*recipe.arguments, f"sim.suite={suite}", f"data.path={work / suite}", "data.episodes_per_task=1")
    data = f"data.path={[str(work / suite) for suite in recipe.frames]}"
    for name, kind in recipe.kinds.items():
        untrained = work / f"{name}-untrained"
        (pretrained if kind == pretrained.kind else with_new_head(pretrained, kind)).save(untrained)
        _fine_tune(untrained, data, folder / name, work, scale)


def train_specialist(suite: str, folder: Path, work: Path, scale: float) -> None:
    """Fine-tune the flow base in `folder` on more demonstrations of `suite`."""
    data = f"data.path={work / f'more-{suite}'}"
    vla_rl.collect(f"sim.suite={suite}", data, f"data.episodes_per_task={_SPECIALIST_DEMONSTRATIONS}")
    _fine_tune(folder / "mini", data, folder / f"mini_{suite}", work, scale)


def gather(env: Env, frames: int, split: str, rng: np.random.Generator, hold: int = 1) -> list[LabelledFrames]:
    """Collect labelled frames, while a noisy expert with random pushes moves the arm so that they cover mistakes.

    Each action is repeated `hold` times, for an arm that moves little in one step.
    """
    spec, slots = env.spec, list(range(env.slots))
    indices = count(_FIRST_INDEX)

    def start(slots: list[int]) -> None:  # a slot keeps its task, since building another may take seconds
        tasks = [spec.tasks[slot * len(spec.tasks) // env.slots].index for slot in slots]
        env.reset(slots, [Episode(spec.suite, task, split, next(indices)) for task in tasks])

    start(slots)
    pushes = np.zeros((env.slots, spec.action.size))
    kept: list[LabelledFrames] = []
    while len(kept) * env.slots < frames:
        actions = env.expert_actions(slots, imperfection=1.0)
        fresh = rng.normal(size=pushes.shape) * [0.7, 0.7, 0.5, 0.15, 0.15, 0.4, 0.8]
        pushes = np.where(rng.random((env.slots, 1)) < 0.12, fresh, 0.5 * pushes)
        step = env.step(slots, (actions + pushes)[:, None].repeat(hold, axis=1))
        if rng.random() < 0.6 * hold:  # neighbouring frames teach little
            kept.append(LabelledFrames(step.observation, pose_labels(env.landmarks(slots), step.observation)))
        ended = np.flatnonzero(step.terminated | step.truncated | (rng.random(env.slots) < 0.02)).tolist()
        if ended:
            start(ended)
    return kept


def pose_labels(landmarks: np.ndarray, observation: Observation) -> np.ndarray:
    """Labels `[B, LANDMARKS, POSE_SIZE]`: each landmark's offset and yaw, relative to the tool.

    The yaw has a square's symmetry, and its sine and cosine are both zero if any yaw will do.
    """
    offsets = landmarks[..., :3] - observation.state["eef_pos"][:, None]
    forward = Rotation.from_quat(observation.state["eef_quat"]).apply([1.0, 0.0, 0.0])
    turns = 4 * (landmarks[..., 3:] - np.arctan2(forward[:, 1], forward[:, 0])[:, None, None])
    labels = np.concatenate([np.arcsinh(offsets / _LINEAR_RANGE), np.sin(turns), np.cos(turns)], axis=2)
    return np.nan_to_num(labels).astype(np.float32)


def pretrain(
    policy: MiniPolicy,
    data: Sequence[LabelledFrames],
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
        batch = _sample_batch(data, rng)
        errors = policy.run_backbone(batch.observation)[0] - torch.from_numpy(batch.labels)
        loss = (weights * errors.abs()).mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(backbone.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        report(step, loss.item())
    backbone.requires_grad_(False).eval()


@torch.no_grad()
def position_errors(policy: MiniPolicy, data: Sequence[LabelledFrames]) -> np.ndarray:
    """The distances `[N, LANDMARKS]` in metres between the estimated and the true positions."""
    misses = [
        np.sinh(policy.run_backbone(part.observation)[0].numpy()[..., :3]) - np.sinh(part.labels[..., :3])
        for part in data
    ]
    return _LINEAR_RANGE * np.linalg.norm(np.concatenate(misses), axis=2)


def _sample_batch(data: Sequence[LabelledFrames], rng: np.random.Generator) -> LabelledFrames:
    parts = [data[n] for n in rng.integers(len(data), size=_BATCH)]
    rows = [int(rng.integers(len(part.labels))) for part in parts]
    return LabelledFrames(
        Observation.concat([part.observation.take([row]) for part, row in zip(parts, rows, strict=True)]),
        np.stack([part.labels[row] for part, row in zip(parts, rows, strict=True)]),
    )


def _fine_tune(start: Path, data: str, base: Path, work: Path, scale: float) -> None:
    steps = f"sft.steps={round(scale * _HEAD_STEPS)}"
    summary = vla_rl.sft(f"policy.path={start}", data, steps, f"run.dir={work / base.name}", "device=cpu")
    with replacing(base) as aside:
        shutil.copytree(summary.dir / "policy", aside, ignore=shutil.ignore_patterns(TRAINED_IN))


if __name__ == "__main__":
    main()

"""Planning a load: all of a policy but its weights, chosen from its checkpoint and checked against the environment."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vla_rl.contracts import Conventions, Conversion, EnvSpec, InputError
from vla_rl.hub import split_reference
from vla_rl.policy import PRESETS, MissingConventions, Motion, load_conventions
from vla_rl.storage import damaged
from vla_rl_policies.config import demonstrated_conventions, with_demonstrated_range
from vla_rl_policies.openvla.checkpoint import (
    ACTION_HEAD,
    BIDIRECTIONAL,
    CAUSAL,
    L1,
    PARALLEL,
    PROPRIO,
    SEQUENTIAL,
    OpenVLACheckpoint,
    OpenVLAManifest,
    path_advice,
)
from vla_rl_policies.openvla.statistics import (
    Bounds,
    choose_dataset,
    demonstration_samples,
    measure_statistics,
    no_statistics_error,
    other_suite_caveats,
    refit_statistics,
)

TOKENIZER = "tokenizer.json"
QUESTION, ANSWER = "In: What action should the robot take to", "?\nOut:"
START, STOP, SPACE = "<s>", "</s>", "▁"  # Llama's 1, 2 and 29871

_MAX_PROMPT_TOKENS = 1024  # with the patches of a few cameras, that fills the 2,048 positions of OpenVLA's training

_SUITES = ("spatial", "object", "goal", "10")
PUBLISHED = {
    SEQUENTIAL: {f"libero_{suite}": f"openvla/openvla-7b-finetuned-libero-{suite}" for suite in _SUITES},
    PARALLEL: {
        **{f"libero_{suite}": f"Haozhan72/Openvla-oft-SFT-libero-{suite}-traj1" for suite in _SUITES},
        "libero_10": "Haozhan72/Openvla-oft-SFT-libero10-traj1",
    },
    L1: {f"libero_{suite}": f"moojink/openvla-7b-oft-finetuned-libero-{suite}" for suite in _SUITES},
}
"""The published LIBERO checkpoints, by kind and suite."""

OFT_HORIZON = 8  # a constant of OFT's code for LIBERO, which no checkpoint stores
ASSUMED_CONVENTIONS = (
    "The checkpoint does not state its conventions, so those of OpenVLA's LIBERO datasets are assumed, with the "
    "wrist camera only if it has proprioception. Confirm them with policy.conventions=libero, or give a file."
)
ASSUMED_ATTENTION = (
    "The checkpoint does not state its attention, so OFT's bidirectional one is assumed. Confirm it with "
    "policy.attention=bidirectional, or give causal if it was trained on unmodified transformers or flash attention."
)


class PromptTokenizer:
    """Turns instructions into the token ids of OpenVLA's prompt, with the checkpoint's tokenizer.json."""

    def __init__(self, checkpoint: OpenVLACheckpoint, spec: EnvSpec) -> None:
        from tokenizers import Tokenizer

        path = checkpoint.folder / TOKENIZER
        try:
            self._tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # the Rust library raises a bare Exception
            raise damaged(path, " ".join(str(error).split())[:160]) from error
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        special_ids: list[Any] = [self._tokenizer.token_to_id(mark) for mark in (START, STOP, SPACE)]
        if None in special_ids:
            raise damaged(path, f"it is not Llama's: it lacks {START}, {STOP} or {SPACE}")
        self.start, self.stop, self._space = special_ids
        prompts = [self.ids(task.instruction) for task in spec.tasks]
        highest, limit = max(max(ids) for ids in (special_ids, *prompts)), checkpoint.architecture.action_ids.stop
        if highest >= limit:
            raise damaged(path, f"it gives token {highest}, and the model has {limit}")
        self._length = max(map(len, prompts), default=0)

    def __call__(self, instructions: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Return the left-padded ids `[B, T]` that follow the start token, and a mask that is false on padding."""
        prompts = [self.ids(text) for text in instructions]
        length = max(self._length, *map(len, prompts))
        padded = torch.from_numpy(np.array([[-1] * (length - len(ids)) + ids for ids in prompts]))
        return padded.clamp(min=0), padded >= 0

    def ids(self, instruction: str) -> list[int]:
        tokens = _tokenise(self._tokenizer, instruction)
        if len(tokens) > _MAX_PROMPT_TOKENS:
            raise InputError(
                f"The instruction '{instruction[:40]}...' makes a prompt of {len(tokens)} tokens, and the policy reads "
                f"at most {_MAX_PROMPT_TOKENS}. Shorten it."
            )
        # In training a space followed the colon, and became a token of its own before the first action.
        return [*tokens, self._space]


@dataclass(frozen=True)
class OpenVLAPlan:
    """All that is needed to build a policy, checked against the environment."""

    checkpoint: OpenVLACheckpoint
    manifest: OpenVLAManifest
    prompts: PromptTokenizer
    action: Bounds
    state: Bounds | None  # None: no proprioception
    train: str
    caveats: tuple[str, ...] = ()  # for this run only
    conversion: Conversion = Conversion()  # noqa: RUF009 - it is frozen
    new_robot: bool = False  # the L1 head and the state projector may have another robot's sizes, or be absent


def make_plan(
    checkpoint: OpenVLACheckpoint,
    manifest: OpenVLAManifest,
    train: str,
    spec: EnvSpec,
    motions: Sequence[Motion],
    new_robot: bool,
) -> OpenVLAPlan:
    """Check the checkpoint against `spec`. `motions` give all statistics of a `new_robot`, else those that misfit."""
    conversion = manifest.conventions.conversion(spec)
    _check_inputs(checkpoint, manifest, new_robot)
    if motions:
        manifest = replace(manifest, conventions=with_demonstrated_range(manifest.conventions, spec))
    if new_robot:
        manifest, demonstrated = demonstration_samples(replace(manifest, statistics=None, continuous=()), spec, motions)
        dataset, caveats = spec.suite, tuple(text for samples in demonstrated.values() for text in samples.outliers())
        checkpoint = replace(checkpoint, statistics={dataset: measure_statistics(demonstrated, manifest, len(motions))})
    else:
        dataset = _stored_dataset(checkpoint, manifest, spec)
        caveats = () if manifest.statistics else other_suite_caveats(dataset, spec)
    if motions and not new_robot:
        bounds, earlier = _bounds(checkpoint, dataset, manifest, spec), manifest.continuous
        manifest, demonstrated = demonstration_samples(manifest, spec, motions)
        unfit = [index for index in manifest.continuous if index not in earlier]
        entry, changes = refit_statistics(checkpoint.statistics[dataset], bounds, demonstrated, unfit)
        checkpoint = replace(checkpoint, statistics=checkpoint.statistics | {dataset: entry})
        caveats += changes
    bounds, prompts = _bounds(checkpoint, dataset, manifest, spec), PromptTokenizer(checkpoint, spec)
    return OpenVLAPlan(
        checkpoint, manifest, prompts, bounds["action"], bounds.get("proprio"), train, caveats, conversion, new_robot
    )


def default_path(kind: str, spec: EnvSpec) -> str:
    if spec.simulator != "libero" or spec.suite not in PUBLISHED[kind]:
        raise InputError(f"No published {kind} checkpoint fits {spec.choice} on {spec.suite}. {path_advice(kind)}")
    return PUBLISHED[kind][spec.suite]


def assume_manifest(
    checkpoint: OpenVLACheckpoint, kind: str, given: Conventions | None, spec: EnvSpec
) -> OpenVLAManifest:
    """The manifest of a checkpoint that another library wrote, with a caveat for each guess."""
    known = split_reference(checkpoint.source)[0] in PUBLISHED[kind].values()
    if given is None and not known and spec.simulator != "libero":
        raise MissingConventions(
            f"{checkpoint.name} does not say what its cameras and actions mean, and there is no usual answer "
            f"for {spec.choice}. Give policy.conventions=FILE; docs/openvla.md shows how to write it."
        )
    caveats = [ASSUMED_CONVENTIONS] if kind == SEQUENTIAL else [ASSUMED_CONVENTIONS, ASSUMED_ATTENTION]
    horizon, attention = (1, CAUSAL) if kind == SEQUENTIAL else (OFT_HORIZON, BIDIRECTIONAL)
    conventions = given or read_conventions("libero", checkpoint, kind)
    return OpenVLAManifest(kind, conventions, horizon, horizon, attention, caveats=() if known else tuple(caveats))


def read_conventions(name: str, checkpoint: OpenVLACheckpoint, kind: str) -> Conventions:
    """Load `policy.conventions`, and drop inputs that the checkpoint lacks. A file keeps all its cameras."""
    conventions = load_conventions(name)
    if checkpoint.part(PROPRIO) or needs_new_head(checkpoint, kind):
        return conventions
    count = len(checkpoint.manifest.conventions.cameras) if checkpoint.manifest else 1
    cameras = list(conventions.cameras.items())[: count if name in PRESETS else None]
    return replace(conventions, cameras=dict(cameras), state=())


def dataset_conventions(
    kind: str, spec: EnvSpec, motions: Sequence[Motion], has_state: bool, first: str = "scene"
) -> Conventions:
    """The demonstrations' conventions, with the camera `first` in front. OpenVLA itself sees only that one."""
    conventions = demonstrated_conventions(spec, motions)
    cameras = sorted(conventions.cameras.items(), key=lambda pair: pair[0] != first)
    if not cameras:
        raise InputError(f"{kind} needs a camera, and is given none. policy=mini_blind learns from the state alone.")
    state = conventions.state if has_state else ()
    return replace(conventions, cameras=dict(cameras[: 1 if kind == SEQUENTIAL else None]), state=state)


def needs_new_head(checkpoint: OpenVLACheckpoint, kind: str) -> bool:
    """Whether the checkpoint is a base model that must get a new L1 head, which only `sft` allows."""
    return kind == L1 and checkpoint.manifest is None and not checkpoint.part(ACTION_HEAD)


@lru_cache(maxsize=4096)  # a server may be sent any number of instructions
def _tokenise(tokenizer: Any, instruction: str) -> list[int]:
    return tokenizer.encode(f"{QUESTION} {instruction.lower()}{ANSWER}", add_special_tokens=False).ids


def _stored_dataset(checkpoint: OpenVLACheckpoint, manifest: OpenVLAManifest, spec: EnvSpec) -> str:
    dataset = choose_dataset(checkpoint, manifest.statistics, spec.suite)
    action = manifest.conventions.action
    if dataset is None:
        raise no_statistics_error(checkpoint, spec.suite)
    if checkpoint.manifest is None and (action.space != "cartesian" or action.indices("joints")):
        raise InputError(
            f"The conventions give {checkpoint.name} {action.space} actions. OpenVLA-OFT scales those "
            "and their grippers in another way, which is not supported. Use a checkpoint with Cartesian actions."
        )
    return dataset


def _bounds(checkpoint: OpenVLACheckpoint, dataset: str, manifest: OpenVLAManifest, spec: EnvSpec) -> dict[str, Bounds]:
    sizes = {"action": manifest.conventions.action.size, "proprio": manifest.conventions.state_size(spec)}
    return {part: Bounds.read(checkpoint, dataset, part, size) for part, size in sizes.items() if size}


def _check_inputs(checkpoint: OpenVLACheckpoint, manifest: OpenVLAManifest, new_robot: bool) -> None:
    cameras, state = manifest.conventions.cameras, manifest.conventions.state
    single = manifest.kind == SEQUENTIAL
    if len({camera.key for camera in cameras.values()}) < max(len(cameras), 1) or (single and len(cameras) > 1):
        raise InputError(
            f"The conventions feed the cameras {', '.join(cameras) or '(none)'}, but {manifest.kind} sees "
            f"{'exactly one' if single else 'one or more, each with a `key` of its own'}. "
            "Correct policy.conventions=; docs/openvla.md shows how."
        )
    if new_robot:
        return
    if checkpoint.part(PROPRIO) and not state:
        raise InputError(
            f"{checkpoint.name} has a {PROPRIO}, but the conventions give it no state. "
            "List the fields that it was trained on under `state` in policy.conventions=."
        )
    for name, needed in ((ACTION_HEAD, manifest.kind == L1), (PROPRIO, bool(state))):
        if needed and not checkpoint.part(name):
            raise InputError(f"{checkpoint.name} lacks the file of its {name}. Copy or download it again.")

"""The settings of `policy=pi0` and `policy=pi0_tiny`.

Importing LeRobot takes over ten seconds and the weights are gigabytes, so all that a checkpoint's small
files can show to be wrong is refused before either.
"""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from vla_rl.contracts import Conventions, EnvSpec, InputError
from vla_rl.contracts.errors import require, require_extra
from vla_rl.policy import FlowPolicy, PolicyConfig
from vla_rl.policy.conventions import LIBERO, load_conventions
from vla_rl_policies.pi0.checkpoint import ADVICE, Checkpoint, Manifest
from vla_rl_policies.pi0.fit import check_fit
from vla_rl_policies.pi0.tiny import tiny_conventions, write_tiny_checkpoint
from vla_rl_policies.pi0.tokenizer import find_tokenizer
from vla_rl_policies.pi0.weights import WeightsFile
from vla_rl_policies.precision import PRECISIONS

PUBLISHED = {"libero": ("lerobot/pi0_libero_finetuned", LIBERO)}
"""By simulator: the default checkpoint and its conventions."""

_LONGEST_DEFAULT_CHUNK = 10  # checkpoints often say 50, which is seconds of acting blind
_ASSUMED_LIBERO = (
    "The checkpoint does not state its conventions, so those of LeRobot's LIBERO datasets are assumed. "
    "Confirm them with policy.conventions=libero, or give a file."
)


@dataclass
class Pi0Config(PolicyConfig):
    """A π0 checkpoint in LeRobot's layout."""

    conventions: str | None = None  # "libero" or a YAML or JSON file; null: the checkpoint's
    tokenizer: str | None = None  # a folder or a Hub name; null: the checkpoint's
    precision: str = "auto"  # of the frozen backbone: auto, float32 or bfloat16

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.precision in PRECISIONS, "policy.precision", self.precision, " or ".join(PRECISIONS))

    def load(self, spec: EnvSpec, device: torch.device) -> FlowPolicy:
        require_extra("lerobot", "policy=pi0", "lerobot", "transformers")
        given = self._given_conventions(spec)
        if self.path is None and spec.simulator not in PUBLISHED:
            raise InputError(f"No published pi0 checkpoint fits sim={spec.simulator}. {ADVICE}")
        checkpoint = Checkpoint.find(self.path or PUBLISHED[spec.simulator][0])
        return self._open(checkpoint, given, spec, device)

    def _given_conventions(self, spec: EnvSpec) -> Conventions | None:
        if self.conventions is None:
            return None
        conventions = load_conventions(self.conventions)
        conventions.check(spec)
        return conventions

    def _open(
        self, checkpoint: Checkpoint, given: Conventions | None, spec: EnvSpec, device: torch.device
    ) -> FlowPolicy:
        manifest = self._settle(checkpoint, given, spec)
        caveats = check_fit(checkpoint, manifest.conventions, spec)
        tokenizer = find_tokenizer(self.tokenizer, checkpoint)
        weights = WeightsFile(checkpoint.find_weights())

        from vla_rl_policies.pi0.loader import load_policy

        return load_policy(checkpoint, manifest, weights, tokenizer, spec, device, caveats)

    def _settle(self, checkpoint: Checkpoint, given: Conventions | None, spec: EnvSpec) -> Manifest:
        """Each value from the settings, else from our manifest, else from LeRobot's config."""
        config = checkpoint.config
        stored = checkpoint.manifest or Manifest(
            conventions=given or _foreign_conventions(checkpoint, spec),
            chunk=min(config["n_action_steps"], _LONGEST_DEFAULT_CHUNK),
            denoising_steps=config["num_inference_steps"],
            precision=self.precision,
            caveats=() if _published_conventions(checkpoint) else (_ASSUMED_LIBERO,),
        )
        return Manifest(
            conventions=given or stored.conventions,
            chunk=self.choose_chunk(stored.chunk, config["chunk_size"]),
            denoising_steps=self.denoising_steps or stored.denoising_steps,
            precision=stored.precision if self.precision == "auto" else self.precision,
            caveats=tuple(text for text in stored.caveats if not (given and text == _ASSUMED_LIBERO)),
        )


@dataclass
class Pi0TinyConfig(Pi0Config):
    """π0's code on small random weights, to try a setup without a download or a GPU."""

    def load(self, spec: EnvSpec, device: torch.device) -> FlowPolicy:
        require_extra("lerobot", "policy=pi0_tiny", "lerobot", "transformers")
        given = self._given_conventions(spec)
        if self.path is not None:
            checkpoint = Checkpoint.find(self.path)
            if checkpoint.sizes is None:
                raise InputError(f"{self.path} holds a full-size pi0, not pi0_tiny. Use policy=pi0.")
            return self._open(checkpoint, given, spec, device)
        with tempfile.TemporaryDirectory() as folder:
            write_tiny_checkpoint(Path(folder), given or tiny_conventions(spec), spec)
            return self._open(replace(Checkpoint.find(folder), source=None), given, spec, device)


def _published_conventions(checkpoint: Checkpoint) -> Conventions | None:
    return next((known for name, known in PUBLISHED.values() if name == checkpoint.source), None)


def _foreign_conventions(checkpoint: Checkpoint, spec: EnvSpec) -> Conventions:
    if known := _published_conventions(checkpoint):
        return known
    if spec.simulator == "libero":
        return LIBERO
    raise InputError(
        f"{checkpoint.name} does not say what its cameras, state and actions mean, and there is no usual "
        f"answer for sim={spec.simulator}. Give policy.conventions=FILE; docs/pi0.md shows how to write it."
    )

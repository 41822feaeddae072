"""For the GPU benchmarks: π0, π0.5 and SmolVLA with random weights, and LeRobot's own policy as their baseline."""

import io
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from lerobot.policies.smolvla.configuration_smolvla import SmolVLAConfig
from torch import Tensor

from benchmarks.pi0_stand_ins import lerobot_inputs
from vla_rl.contracts import Conventions, EnvSpec, Observation
from vla_rl.policy import Policy
from vla_rl_policies.lerobot.checkpoint import ACTION, STATE
from vla_rl_policies.lerobot.compatibility import env_conventions
from vla_rl_policies.lerobot.network import write_processors
from vla_rl_policies.lerobot.statistics import centred
from vla_rl_policies.lerobot.tokenizer import write_letter_tokenizer
from vla_rl_policies.pi0 import network as internals
from vla_rl_policies.pi0.checkpoint import PiSizes
from vla_rl_policies.pi0.random_checkpoint import write_random_weights, write_small_files
from vla_rl_policies.smolvla.checkpoint import COPY, IMAGE_MARKS

CONVENTIONS = "conventions.json"

# "full" is the published size. "narrow" has its depth, and so its kernels. "small" is only for trying the code.
_NARROW = {"vision_width": 32, "language_width": 48, "expert_width": 32, "head_size": 16}
_PI_SIZES = {"full": None, "narrow": PiSizes(1536, 27, 18, **_NARROW), "small": PiSizes(1536, 1, 2, **_NARROW)}
_TEXT_KEYS = ("vocab_size", "num_hidden_layers", "hidden_size", "intermediate_size", "head_dim")
_VISION_KEYS = ("image_size", "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
_SMOLVLM_SIZES = {  # SmolVLA keeps the first 16 of SmolVLM2-500M's 32 layers
    "full": ((49280, 16, 960, 2560, 64), (512, 12, 768, 3072, 12)),
    "narrow": ((1536, 16, 120, 128, 8), (128, 12, 32, 64, 2)),
    "small": ((1536, 2, 120, 128, 8), (128, 1, 32, 64, 2)),
}


def write_checkpoint(folder: Path, kind: str, size: str, spec: EnvSpec) -> None:
    """In LeRobot's layout and with its defaults: 50 actions from 10 denoising steps. See `policy_arguments`."""
    folder.mkdir(parents=True, exist_ok=True)
    conventions = env_conventions(spec)
    states, actions = conventions.state_size(spec), conventions.action.size
    statistics = {STATE: centred([0.0] * states, [1.0] * states), ACTION: centred([0.0] * actions, [0.3] * actions)}
    if kind == "smolvla":
        _write_smolvla(folder, size, conventions, states, statistics)
    else:
        settings = {"dtype": torch.bfloat16, "empty_cameras": 1} | (
            {} if size == "full" else {"image_resolution": (56, 56)}
        )
        config = write_small_files(folder, kind, conventions, states, statistics, **settings)
        write_random_weights(folder, config, _PI_SIZES[size])
    (folder / CONVENTIONS).write_text(json.dumps(conventions.to_dict()))  # last, so it shows that the rest is there


def policy_arguments(folder: Path, kind: str) -> list[str]:
    return [f"policy={kind}", f"policy.path={folder}", f"policy.conventions={folder / CONVENTIONS}"]


def _write_smolvla(folder: Path, size: str, conventions: Conventions, states: int, statistics: Any) -> None:
    text_sizes, vision_sizes = _SMOLVLM_SIZES[size]
    text = {"model_type": "llama", "num_attention_heads": 15, "num_key_value_heads": 5}
    text |= dict(zip(_TEXT_KEYS, text_sizes, strict=True))
    vision = {"patch_size": 16} | dict(zip(_VISION_KEYS, vision_sizes, strict=True))
    vlm = {"model_type": "smolvlm", "scale_factor": 4, "pad_token_id": 0, "tie_word_embeddings": False}
    processor = {"processor_class": "SmolVLMProcessor", "image_processor_type": "SmolVLMImageProcessor"}
    write_letter_tokenizer(folder / COPY, **IMAGE_MARKS)
    (folder / COPY / "config.json").write_text(json.dumps(vlm | {"text_config": text, "vision_config": vision}))
    (folder / COPY / "preprocessor_config.json").write_text(json.dumps(processor))
    config = SmolVLAConfig(
        device="cpu",
        vlm_model_name=str(folder / COPY),
        num_vlm_layers=text["num_hidden_layers"],
        resize_imgs_with_padding=(vision["image_size"],) * 2,
        pad_language_to="max_length",
    )
    write_processors(folder, config, conventions, states, config.resize_imgs_with_padding, statistics)
    with torch.random.fork_rng(devices=[]), redirect_stdout(io.StringIO()):
        torch.manual_seed(0)
        network = get_policy_class("smolvla")(config)
    network.model.vlm_with_expert.bfloat16()
    network.save_pretrained(folder)


class Baseline:
    """LeRobot's unmodified policy on the weights of `ours`: in bfloat16 on a GPU, as published and as RLinf runs it.

    Its preprocessing is never timed: `prepare` leaves a batch on the device.
    """

    def __init__(self, folder: Path, ours: Policy) -> None:
        self.device, self._conventions = ours.device, ours.conventions
        config = self.config = PreTrainedConfig.from_pretrained(folder)
        config.device, dtype = str(self.device), torch.bfloat16 if self.device.type == "cuda" else torch.float32
        self._smolvla, policy_class = config.type == "smolvla", get_policy_class(config.type)
        if self._smolvla:
            with redirect_stdout(io.StringIO()):
                self.network = policy_class(config).to(self.device)
            self.network.model.vlm_with_expert.to(dtype)
        else:
            config.dtype, config.train_expert_only = dtype, True
            sizes = PiSizes.read(folder)
            resized = internals.patched_sizes(sys.modules[policy_class.__module__], sizes) if sizes else nullcontext()
            with self.device, resized:  # drawing its starting weights would take the host a minute
                self.network = policy_class(config)
        missing = self.network.load_state_dict(ours.network.state_dict(), strict=False).missing_keys
        if unfilled := [name for name in missing if "lm_head" not in name]:
            raise RuntimeError(f"The policy has no weights for LeRobot's {unfilled[0]} and {len(unfilled) - 1} more.")
        self.network.eval()
        self._steps, self._preprocess = ours.denoising_steps, make_pre_post_processors(config, str(folder))[0]

    def prepare(self, observation: Observation) -> dict[str, Any]:
        batch = self._preprocess(lerobot_inputs(observation, self._conventions))
        return {key: value.to(self.device) if isinstance(value, Tensor) else value for key, value in batch.items()}

    def predict(self, batch: dict[str, Any], steps: int | None = None, noise: Tensor | None = None) -> Tensor:
        setattr(self.config, "num_steps" if self._smolvla else "num_inference_steps", steps or self._steps)
        return self.network.predict_action_chunk(dict(batch), noise=noise)

    def backward(self, batch: dict[str, Any], steps: int) -> None:
        """One pass of an update: the frozen prefix without gradients, and `steps` calls of the expert with them."""

        def with_gradients(denoise: Callable[[], Tensor]) -> Tensor:
            with torch.enable_grad():
                velocity = denoise()
                velocity.square().mean().backward()
            return velocity.detach()

        with self.around_denoising(with_gradients):
            self.predict(batch, steps)

    @contextmanager
    def around_denoising(self, wrapper: Callable[[Callable[[], Tensor]], Tensor]) -> Iterator[None]:
        """Within it, `wrapper` is given each call of LeRobot's `denoise_step` to make."""
        step = self.network.model.denoise_step
        with mock.patch.object(self.network.model, "denoise_step", lambda **given: wrapper(lambda: step(**given))):
            yield

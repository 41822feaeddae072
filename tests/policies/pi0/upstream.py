"""The reference: a small π0 or π0.5 that LeRobot's own code builds, saves, loads and runs. Never imports vla-rl."""

import json
from contextlib import contextmanager

import pytest
import torch
from lerobot.configs import FeatureType, NormalizationMode, PolicyFeature, PreTrainedConfig
from lerobot.envs.utils import preprocess_observation
from lerobot.policies.factory import make_pre_post_processors
from lerobot.policies.pi0 import modeling_pi0
from lerobot.policies.pi0.configuration_pi0 import PI0Config
from lerobot.policies.pi05 import modeling_pi05
from lerobot.policies.pi05.configuration_pi05 import PI05Config
from lerobot.processor import LiberoProcessorStep
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.policies.pi0.raw import INSTRUCTIONS, raw_observation

SIZES = {
    "vocabulary": 32,
    "vision_width": 16,
    "vision_depth": 2,
    "language_width": 48,
    "expert_width": 32,
    "depth": 3,
    "head_size": 8,
}
KINDS = {
    "pi0": (modeling_pi0, modeling_pi0.PI0Policy, PI0Config),
    "pi05": (modeling_pi05, modeling_pi05.PI05Policy, PI05Config),
}
LIBERO_CAMERAS = ("observation.images.image", "observation.images.image2")


@contextmanager
def shrunken():
    """LeRobot's classes at `SIZES`, by a route that shares nothing with ours."""
    backbone, expert = (
        modeling_pi0.PaliGemmaForConditionalGenerationWithPiGemma,
        modeling_pi0.PiGemmaForCausalLM,
    )

    def shrink(decoder, width):
        sizes = {"num_hidden_layers": 3, "head_dim": 8, "vocab_size": 32}
        decoder.update({"hidden_size": width, "intermediate_size": 2 * width, **sizes})
        return decoder

    def small_backbone(config):
        shrink(config.text_config, 48)
        sizes = {"num_hidden_layers": 2, "num_attention_heads": 2, "projection_dim": 48}
        config.vision_config.update({"hidden_size": 16, "intermediate_size": 32, **sizes})
        return backbone(config)

    with pytest.MonkeyPatch.context() as patch:
        for module, *_ in KINDS.values():
            patch.setattr(module, "PaliGemmaForConditionalGenerationWithPiGemma", small_backbone)
            patch.setattr(module, "PiGemmaForCausalLM", lambda config: expert(shrink(config, 32)))
            patch.setattr(module, "get_gemma_config", lambda _: modeling_pi0.GemmaConfig(32, 3, 64, 8, 1, 8))
        yield


def write_tokenizer(folder, first_word=2):
    words = sorted({word for text in INSTRUCTIONS for word in text.split()})
    words += ["Task", "State", "Action", *"\n-:,0123456789"]
    vocabulary = {"<pad>": 0, "<unk>": 1} | {word: first_word + index for index, word in enumerate(words)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[A-Za-z_]+|[^ ]"), "removed", invert=True)  # digit by digit
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(folder)


def write(folder, kind="pi0", mode=None, cameras=LIBERO_CAMERAS, rename_map=None, **settings):
    """Write a checkpoint as LeRobot's trainer does."""
    write_tokenizer(folder / "tokenizer")
    _, policy_class, config_class = KINDS[kind]
    mode = mode or {"pi0": "MEAN_STD", "pi05": "QUANTILES"}[kind]
    inputs = {key: PolicyFeature(FeatureType.VISUAL, (3, 64, 64)) for key in cameras}
    config = config_class(
        input_features=inputs | {"observation.state": PolicyFeature(FeatureType.STATE, (8,))},
        output_features={"action": PolicyFeature(FeatureType.ACTION, (7,))},
        normalization_mapping={
            "VISUAL": NormalizationMode.IDENTITY,
            "STATE": NormalizationMode(mode),
            "ACTION": NormalizationMode(mode),
        },
        text_tokenizer_name=str(folder / "tokenizer"),
        chunk_size=12,
        n_action_steps=12,
        num_inference_steps=5,
        tokenizer_max_length={"pi0": 14, "pi05": 64}[kind],
        device="cpu",
        **{"image_resolution": (42, 42)} | settings,
    )
    with torch.random.fork_rng(devices=[]), shrunken():
        torch.manual_seed(0)
        policy = policy_class(config)
        # The default initial weights are so small that the actions would hardly depend on the observation.
        for weight in policy.parameters():
            scale = weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1
            weight.data += scale * torch.randn_like(weight)
        statistics = {key: _statistics(size) for key, size in (("observation.state", 8), ("action", 7))}
    policy.save_pretrained(folder)
    before, after = make_pre_post_processors(config, dataset_stats=statistics)
    before.steps[0].rename_map = rename_map or {}
    before.save_pretrained(folder)
    after.save_pretrained(folder)
    (folder / "vla_rl_sizes.json").write_text(json.dumps(SIZES))
    return folder


def _statistics(size):
    centre, spread = 0.3 * torch.randn(size), 0.3 + 0.5 * torch.rand(size)
    low, high = centre - 1.5 * spread, centre + spread
    return {"mean": centre, "std": spread, "q01": low, "q99": high, "min": low - 0.2, "max": high + 0.4}


def libero_inputs(seed=0):
    raw = raw_observation(seed)
    formatted = {
        "pixels": {"image": raw["agentview_image"], "image2": raw["robot0_eye_in_hand_image"]},
        "robot_state": {
            "eef": {"pos": raw["robot0_eef_pos"], "quat": raw["robot0_eef_quat"]},
            "gripper": {"qpos": raw["robot0_gripper_qpos"]},
        },
    }
    return LiberoProcessorStep().observation(preprocess_observation(formatted)) | {"task": list(INSTRUCTIONS)}


def load(folder):
    config = PreTrainedConfig.from_pretrained(folder)
    with shrunken():
        return KINDS[config.type][1].from_pretrained(folder, config=config)


def act(folder, noise):
    """LeRobot's actions for `raw_observation()`."""
    policy = load(folder)
    before, after = make_pre_post_processors(policy.config, pretrained_path=str(folder))
    return after(policy.predict_action_chunk(before(libero_inputs()), noise=noise))

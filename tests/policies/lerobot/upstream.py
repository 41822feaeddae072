"""The references: small policies that LeRobot's own code builds and saves."""

import torch
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, SmolVLMConfig, SmolVLMForConditionalGeneration

from tests.policies.lerobot.act_in_lerobot import act
from tests.policies.pi0.scene import INSTRUCTIONS
from tests.policies.pi0.upstream import LIBERO_CAMERAS, libero_inputs

__all__ = ["act", "inputs", "write_diffusion", "write_smolvla", "write_vlm"]


def inputs(count):
    """What LeRobot's LIBERO pipeline makes of the first `count` observations of the scene."""
    return [libero_inputs(seed) for seed in range(count)]


def write_diffusion(folder, **settings):
    small = {
        "horizon": 8,
        "n_action_steps": 3,
        "crop_shape": (56, 56),
        "pretrained_backbone_weights": None,
        "use_separate_rgb_encoder_per_camera": False,
        "spatial_softmax_num_keypoints": 4,
        "down_dims": (16, 32),
        "diffusion_step_embed_dim": 16,
        "num_train_timesteps": 20,
        "num_inference_steps": 6,
    }
    return _write(folder, "diffusion", **small | settings)


def write_smolvla(folder, vlm, **settings):
    small = {"chunk_size": 6, "n_action_steps": 4, "num_steps": 3, "num_vlm_layers": 4}
    return _write(folder, "smolvla", vlm_model_name=str(vlm), resize_imgs_with_padding=(32, 32), **small | settings)


def write_vlm(folder, text_dtype="float32"):
    """A small SmolVLM2 repository. The published ones say bfloat16 for the language model."""
    words = sorted({word for text in INSTRUCTIONS for word in text.split()})
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(["<pad>", "<unk>", "\n", *words])}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(" ", "removed"), pre_tokenizers.Split("\n", "isolated")]
    )
    marks = {"fake_image_token": "<fake_token_around_image>", "global_image_token": "<global-img>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", **marks)
    tokenizer.save_pretrained(folder)
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    config = SmolVLMConfig(
        text_config={"vocab_size": len(tokenizer), "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 5}
        | heads,
        vision_config={"image_size": 32, "patch_size": 8, "hidden_size": 16, "intermediate_size": 24}
        | {"num_hidden_layers": 2, "num_attention_heads": 2},
        pad_token_id=0,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        SmolVLMForConditionalGeneration(config).save_pretrained(folder)
    config.text_config.dtype = getattr(torch, text_dtype)
    config.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(
        '{"processor_class": "SmolVLMProcessor", "image_processor_type": "SmolVLMImageProcessor"}'
    )
    return folder


def _write(folder, kind, cameras=LIBERO_CAMERAS, rename_map=None, state_shape=8, **settings):
    """Write a checkpoint as LeRobot's trainer does."""
    features = {key: PolicyFeature(FeatureType.VISUAL, (3, 64, 64)) for key in cameras}
    features["observation.state"] = PolicyFeature(FeatureType.STATE, (state_shape,))
    action = {"action": PolicyFeature(FeatureType.ACTION, (7,))}
    config = make_policy_config(kind, input_features=features, output_features=action, device="cpu", **settings)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        policy = get_policy_class(kind)(config)
        # With the default initial weights, actions would hardly depend on the observation or on the norms' statistics.
        for name, weight in policy.state_dict().items():
            if name.endswith("running_var"):
                weight *= 2 + torch.rand_like(weight)
            elif weight.ndim == 1 or (weight.ndim == 2 and not name.endswith("pos_grid")):
                weight += torch.randn_like(weight) * (0.5 * weight.shape[1] ** -0.5 if weight.ndim == 2 else 0.1)
        shapes = {"observation.state": (8,), "action": (7,)} | dict.fromkeys(cameras, (3, 1, 1))
        statistics = {key: _statistics(shape) for key, shape in shapes.items()}
    policy.save_pretrained(folder)
    before, after = make_pre_post_processors(config, dataset_stats=statistics)
    before.steps[0].rename_map = rename_map or {}
    before.save_pretrained(folder)
    after.save_pretrained(folder)
    return folder


def _statistics(shape):
    centre, spread = 0.3 * torch.randn(shape), 0.3 + 0.5 * torch.rand(shape)
    return {"mean": centre, "std": spread, "min": centre - 2 * spread, "max": centre + 1.5 * spread}

"""A second, plain OpenVLA on timm's and transformers' own forward passes, which writes the published layout.

It takes one sample at a time, with no padding and no cache, and uses none of the adapter's code.
"""

import io
import json
import string

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from scipy.ndimage import map_coordinates
from tokenizers import Tokenizer, models, normalizers, processors
from torch.nn import functional
from transformers import LlamaConfig, LlamaForCausalLM

SIDE, WIDTH, HORIZON = 28, 32, 8
TOWERS = {"featurizer": "vit_large_patch14_reg4_dinov2.lvd142m", "fused_featurizer": "vit_so400m_patch14_siglip_224"}
TOWER_SIZES = {"embed_dim": 16, "depth": 3, "num_heads": 2}
TEXT = {"model_type": "llama", "pad_token_id": 32000, "torch_dtype": "bfloat16", "vocab_size": 32064}
TEXT_SIZES = {"hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
COLOURS = [
    {"mean": [0.484375, 0.455078125, 0.40625], "std": [0.228515625, 0.2236328125, 0.224609375]},
    {"mean": [0.5] * 3, "std": [0.5] * 3},
]
ACTION = {
    "q01": [-0.7, -0.6, -0.9, -0.1, -0.2, -0.15, 0.0],
    "q99": [0.9, 0.8, 0.9, 0.1, 0.15, 0.3, 1.0],
    "mask": [True] * 6 + [False],
}
PROPRIO = {"q01": [-0.3, -0.2, -0.4, -3.3, -1, -1, 0, -0.04], "q99": [0.3, 0.4, 0.2, 3.3, 1, 1, 0.04, 0]}


def full_size_config():
    return {
        "model_type": "openvla",
        "auto_map": {"AutoConfig": "configuration_prismatic.OpenVLAConfig"},
        "timm_model_ids": list(TOWERS.values()),
        "image_sizes": [224, 224],
        "n_action_bins": 256,
        "pad_to_multiple_of": 64,
        "text_config": TEXT,
        "norm_stats": {name: {"action": {"q01": [-9] * 7, "q99": [9] * 7}} for name in ("bridge_orig", "viola")},
    }


def write(folder, kind):
    """The discrete kinds have the same files. The L1 kind adds its head and the proprioception projector."""
    torch.manual_seed(0)
    tensors = {name: value.bfloat16() for name, value in _random(_shapes()).items()}
    places = {name: f"model-0000{1 + name.startswith('language')}-of-00002.safetensors" for name in tensors}
    for file in set(places.values()):
        save_file({name: tensor for name, tensor in tensors.items() if places[name] == file}, folder / file)
    sizes = {"image_sizes": [SIDE] * 2, "text_config": TEXT | TEXT_SIZES, "vla_rl_tower_sizes": TOWER_SIZES}
    colours = {"means": [[0.485, 0.456, 0.406], [0.5] * 3], "stds": [[0.229, 0.224, 0.225], [0.5] * 3]}
    for name, values in {
        "config.json": full_size_config() | sizes,
        "model.safetensors.index.json": {"metadata": {}, "weight_map": places},
        "preprocessor_config.json": colours | {"tvf_normalize_params": COLOURS},
        "dataset_statistics.json": {"libero_goal_no_noops": {"action": ACTION, "proprio": PROPRIO}},
    }.items():
        (folder / name).write_text(json.dumps(values))
    for name in ("configuration", "modeling", "processing"):
        (folder / f"{name}_prismatic.py").write_text("raise SystemExit('remote code ran')\r\n")
    _tokenizer().save(str(folder / "tokenizer.json"))
    if kind == "openvla_oft_l1":
        head = {"layer_norm1": (7 * WIDTH,), "fc1": (WIDTH, 7 * WIDTH), "layer_norm2": (WIDTH,), "fc2": (7, WIDTH)}
        for block in range(2):
            head |= {f"mlp_resnet_blocks.{block}.ffn.0": (WIDTH,), f"mlp_resnet_blocks.{block}.ffn.1": (WIDTH, WIDTH)}
        proprio = {"fc1": (WIDTH, 8), "fc2": (WIDTH, WIDTH)}
        for name, prefix, layers in (("action_head", "module.model.", head), ("proprio_projector", "module.", proprio)):
            part = {key: value.bfloat16() for key, value in _random(_with_biases(prefix, layers)).items()}
            torch.save(part, folder / f"{name}--150000_checkpoint.pt")
    return folder


def read_shards(folder):
    places = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    shards = {file: load_file(folder / file) for file in set(places.values())}
    return {name: shards[file][name] for name, file in places.items()}


def picture(frame, side=SIDE, crop=0.9):
    """OpenVLA's evaluation pipeline for a frame that is already turned."""
    file = io.BytesIO()
    Image.fromarray(np.ascontiguousarray(frame)).save(file, "JPEG", quality=95)
    places = ((1 - crop**0.5) / 2 + np.arange(side) * crop**0.5 / (side - 1)) * (side - 1)
    planes = []
    for plane in Image.open(file).split():
        small = np.asarray(plane.convert("F").resize((side, side), Image.Resampling.LANCZOS)).round().clip(0, 255)
        planes.append(map_coordinates(small / 255, np.meshgrid(places, places, indexing="ij"), order=1))
    return (np.stack(planes) * 255.5).astype(np.uint8)


class Model:
    def __init__(self, folder):
        self.weights = {name: tensor.float() for name, tensor in read_shards(folder).items()}
        self.towers, self.llama = _modules()
        for prefix, module in (*self.towers.items(), ("language_model.", self.llama)):
            own = {n.removeprefix(prefix): t for n, t in self.weights.items() if n.startswith(prefix)}
            module.load_state_dict({name.replace("scale_factor", "gamma"): tensor for name, tensor in own.items()})
        for file in folder.glob("*checkpoint*"):
            part, stored = file.name.split("--")[0], torch.load(file, weights_only=True)
            self.weights |= {f"{part}.{name.removeprefix('module.')}": t.float() for name, t in stored.items()}
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    @torch.no_grad()
    def next_logits(self, raw, row, instruction, action_ids):
        """Over the whole vocabulary, after the prompt and each of `action_ids`."""
        inputs = torch.cat([self._prefix(raw, row, instruction), self._embed(action_ids)])
        return self.llama(inputs_embeds=inputs[None], use_cache=False).logits[0, -len(action_ids) - 1 :]

    @torch.no_grad()
    def parallel(self, raw, row, instruction, attention):
        """OFT's logits over the whole vocabulary, or its L1 head's actions."""
        inputs = torch.cat([self._prefix(raw, row, instruction), torch.zeros(HORIZON * 7, WIDTH), self._embed([2])])
        mask = torch.zeros(1, 1, len(inputs), len(inputs)) if attention == "bidirectional" else None
        result = self.llama.model(inputs_embeds=inputs[None], attention_mask=mask, use_cache=False)
        hidden = result.last_hidden_state[0, -HORIZON * 7 - 2 : -2]
        if "action_head.model.fc1.weight" not in self.weights:
            return self.llama.lm_head(hidden)
        head = "action_head.model."
        x = self._linear(head + "fc1", self._norm(head + "layer_norm1", hidden.reshape(HORIZON, -1))).relu()
        for block in (f"{head}mlp_resnet_blocks.{index}.ffn." for index in range(2)):
            x = x + self._linear(block + "1", self._norm(block + "0", x)).relu()
        return self._linear(head + "fc2", self._norm(head + "layer_norm2", x))

    def _prefix(self, raw, row, instruction):
        prompt = f"In: What action should the robot take to {instruction.lower()}?\nOut: "
        words, middle = self._embed(self.tokenizer.encode(prompt).ids), [self._see(raw["agentview_image"][row])]
        if "proprio_projector.fc1.weight" in self.weights:
            *axis, w = raw["robot0_eef_quat"][row]
            turn = np.array(axis) * 2 * np.arccos(w) / np.sqrt(1 - w * w)
            state = np.concatenate([raw["robot0_eef_pos"][row], turn, raw["robot0_gripper_qpos"][row]])
            low, high = np.array(PROPRIO["q01"]), np.array(PROPRIO["q99"])
            x = torch.tensor(np.clip(2 * (state - low) / (high - low + 1e-8) - 1, -1, 1)).float()[None]
            x = self._linear("proprio_projector.fc2", functional.gelu(self._linear("proprio_projector.fc1", x)))
            middle += [self._see(raw["robot0_eye_in_hand_image"][row]), x]
        return torch.cat([words[:1], *middle, words[1:]])

    def _see(self, frame):
        pixels, features = torch.from_numpy(picture(frame[::-1, ::-1])) / 255, []
        for tower, colours in zip(self.towers.values(), COLOURS, strict=True):
            mean, std = (torch.tensor(colours[name])[:, None, None] for name in ("mean", "std"))
            features.append(tower.get_intermediate_layers(((pixels - mean) / std)[None], n=2)[0][0])
        x = functional.gelu(self._linear("projector.fc1", torch.cat(features, dim=1)))
        return self._linear("projector.fc3", functional.gelu(self._linear("projector.fc2", x)))

    def _embed(self, ids):
        return self.llama.get_input_embeddings()(torch.tensor(ids, dtype=torch.long))

    def _linear(self, name, x):
        return functional.linear(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def _norm(self, name, x):
        return functional.layer_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])


def decode(ids):
    edges = np.linspace(-1, 1, 256)
    return ((edges[:-1] + edges[1:]) / 2)[np.clip(32000 - np.asarray(ids) - 1, 0, 254)]


def for_libero(normalised):
    low, high = np.array(ACTION["q01"]), np.array(ACTION["q99"])
    actions = np.where(ACTION["mask"], 0.5 * (normalised + 1) * (high - low + 1e-8) + low, normalised)
    actions[..., -1] = -np.sign(2 * actions[..., -1] - 1)
    return actions


def _modules():
    towers = {
        f"vision_backbone.{key}.": timm.create_model(name, num_classes=0, img_size=SIDE, **TOWER_SIZES).eval()
        for key, name in TOWERS.items()
    }
    return towers, LlamaForCausalLM(LlamaConfig(**TEXT, **TEXT_SIZES, attn_implementation="eager")).eval()


def _shapes():
    towers, llama = _modules()
    shapes = _with_biases("projector.", {"fc1": (128, 32), "fc2": (WIDTH, 128), "fc3": (WIDTH, WIDTH)})
    for prefix, module in (*towers.items(), ("language_model.", llama)):
        shapes |= {prefix + name.replace("gamma", "scale_factor"): t.shape for name, t in module.state_dict().items()}
    return shapes


def _with_biases(prefix, layers):
    weights = {f"{prefix}{name}.weight": shape for name, shape in layers.items()}
    return weights | {f"{prefix}{name}.bias": shape[:1] for name, shape in layers.items()}


def _random(shapes):
    """Large enough for every layer, norm and position to show in the outputs."""
    tensors = {name: torch.randn(shape) for name, shape in shapes.items()}
    return {
        n: t / t[0].numel() ** 0.5 if t.dim() > 1 else 0.2 * t + (not n.endswith("bias")) for n, t in tensors.items()
    }


def _tokenizer():
    """Llama's treatment of spaces and its special ids, with a token for each character."""
    letters = {letter: 3 + index for index, letter in enumerate(string.ascii_letters + ":?\n")}
    tokenizer = Tokenizer(models.BPE({"<unk>": 0, "<s>": 1, "</s>": 2, "▁": 29871, **letters}, [], unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer

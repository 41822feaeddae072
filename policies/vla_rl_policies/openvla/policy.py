"""The three OpenVLA policies, and their loader. They decode token by token, all tokens at once, or by regression."""

import json
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from vla_rl.contracts import InputError, Observation
from vla_rl.policy import Batch, Policy, RegressionPolicy, TokenPolicy, frames_on, require_room
from vla_rl.storage import write_text
from vla_rl_policies.images import prepare_like_openvla
from vla_rl_policies.lora import (
    attach_lora,
    base_weights,
    disable_adapters,
    has_adapters,
    merged_weights,
    save_adapters,
)
from vla_rl_policies.openvla.checkpoint import (
    ACTION_HEAD,
    CAUSAL,
    CONFIG,
    L1,
    LM_HEAD,
    PARALLEL,
    PROPRIO,
    SEQUENTIAL,
    STATISTICS,
    Shards,
    write_shards,
)
from vla_rl_policies.openvla.network import (
    LORA_TARGETS,
    KVCache,
    OpenVLANetwork,
    init_part,
    l1_head,
    load_part,
    mlp,
    write_part,
)
from vla_rl_policies.openvla.plan import OpenVLAPlan
from vla_rl_policies.openvla.statistics import from_bins, opening_from_env, opening_to_env, to_bins
from vla_rl_policies.precision import choose_dtype, config_in_float32, freeze


@dataclass(frozen=True)
class OpenVLAInputs(Batch):
    scene: Tensor  # uint8 frames [B, cameras, 3, S, S] if the towers train; else their projected patches [B, P, D]
    state: Tensor  # [B, n], normalised; n is 0 without proprioception
    text: Tensor  # [B, T] ids, padded on the left
    valid: Tensor  # [B, T]: false on padding


@dataclass(frozen=True)
class OpenVLAContext(Batch):
    outputs: Tensor  # [B, n, D]: Llama's outputs for the coordinates that depend on no action token
    summary: Tensor  # [B, feature_size]


@dataclass(frozen=True)
class CachedContext(OpenVLAContext):
    keys: Tensor  # [B, heads, layers, T, head size]: so a layer's batch and heads merge without a copy
    values: Tensor  # likewise
    valid: Tensor  # [B, T]: false on padding

    @property
    def cache(self) -> KVCache:
        return list(zip(self.keys.unbind(2), self.values.unbind(2), strict=True))


class OpenVLAPolicy(Policy):
    """What the three share. Llama reads the start token, each camera's patches, any state, and the prompt."""

    resizes_frames = True

    def __init__(self, network: OpenVLANetwork, head: nn.Module, proprio: nn.Module | None, plan: OpenVLAPlan) -> None:
        super().__init__()
        self.network, self.head, self.proprio, self.plan = network, head, proprio, plan
        manifest, small = plan.manifest, bool(network.architecture.tower_sizes)
        self.label = f"{manifest.kind}{'_tiny' if small else ''} ({plan.checkpoint.name})"
        self.conventions, self.caveats = manifest.conventions, (*manifest.caveats, *plan.caveats)
        self.horizon, self.width, self.chunk = manifest.horizon, manifest.conventions.action.size, manifest.chunk
        self._grippers = manifest.two_state_grippers
        self.feature_size = 2 * network.width + (len(plan.state.low) if plan.state else 0)
        self.reduced_precision = any(weight.dtype != torch.float32 for weight in network.parameters())

    @torch.no_grad()
    def encode(self, observation: Observation) -> Batch:
        plan, frames = self.plan, torch.stack(list(self._frames(observation).values()), 1)
        state = torch.zeros(len(observation), 0)
        if plan.state:
            state = plan.state.normalise(torch.from_numpy(self.conventions.state_vector(observation)))
        inputs = OpenVLAInputs(frames, state, *plan.prompts(observation.instructions)).to(frames.device)
        if plan.train == "full":
            return inputs
        inputs = replace(inputs, scene=self.network.encode_images(inputs.scene))
        return inputs if plan.train == "lora" else self._run_prefix(inputs)

    def condition(self, encoded: Any) -> OpenVLAContext:
        if self.plan.train == "full":
            encoded = replace(encoded, scene=self.network.encode_images(encoded.scene))
        return encoded if self.plan.train == "expert" else self._run_prefix(encoded)

    def features(self, context: OpenVLAContext) -> Tensor:
        return context.summary

    def to_env(self, actions: Tensor, context: OpenVLAContext) -> Tensor:
        return self.plan.conversion(opening_to_env(self.plan.action.unnormalise(actions), self._grippers))

    def from_env(self, actions: Tensor, context: OpenVLAContext) -> Tensor:
        return self.plan.action.normalise(opening_from_env(self.plan.conversion.inverse(actions), self._grippers))

    def pictures(self, observation: Observation) -> dict[str, Tensor]:
        return {key: frames / 255 for key, frames in self._frames(observation).items()}

    def normalise_state(self, state: Tensor) -> Tensor | None:
        return self.plan.state.unclipped(state) if self.plan.state else None

    def processing(self) -> Mapping[str, object]:
        plan, manifest, architecture = self.plan, self.plan.manifest, self.network.architecture
        return {
            "statistics": [[each.low.tolist(), each.span.tolist()] for each in (plan.action, plan.state) if each],
            "grippers": list(self._grippers),
            "colours": [architecture.mean.tolist(), architecture.std.tolist()],
            "frames": [manifest.jpeg, float(manifest.crop)],
            "decoding": [manifest.attention, manifest.horizon],
            "prompt": plan.prompts.ids("put the red cube on the plate"),
        }

    def without_adapters(self) -> AbstractContextManager[None] | None:
        return disable_adapters(self.network)

    def save(self, folder: Path) -> None:
        self._write(folder, export=False)
        save_adapters(self.network, folder)

    def export(self, folder: Path) -> None:
        self._write(folder, export=True)
        if has_adapters(self.network):  # into float32, and rounding that on the next load would lose a small update
            replace(self.plan.manifest, precision="float32").write(folder)
        # transformers loads the type that the config names, unless its caller gives another.
        config = json.loads(self.plan.checkpoint.copied_files[CONFIG])
        write_text(folder / CONFIG, json.dumps(config_in_float32(config), indent=2) + "\n")

    @abstractmethod
    def _run_prefix(self, inputs: OpenVLAInputs) -> OpenVLAContext:
        """Run Llama as far as it goes without any action token."""

    def _frames(self, observation: Observation) -> dict[str, Tensor]:
        manifest, size = self.plan.manifest, self.network.architecture.image_size
        views = frames_on(observation, self.conventions, self.device)
        return {key: prepare_like_openvla(view, size, manifest.jpeg, manifest.crop) for key, view in views.items()}

    def _prefix(self, inputs: OpenVLAInputs) -> tuple[Tensor, Tensor]:
        """Return the embeddings `[B, T, D]` up to the end of the prompt, and a mask that is false on padding."""
        words = self.network.embed(functional.pad(inputs.text, (1, 0), value=self.plan.prompts.start))
        state = [] if self.proprio is None else [self.proprio(inputs.state)[:, None]]
        embeddings = torch.cat([words[:, :1], inputs.scene.float(), *state, words[:, 1:]], dim=1)
        return embeddings, functional.pad(inputs.valid, (embeddings.shape[1] - inputs.valid.shape[1], 0), value=True)

    @torch.no_grad()
    def _summarise(self, prefix: Tensor, valid: Tensor, outputs: Tensor, state: Tensor) -> Tensor:
        """The critic's features: Llama's mean output over `prefix`, the mean of `outputs`, and the state."""
        sums = ((prefix * valid[..., None]).sum(1), outputs.sum(1))
        return torch.cat([*(functional.layer_norm(each, each.shape[1:]) for each in sums), state], dim=1)

    def _lm_head(self, stored: Tensor) -> Tensor:
        """The `lm_head` weight to save: the `stored` one, with any rows that this policy has trained."""
        return stored

    def _parts(self) -> dict[str, nn.Module | None]:
        """The modules that OFT keeps in files of their own, by name."""
        return {ACTION_HEAD: self.head, PROPRIO: self.proprio}

    def _write(self, folder: Path, export: bool) -> None:
        layout = base_weights(self.network)
        tensors = merged_weights(self.network) if export else layout.items()
        write_shards(folder, layout, ((name, self._lm_head(t) if name == LM_HEAD else t) for name, t in tensors))
        for name, part in self._parts().items():
            if part is not None:
                write_part(part, folder, name, for_oft=export)
        for name, content in self.plan.checkpoint.copied_files.items():
            (folder / name).write_bytes(content)
        # Every key of this file is a dataset to OpenVLA, so it cannot hold our format version.
        write_text(folder / STATISTICS, json.dumps(self.plan.checkpoint.statistics, indent=2) + "\n")
        self.plan.manifest.write(folder)


class _TokenHead(OpenVLAPolicy, TokenPolicy):
    """A discrete head. Its tokens rise with the action, while Llama's ids fall, so it has `lm_head`'s rows reversed."""

    def __init__(self, network: OpenVLANetwork, head: nn.Module, proprio: nn.Module | None, plan: OpenVLAPlan) -> None:
        super().__init__(network, head, proprio, plan)
        self._ids = network.architecture.action_ids
        self.bins = len(self._ids)

    def to_tokens(self, actions: Tensor) -> Tensor:
        return to_bins(actions, self.bins)

    def from_tokens(self, tokens: Tensor) -> Tensor:
        return from_bins(tokens, self.bins)

    def _lm_head(self, stored: Tensor) -> Tensor:
        rows = stored.to("cpu", torch.float32, copy=True)
        rows[self._ids.start : self._ids.stop] = self.head.state_dict()["weight"].flip(0)
        return rows

    def _parts(self) -> dict[str, nn.Module | None]:
        return {PROPRIO: self.proprio}


class _ParallelDecoding(OpenVLAPolicy):
    """OFT appends an empty embedding for each coordinate, and a stop token."""

    def _run_prefix(self, inputs: OpenVLAInputs) -> OpenVLAContext:
        prefix, valid = self._prefix(inputs)
        length, count = prefix.shape[1], self.horizon * self.width
        stop = self.network.embed(torch.full_like(inputs.text[:, :1], self.plan.prompts.stop))
        embeddings = torch.cat([functional.pad(prefix, (0, 0, 0, count)), stop], dim=1)
        causal = self.plan.manifest.attention == CAUSAL
        hidden, _ = self.network(embeddings, functional.pad(valid, (0, count + 1), value=True), causal=causal)
        # As in next-token prediction, a coordinate is read one place before its own.
        outputs = hidden[:, length - 1 : length - 1 + count].clone()
        return OpenVLAContext(outputs, self._summarise(hidden[:, :length], valid, outputs, inputs.state))


class SequentialPolicy(_TokenHead):
    """OpenVLA: it gives one action, and decodes each token from those before it."""

    def _run_prefix(self, inputs: OpenVLAInputs) -> CachedContext:
        prefix, valid = self._prefix(inputs)
        hidden, cache = self.network(prefix, valid, return_cache=True)
        keys, values = (torch.stack(layers, dim=2) for layers in zip(*cache, strict=True))
        outputs = hidden[:, -1:].clone()
        return CachedContext(outputs, self._summarise(hidden, valid, outputs, inputs.state), keys, values, valid)

    def forward(self, context: CachedContext, tokens: Tensor) -> Tensor:
        outputs = self._continue(context, tokens[:, 0, :-1])
        return self.head(torch.cat([context.outputs, outputs], dim=1))[:, None]

    def generate(self, context: CachedContext, noise: Tensor) -> tuple[Tensor, Tensor]:
        outputs = context.outputs
        tokens: list[Tensor] = []
        logits: list[Tensor] = []
        for index in range(self.width):
            if tokens:  # a few tokens take no longer than one, so all are run again and the cache never grows
                outputs = self._continue(context, torch.cat(tokens, dim=1))[:, -1:]
            logits.append(self.head(outputs))
            tokens.append((logits[-1] + noise[:, :, index]).argmax(dim=2))
        return torch.stack(tokens, dim=2), torch.stack(logits, dim=2)

    def _continue(self, context: CachedContext, tokens: Tensor) -> Tensor:
        """Llama's outputs for the first `tokens` `[B, n]` of an action."""
        valid = functional.pad(context.valid, (0, tokens.shape[1]), value=True)
        return self.network(self.network.embed(self._ids[-1] - tokens), valid, context.cache)[0]


class ParallelPolicy(_ParallelDecoding, _TokenHead):
    """OpenVLA-OFT with the discrete head."""

    def forward(self, context: OpenVLAContext, tokens: Tensor) -> Tensor:
        return self.head(context.outputs).unflatten(1, (self.horizon, self.width))


class L1Policy(_ParallelDecoding, RegressionPolicy):
    """OpenVLA-OFT with the L1 head."""

    def forward(self, context: OpenVLAContext) -> Tensor:
        return self.head(context.outputs.reshape(len(context), self.horizon, -1))


_POLICIES: dict[str, type[OpenVLAPolicy]] = {SEQUENTIAL: SequentialPolicy, PARALLEL: ParallelPolicy, L1: L1Policy}


def load_policy(plan: OpenVLAPlan, lora_rank: int | None, device: torch.device) -> Policy:
    checkpoint, policy = plan.checkpoint, build_on_meta(plan, device)
    require_room(policy, device)
    network = policy.network
    if plan.manifest.kind == L1:
        _fill_part(policy.head, ACTION_HEAD, plan, device)
    if policy.proprio is not None:
        _fill_part(policy.proprio, PROPRIO, plan, device)
    shards = Shards(checkpoint)
    shards.load_into(network, device)
    network.restore_buffers(device)
    if plan.manifest.kind != L1:
        rows = shards.read(LM_HEAD, torch.float32, device, network.architecture.action_ids)
        policy.head.load_state_dict({"weight": rows.flip(0)}, assign=True)
    attach_lora(network, LORA_TARGETS, checkpoint.folder, plan.train == "lora", lora_rank)
    return policy.eval()


def build_on_meta(plan: OpenVLAPlan, device: torch.device) -> OpenVLAPolicy:
    """Build the policy on the meta device, without adapters. Each weight has its final dtype and `requires_grad`."""
    checkpoint, manifest = plan.checkpoint, plan.manifest
    with torch.device("meta"):
        try:
            network = OpenVLANetwork(checkpoint.architecture)
        except Exception as error:  # transformers and timm assert, raise and validate in many ways
            cause = " ".join(str(error).split())[:300]
            raise InputError(
                f"No model can be built from {checkpoint.folder / CONFIG} ({cause}). Correct it."
            ) from error
        if manifest.kind == L1:
            head = l1_head(network.width, manifest.conventions.action.size)
        else:
            head = nn.Linear(network.width, len(checkpoint.architecture.action_ids), bias=False)
        proprio = mlp(len(plan.state.low), network.width, network.width) if plan.state else None

    dtype = choose_dtype(manifest.precision, network, device)
    network.half_precision = dtype != torch.float32 and device.type == "cuda"
    if plan.train == "full":
        nn.ModuleList(network.unused_modules()).requires_grad_(False)
    else:
        freeze(network, dtype, device)
    if proprio is not None:
        proprio.requires_grad_(plan.train != "expert")  # OFT trains it in full beside the adapters
    return _POLICIES[manifest.kind](network, head, proprio, plan)


def _fill_part(part: nn.Module, name: str, plan: OpenVLAPlan, device: torch.device) -> None:
    if file := plan.checkpoint.part(name):
        load_part(part, plan.checkpoint.fetch(file) / file, device, or_init=plan.new_robot)
    else:
        init_part(part, device)

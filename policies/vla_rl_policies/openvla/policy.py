"""What the three OpenVLA policies share: their inputs, their units and their files."""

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

from vla_rl.contracts import Observation
from vla_rl.policy import Batch, Policy, frames_on
from vla_rl.storage import write_text
from vla_rl_policies.lora import adapters_off, base_weights, merged_weights, merges, save_adapters
from vla_rl_policies.openvla import images
from vla_rl_policies.openvla.actions import opening_from_env, opening_to_env
from vla_rl_policies.openvla.architecture import CONFIG
from vla_rl_policies.openvla.checkpoint import ACTION_HEAD, PROPRIO, STATISTICS
from vla_rl_policies.openvla.network import Network
from vla_rl_policies.openvla.parts import write_part
from vla_rl_policies.openvla.plan import Plan
from vla_rl_policies.openvla.weights import LM_HEAD, write_shards
from vla_rl_policies.precision import config_in_float32


@dataclass(frozen=True)
class Inputs(Batch):
    scene: Tensor  # uint8 frames [B, cameras, 3, S, S] if the towers train; else their projected patches [B, P, D]
    state: Tensor  # [B, n], normalised; n is 0 without proprioception
    text: Tensor  # [B, T] ids, padded on the left
    real: Tensor  # [B, T]: false on padding


@dataclass(frozen=True)
class Context(Batch):
    outputs: Tensor  # [B, n, D]: Llama's outputs for the coordinates that depend on no action token
    summary: Tensor  # [B, feature_size]


class OpenVLABase(Policy):
    """Llama reads the start token, each camera's patches, the state if it has one, and the prompt."""

    resizes_frames = True

    def __init__(self, network: Network, head: nn.Module, proprio: nn.Module | None, plan: Plan) -> None:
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
        inputs = Inputs(frames, state, *plan.prompts(observation.instructions)).to(frames.device)
        if plan.train == "full":
            return inputs
        inputs = replace(inputs, scene=self.network.see(inputs.scene))
        return inputs if plan.train == "lora" else self._read(inputs)

    def condition(self, encoded: Any) -> Context:
        if self.plan.train == "full":
            encoded = replace(encoded, scene=self.network.see(encoded.scene))
        return encoded if self.plan.train == "expert" else self._read(encoded)

    def features(self, context: Context) -> Tensor:
        return context.summary

    def to_env(self, actions: Tensor, context: Context) -> Tensor:
        return self.plan.conversion(opening_to_env(self.plan.action.unnormalise(actions), self._grippers))

    def from_env(self, actions: Tensor, context: Context) -> Tensor:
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
        return adapters_off(self.network)

    def save(self, folder: Path) -> None:
        self._write(folder, export=False)
        save_adapters(self.network, folder)

    def export(self, folder: Path) -> None:
        self._write(folder, export=True)
        if merges(self.network):  # into float32, and rounding that on the next load would lose a small update
            replace(self.plan.manifest, precision="float32").write(folder)
        # transformers loads the type that the config names, unless its caller gives another.
        config = json.loads(self.plan.checkpoint.carried[CONFIG])
        write_text(folder / CONFIG, json.dumps(config_in_float32(config), indent=2) + "\n")

    @abstractmethod
    def _read(self, inputs: Inputs) -> Context:
        """Run Llama as far as it goes without any action token."""

    def _frames(self, observation: Observation) -> dict[str, Tensor]:
        manifest, size = self.plan.manifest, self.network.architecture.image_size
        views = frames_on(observation, self.conventions, self.device)
        return {key: images.prepare(view, size, manifest.jpeg, manifest.crop) for key, view in views.items()}

    def _prefix(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The embeddings up to the end of the prompt, and which of them are not padding."""
        words = self.network.embed(functional.pad(inputs.text, (1, 0), value=self.plan.prompts.start))
        state = [] if self.proprio is None else [self.proprio(inputs.state)[:, None]]
        embeddings = torch.cat([words[:, :1], inputs.scene.float(), *state, words[:, 1:]], dim=1)
        return embeddings, functional.pad(inputs.real, (embeddings.shape[1] - inputs.real.shape[1], 0), value=True)

    @torch.no_grad()
    def _summarise(self, prefix: Tensor, real: Tensor, outputs: Tensor, state: Tensor) -> Tensor:
        """Llama's mean output over the `prefix`, the mean of the `outputs` that the head reads, and the state."""
        sums = ((prefix * real[..., None]).sum(1), outputs.sum(1))
        return torch.cat([*(functional.layer_norm(each, each.shape[1:]) for each in sums), state], dim=1)

    def _lm_head(self, stored: Tensor) -> Tensor:
        """Llama's head, with whatever this policy has learnt of it."""
        return stored

    def _parts(self) -> dict[str, nn.Module | None]:
        """What OFT keeps in files of its own."""
        return {ACTION_HEAD: self.head, PROPRIO: self.proprio}

    def _write(self, folder: Path, export: bool) -> None:
        layout = base_weights(self.network)
        tensors = merged_weights(self.network) if export else layout.items()
        write_shards(folder, layout, ((name, self._lm_head(t) if name == LM_HEAD else t) for name, t in tensors))
        for name, part in self._parts().items():
            if part is not None:
                write_part(part, folder, name, for_oft=export)
        for name, content in self.plan.checkpoint.carried.items():
            (folder / name).write_bytes(content)
        # Every key of this file is a dataset to OpenVLA, so it cannot hold our format version.
        write_text(folder / STATISTICS, json.dumps(self.plan.checkpoint.statistics, indent=2) + "\n")
        self.plan.manifest.write(folder)

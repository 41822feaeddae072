"""From a checked plan to a policy."""

import torch
from torch import nn

from vla_rl.contracts import InputError
from vla_rl.policy import Policy, require_room
from vla_rl_policies.lora import attach_lora
from vla_rl_policies.openvla.architecture import CONFIG
from vla_rl_policies.openvla.checkpoint import ACTION_HEAD, PROPRIO
from vla_rl_policies.openvla.decoding import L1Policy, ParallelPolicy, SequentialPolicy
from vla_rl_policies.openvla.manifest import L1, PARALLEL, SEQUENTIAL
from vla_rl_policies.openvla.network import LORA_TARGETS, Network, perceptron
from vla_rl_policies.openvla.parts import l1_head, load_part, start_part
from vla_rl_policies.openvla.plan import Plan
from vla_rl_policies.openvla.policy import OpenVLABase
from vla_rl_policies.openvla.weights import LM_HEAD, Shards
from vla_rl_policies.precision import choose_dtype, freeze

_POLICIES: dict[str, type[OpenVLABase]] = {SEQUENTIAL: SequentialPolicy, PARALLEL: ParallelPolicy, L1: L1Policy}


def load_policy(plan: Plan, lora_rank: int | None, device: torch.device) -> Policy:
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


def build_on_meta(plan: Plan, device: torch.device) -> OpenVLABase:
    """The policy without adapters or values, each weight having the dtype and the role that it will have."""
    checkpoint, manifest = plan.checkpoint, plan.manifest
    with torch.device("meta"):
        try:
            network = Network(checkpoint.architecture)
        except Exception as error:  # transformers and timm assert, raise and validate in many ways
            cause = " ".join(str(error).split())[:300]
            raise InputError(
                f"No model can be built from {checkpoint.folder / CONFIG} ({cause}). Correct it."
            ) from error
        if manifest.kind == L1:
            head = l1_head(network.width, manifest.conventions.action.size)
        else:
            head = nn.Linear(network.width, len(checkpoint.architecture.action_ids), bias=False)
        proprio = perceptron(len(plan.state.low), network.width, network.width) if plan.state else None

    dtype = choose_dtype(manifest.precision, network, device)
    network.half_precision = dtype != torch.float32 and device.type == "cuda"
    if plan.train == "full":
        nn.ModuleList(network.unread()).requires_grad_(False)
    else:
        freeze(network, dtype, device)
    if proprio is not None:
        proprio.requires_grad_(plan.train != "expert")  # OFT trains it in full beside the adapters
    return _POLICIES[manifest.kind](network, head, proprio, plan)


def _fill_part(part: nn.Module, name: str, plan: Plan, device: torch.device) -> None:
    if file := plan.checkpoint.part(name):
        load_part(part, plan.checkpoint.fetch(file) / file, device, or_start=plan.new_robot)
    else:
        start_part(part, device)

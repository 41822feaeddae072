"""Loading what an off-policy run left in `policy/`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from vla_rl.algorithms.off_policy.agent import BASE, KIND, WEIGHTS, AgentSpec, FrozenPolicy, InputSpec, OffPolicyAgent
from vla_rl.algorithms.off_policy.config import MAX_SAMPLES
from vla_rl.algorithms.off_policy.critics import Critics
from vla_rl.algorithms.off_policy.dsrl import DSRLAgent
from vla_rl.algorithms.off_policy.ogpo import CRITICS, OGPOAgent
from vla_rl.algorithms.off_policy.residual import ResidualAgent
from vla_rl.algorithms.off_policy.rlpd import RLPDAgent
from vla_rl.contracts import Conventions, Conversion, EnvSpec, InputError, bounded, require
from vla_rl.policy import MANIFEST, Agent, PolicyConfig, Source, as_trained, find_folder, require_kind, whole_checkpoint
from vla_rl.policy.folder import policy_kind
from vla_rl.storage import check_tensors, damaged, read_json, read_tensors

_AGENTS: dict[str, Any] = {each.algorithm: each for each in (ResidualAgent, DSRLAgent, RLPDAgent, OGPOAgent)}


def trained_sampler(path: str) -> dict[str, Any] | None:
    """Return the `sampler` settings of the policy at the bottom of the result at `path`. None: it has no base."""
    folder, sampler = _agent_folder(find_folder(path)), None
    while (folder / MANIFEST).is_file() and (manifest := read_json(folder / MANIFEST)).get("kind") == KIND:
        base = manifest.get("base")
        folder, sampler = folder / BASE, base.get("sampler") if isinstance(base, dict) else None
    return sampler


@dataclass
class OffPolicyResultConfig(PolicyConfig):
    """All keys but `path` and `best_of` are the base's. Its sampler is the one that it was trained with."""

    why_no_sampler: ClassVar[str] = "an off-policy result acts with the sampler that it was trained with"

    best_of: int | None = bounded(None, ge=1, le=MAX_SAMPLES)  # chunks among which its critics choose; null: as trained
    precision: str | None = None  # null: as the base was saved
    url: str | None = None  # of a remote base, as is the next
    timeout_s: float | None = None

    def hub_sources(self, spec: EnvSpec) -> tuple[Source, ...]:
        return whole_checkpoint(self.path)

    def load(self, spec: EnvSpec, device: torch.device) -> Agent:
        require(self.path is not None, "policy.path", None, "the policy/ folder of an off-policy run")
        given = find_folder(str(self.path))
        folder = _agent_folder(given)
        if self.best_of is not None and policy_kind(str(folder)) != KIND:
            raise _no_critics(given)
        require_kind(str(folder), KIND)
        manifest = read_json(folder / MANIFEST, "algorithm", "conventions", "senses", "hidden", "acting", "base")
        conventions = as_trained(Conventions.from_dict(manifest["conventions"], str(folder / MANIFEST)), self.path)
        if "low" not in manifest["conventions"]["action"]:  # stored without a range, it learnt within -1 and 1
            conventions = replace(conventions, action=replace(conventions.action, low=-1.0, high=1.0))
        if (conversion := conventions.conversion(spec)) != Conversion():
            spec = replace(spec, action=conventions.action)  # its base acts in the numbers that it learnt in
        if manifest["base"] is None and any(
            (self.chunk not in (None, 1), self.denoising_steps, self.precision, self.url, self.timeout_s)
        ):
            raise InputError(f"{folder} has no base, so policy.path is the only policy.* key that it takes.")
        try:
            base_folder = folder / BASE if folder == given else given
            base = manifest["base"] and FrozenPolicy.reload(base_folder, manifest["base"], self, spec, device)
            inputs = InputSpec.from_dict(manifest["senses"])
            kind = _AGENTS[manifest["algorithm"]]
            agent: OffPolicyAgent = kind(AgentSpec(conventions, inputs, manifest["hidden"], manifest["acting"]), base)
        except (KeyError, TypeError, AttributeError) as error:
            raise damaged(folder / MANIFEST, repr(error)) from error

        weights = read_tensors(folder / WEIGHTS)
        self._add_critics(agent, weights, folder)
        check_tensors(folder / WEIGHTS, weights, agent.learned())
        agent.network.load_state_dict(weights)
        agent.network.to(device)
        agent.conversion = conversion
        unknown = [task.instruction for task in spec.tasks if task.instruction not in inputs.instructions]
        if unknown and not inputs.frozen:
            agent.caveats += (f"The {agent.algorithm} network never learnt under the instruction '{unknown[0]}'.",)
        return agent

    def _add_critics(self, agent: OffPolicyAgent, weights: dict[str, Tensor], folder: Path) -> None:
        critics = {name.removeprefix("critics."): each for name, each in weights.items() if name.startswith("critics.")}
        if not critics and self.best_of is None:
            return
        if not critics:
            raise _no_critics(folder)
        try:
            agent.network.critics = Critics.like(critics).requires_grad_(False)
        except (KeyError, IndexError, ValueError) as error:
            raise damaged(folder / WEIGHTS, repr(error)) from error
        if self.chunk is not None:
            fits = agent.network.critics.inputs == agent.network.encoder.size + agent.choices
            require(fits, "policy.chunk", self.chunk, "null with policy.best_of: the critics know one length of chunk")
        agent.choose_among(self.best_of or agent.best_of)
        if agent.best_of > 1:
            agent.label += f", best of {agent.best_of}"
            if not agent.network.trained:
                agent.caveats += ("Its run ended before its actor learnt, so the critics choose nothing.",)


def _agent_folder(folder: Path) -> Path:
    """OGPO's result is the policy's own checkpoint, which holds the agent that chooses among its chunks."""
    return folder / CRITICS if (folder / CRITICS / MANIFEST).is_file() else folder


def _no_critics(folder: Path) -> InputError:
    return InputError(
        f"policy.best_of needs critics, and {folder} has none. The policy/ folder of an ogpo or a residual run has "
        "them, but not its export, nor a residual that was trained with algo.best_of=null or by version 0.1."
    )

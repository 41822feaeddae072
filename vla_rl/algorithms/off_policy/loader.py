"""Loading what an off-policy run left in `policy/`."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from vla_rl.algorithms.off_policy.agent import BASE, KIND, WEIGHTS, AgentSpec, FrozenPolicy, InputSpec, OffPolicyAgent
from vla_rl.algorithms.off_policy.dsrl import DSRLAgent
from vla_rl.algorithms.off_policy.residual import ResidualAgent
from vla_rl.algorithms.off_policy.rlpd import RLPDAgent
from vla_rl.contracts import Conventions, Conversion, EnvSpec, InputError, require
from vla_rl.policy import MANIFEST, Agent, PolicyConfig, Source, as_trained, find_folder, require_kind, whole_checkpoint
from vla_rl.storage import check_tensors, damaged, read_json, read_tensors


def trained_sampler(path: str) -> dict[str, Any] | None:
    """Return the `sampler` settings of the policy at the bottom of the result at `path`. None: it has no base."""

    folder, sampler = find_folder(path), None
    while (folder / MANIFEST).is_file() and (manifest := read_json(folder / MANIFEST)).get("kind") == KIND:
        base = manifest.get("base")
        folder, sampler = folder / BASE, base.get("sampler") if isinstance(base, dict) else None
    return sampler


@dataclass
class OffPolicyResultConfig(PolicyConfig):
    """All keys but `path` are the base's. Its sampler is the one that it was trained with."""

    why_no_sampler: ClassVar[str] = "an off-policy result acts with the sampler that it was trained with"

    precision: str | None = None  # null: as the base was saved
    url: str | None = None  # of a remote base, as is the next
    timeout_s: float | None = None

    def hub_sources(self, spec: EnvSpec) -> tuple[Source, ...]:
        return whole_checkpoint(self.path)

    def load(self, spec: EnvSpec, device: torch.device) -> Agent:
        require(self.path is not None, "policy.path", None, "the policy/ folder of a residual, dsrl or rlpd run")
        folder = find_folder(str(self.path))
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
            base = manifest["base"] and FrozenPolicy.reload(folder / BASE, manifest["base"], self, spec, device)
            inputs = InputSpec.from_dict(manifest["senses"])
            kind = {each.algorithm: each for each in (ResidualAgent, DSRLAgent, RLPDAgent)}[manifest["algorithm"]]
            agent: OffPolicyAgent = kind(AgentSpec(conventions, inputs, manifest["hidden"], manifest["acting"]), base)
        except (KeyError, TypeError, AttributeError) as error:
            raise damaged(folder / MANIFEST, repr(error)) from error

        weights = read_tensors(folder / WEIGHTS)
        check_tensors(folder / WEIGHTS, weights, agent.learned())
        agent.network.load_state_dict(weights)
        agent.network.to(device)
        agent.conversion = conversion
        unknown = [task.instruction for task in spec.tasks if task.instruction not in inputs.instructions]
        if unknown and not inputs.frozen:
            agent.caveats += (f"The {agent.algorithm} network never learnt under the instruction '{unknown[0]}'.",)
        return agent

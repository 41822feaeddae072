"""What an evaluation's episodes depend on besides the settings. Episodes count together only if all of it is equal."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from vla_rl.evaluation.plans import SuitePlan
from vla_rl.policy.base import Model
from vla_rl.runs.folder import Row, RunFolder
from vla_rl.runs.hashes import hash_checkpoint, how_it_acts, same_acting, same_hash
from vla_rl.storage import damaged, read_json, write_json


@dataclass(frozen=True)
class Conditions:
    stage: str
    weights: str | None  # their hash
    acting: list[object]
    reward: str | None  # the hash of the classifier that judges
    suites: list[Row]
    wall_s: float = 0.0  # spent so far, over all sittings

    @classmethod
    def of(cls, stage: str, policy: Model, reward: str | None, suites: Sequence[SuitePlan]) -> "Conditions":
        found = cls(stage, hash_checkpoint(policy), how_it_acts(policy), reward, [each.describe() for each in suites])
        return cls(**json.loads(json.dumps(asdict(found))))  # as it will be read back

    @classmethod
    def read(cls, folder: RunFolder) -> "Conditions | None":
        if not folder.conditions.exists():
            return None
        try:
            return cls(**read_json(folder.conditions))
        except TypeError as error:
            raise damaged(folder.conditions, error) from error

    def write(self, folder: RunFolder, wall_s: float = 0.0) -> None:
        write_json(folder.conditions, asdict(replace(self, wall_s=round(wall_s, 1))))

    def change_from(self, earlier: "Conditions") -> str | None:
        """The first difference, in words that follow "It began with"."""
        if self.stage != earlier.stage:
            return f"the stage {earlier.stage}"
        if not same_hash(earlier.weights, self.weights):
            return f"other weights or statistics (hash {str(earlier.weights)[:12]}, now {str(self.weights)[:12]})"
        if not same_acting(earlier.acting, self.acting):
            return "a policy of another chunk, other denoising steps or other conventions"
        if self.reward != earlier.reward:
            return "another success classifier"
        for now, then in zip(self.suites, earlier.suites, strict=False):
            for key, was in then["protocol"].items():  # a later version may record more
                if (found := now["protocol"].get(key)) != was:
                    return f"another protocol: the {key} of {then['name']} was '{was}', and is now '{found}'"
        return None if earlier.has_tasks_of(self.suites) else "other tasks, instructions or step limits"

    def has_tasks_of(self, suites: Sequence[Row]) -> bool:
        ours, theirs = ([suite | {"protocol": None} for suite in each] for each in (self.suites, suites))
        return ours == theirs

"""The settings of every family that has a large backbone."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from vla_rl.contracts import MAX_WIDTH, Conventions, bounded
from vla_rl.policy import PRESETS, as_trained, list_files, load_conventions
from vla_rl_policies.fine_tuning import FamilyConfig
from vla_rl_policies.lora import ADAPTERS
from vla_rl_policies.precision import Precision

Trained = Literal["expert", "lora", "full"]


@dataclass
class BackboneConfig(FamilyConfig):
    conventions: str | None = None  # "libero", "droid", or a YAML or JSON file; null: the checkpoint's
    precision: Precision = "auto"  # of the frozen backbone
    train: Trained = "expert"  # the head alone, the head and adapters in the backbone (lora), or everything (full)
    lora_rank: int | None = bounded(None, ge=1, le=MAX_WIDTH)  # null: that of the checkpoint's adapters, else 32

    def unused_keys(self) -> dict[str, str]:
        return {} if self.train == "lora" else {"lora_rank": "policy.train is not lora"}

    def _as_trained(self, conventions: Conventions) -> Conventions:
        """A preset says where its published checkpoints were trained, and a fine-tune of one knows better."""
        return as_trained(conventions, self.path, stated=self.conventions not in (None, *PRESETS))

    def _given(self) -> Conventions | None:
        return None if self.conventions is None else self._as_trained(load_conventions(self.conventions))

    def for_export(self) -> Self:
        """Adapters are merged in float32, so that is the arithmetic in which the export is compared with them."""
        merges = self.path is not None and ADAPTERS in list_files(self.path)
        train = "expert" if self.train == "lora" else self.train  # new adapters would be merged for nothing
        return replace(self, precision="float32" if merges else self.precision, train=train)

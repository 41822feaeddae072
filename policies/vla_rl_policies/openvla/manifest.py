"""How a policy acts, beyond what OpenVLA's own files say."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path

from vla_rl.contracts import Conventions
from vla_rl.policy import MANIFEST
from vla_rl.storage import damaged, read_json, write_json
from vla_rl_policies.openvla.actions import Grippers
from vla_rl_policies.precision import PRECISIONS

SEQUENTIAL, PARALLEL, L1 = "openvla", "openvla_oft", "openvla_oft_l1"
CAUSAL, BIDIRECTIONAL = "causal", "bidirectional"


@dataclass(frozen=True)
class Manifest:
    """The model sees the cameras of `conventions` in their order. `caveats` stay with the weights."""

    kind: str
    conventions: Conventions
    horizon: int
    chunk: int
    attention: str
    jpeg: bool = True  # whether frames go through JPEG, as those of the RLDS datasets did
    crop: float = 0.9  # the share of a frame's area that is kept: the training crops' size
    statistics: str | None = None  # None: the suite's, or the only ones
    precision: str = "auto"
    caveats: tuple[str, ...] = ()
    continuous: tuple[int, ...] = ()  # grippers that take any value, and so are scaled like other coordinates

    @property
    def two_state_grippers(self) -> Grippers:
        return {index: ends for index, ends in self.conventions.action.grippers.items() if index not in self.continuous}

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST, asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "Manifest | None":
        path = folder / MANIFEST
        if not path.exists():
            return None
        names = [field.name for field in fields(cls)]
        values = {"continuous": [], **read_json(path, *(name for name in names if name != "continuous"))}
        sequential = values["kind"] == SEQUENTIAL
        valid = {
            "horizon": is_count(values["horizon"]) and (values["horizon"] == 1 or not sequential),
            "chunk": is_count(values["chunk"]),
            "attention": values["attention"] in ((CAUSAL,) if sequential else (CAUSAL, BIDIRECTIONAL)),
            "jpeg": isinstance(values["jpeg"], bool),
            "crop": isinstance(values["crop"], int | float) and 0 < values["crop"] <= 1,
            "statistics": isinstance(values["statistics"], str | None),
            "precision": values["precision"] in PRECISIONS,
            "caveats": isinstance(values["caveats"], list),
            "continuous": isinstance(values["continuous"], list),
        }
        if wrong := [f"{name} is {values[name]!r}" for name, good in valid.items() if not good]:
            raise damaged(path, ", ".join(wrong))
        values["conventions"] = Conventions.from_dict(values["conventions"], str(path))
        values["caveats"], values["continuous"] = tuple(values["caveats"]), tuple(values["continuous"])
        return cls(**{name: values[name] for name in names})


def is_count(value: object) -> bool:
    return isinstance(value, int) and value > 0

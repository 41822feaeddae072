"""What openpi keeps in its training code, and so leaves out of a checkpoint."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from vla_rl.contracts import EnvSpec, InputError, require
from vla_rl.storage import damaged, read_json, write_json
from vla_rl_policies.lerobot.pipeline import ACTION

TRAINING = "vla_rl_openpi.json"
ASSUMED = "openpi's files do not say how the model was trained, so this is assumed:"

_TYPES = {"statistics": str, "horizon": int, "relative": list, "state_in_prompt": bool}
_DEFAULT_HORIZON = 50
_LIBERO_HORIZONS = {"pi0": 50, "pi05": 10}  # openpi's configs pi0_libero and pi05_libero


@dataclass(frozen=True)
class Training:
    """The `policy.openpi_*` settings. None: not known."""

    statistics: str | None = None
    horizon: int | None = None
    relative: list[int] | None = None
    state_in_prompt: bool | None = None

    @classmethod
    def read(cls, folder: Path) -> "tuple[Training, list[str]]":
        """What we saved in `folder`, if we did, and the names among it that were only assumed."""
        if not (folder / TRAINING).exists():
            return cls(), []
        values = read_json(folder / TRAINING, *_TYPES, "assumed")
        if wrong := [key for key, kind in {**_TYPES, "assumed": list}.items() if not isinstance(values[key], kind)]:
            raise damaged(folder / TRAINING, f"{wrong[0]} is {values[wrong[0]]!r}")
        return cls(**{key: values[key] for key in _TYPES}), values["assumed"]

    def write(self, folder: Path, assumed: list[str]) -> None:
        write_json(folder / TRAINING, {**asdict(self), "assumed": assumed})

    def over(self, other: "Training") -> "Training":
        return Training(**{**asdict(other), **self.known()})

    def known(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def agrees_with(self, other: "Training") -> set[str]:
        """The names whose values both know to be the same."""
        return {name for name, value in other.known().items() if getattr(self, name) == value}

    def complete(
        self, kind: str, source: str, spec: EnvSpec, statistics: dict[str, Tensor], noted_horizon: int | None
    ) -> "tuple[Training, list[str]]":
        """With nothing unknown, and the names that had to be assumed. `noted_horizon` is config.json's."""
        needed = ["horizon", "relative", *(["state_in_prompt"] if kind == "pi05" else [])]
        unknown = [name for name in needed if name not in self.known()]
        # openpi never reads config.json, so on LIBERO it settles the horizon only if it gives the usual one.
        if noted_horizon and (spec.simulator != "libero" or noted_horizon == _LIBERO_HORIZONS[kind]):
            unknown = [name for name in unknown if name != "horizon"]
        if not statistics:  # a base model learns whatever it is given: openpi's defaults
            usual, unknown = Training(None, _DEFAULT_HORIZON, [], kind == "pi05"), []
        elif spec.simulator == "libero" or not unknown:
            # LIBERO's actions lie in [-1, 1]. Less the state, whose rotation is near π, their mean does not.
            subtracted = bool(statistics[f"{ACTION}.mean"].abs().max() > 1)
            usual = Training(None, _LIBERO_HORIZONS[kind], list(range(6)) if subtracted else [], False)
        else:
            raise InputError(
                f"{source} is in openpi's layout, which does not say how it was trained, and there is no usual "
                f"answer for {spec.choice}. Give {', '.join(f'policy.openpi_{name}=' for name in unknown)} "
                "from its TrainConfig; see docs/pi0.md."
            )
        complete, size = self.over(Training(horizon=noted_horizon)).over(usual), spec.action.size
        inside = set(complete.relative or ()) <= set(range(size))
        require(inside, "policy.openpi_relative", complete.relative, f"a list of coordinates from 0 to {size - 1}")
        return complete, unknown

    def caveats(self, assumed: list[str]) -> tuple[str, ...]:
        values = asdict(self)
        settings = " ".join(f"policy.openpi_{name}={str(values[name]).lower().replace(' ', '')}" for name in assumed)
        return (f"{ASSUMED} {settings}. Give these settings to confirm or correct them.",) if assumed else ()


RLINF_TRAINING = {
    "pi0": Training(horizon=_LIBERO_HORIZONS["pi0"], relative=list(range(6))),
    "pi05": Training(horizon=_LIBERO_HORIZONS["pi05"], relative=[], state_in_prompt=False),
}
"""As RLinf's configs have it for its LIBERO checkpoints."""

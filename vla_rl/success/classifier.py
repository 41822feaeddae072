"""A trained classifier, and the folder that stores it."""

from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch

from vla_rl.contracts import InputError, Observation
from vla_rl.storage import (
    check_tensors,
    damaged,
    read_json,
    read_tensors,
    replacing,
    user_path,
    write_json,
    write_tensors,
)
from vla_rl.success.inputs import Inputs
from vla_rl.success.network import Network

FOLDER = "classifier"  # in a run's folder
_DESCRIPTION, _WEIGHTS = "classifier.json", "model.safetensors"
_AT_ONCE = 128


@dataclass(frozen=True)
class Classifier:
    inputs: Inputs
    network: Network  # in evaluation mode, so that a verdict does not depend on the rest of its batch
    threshold: float = 0.5

    @torch.no_grad()
    def probabilities(self, observation: Observation) -> np.ndarray:
        """`[B]`, in float64: float32 rounds a confident answer to 1. Frames may have any size."""
        rows, device = range(len(observation)), self.network.state_mean.device
        parts = (observation.take(rows[start : start + _AT_ONCE]) for start in rows[::_AT_ONCE])
        logits = torch.cat([self.network(self.inputs.batch(part, device)) for part in parts])
        return logits.cpu().double().sigmoid().numpy()

    def verdicts(self, observation: Observation) -> np.ndarray:
        """Whether each of the B shows success."""
        return self.probabilities(observation) > self.threshold

    def save(self, folder: Path) -> None:
        with replacing(folder) as aside:
            write_json(aside / _DESCRIPTION, {"threshold": self.threshold, "inputs": asdict(self.inputs)})
            write_tensors(aside / _WEIGHTS, self.network.state_dict())

    @classmethod
    def load(cls, path: str, device: torch.device, threshold: float | None = None) -> "Classifier":
        """From its own folder or its run's. `threshold` replaces the stored one."""
        given = user_path(path)
        folder = next((each for each in (given, given / FOLDER) if (each / _DESCRIPTION).is_file()), None)
        if folder is None:
            found = f"holds no {_DESCRIPTION}" if given.is_dir() else "is not a folder"
            raise InputError(f"reward.path={given} {found}. Name the run.dir of `vla-rl classifier`.")
        values = read_json(folder / _DESCRIPTION, "threshold", "inputs")
        try:
            inputs, stored = Inputs(**values["inputs"]), float(values["threshold"])
            network = Network(inputs)
        except (AttributeError, TypeError, ValueError) as error:
            raise damaged(folder / _DESCRIPTION, error) from error
        if not 0 < stored < 1:
            raise damaged(folder / _DESCRIPTION, f"its threshold {stored} is not between 0 and 1")
        weights = read_tensors(folder / _WEIGHTS)
        check_tensors(folder / _WEIGHTS, weights, network.state_dict())
        network.load_state_dict(weights)
        return cls(inputs, network.to(device).eval(), stored if threshold is None else threshold)

"""One policy for several suites."""

import gc
from collections.abc import Sequence

import torch

from vla_rl.contracts import EnvSpec, InputError
from vla_rl.contracts.joint import joint_spec
from vla_rl.policy import PolicyConfig
from vla_rl.policy.base import Model


class JointPolicy:
    """Loaded once for all the suites, if it can be.

    A checkpoint may keep action statistics for each suite, as OpenVLA's do. It then refuses the joint spec, and is
    loaded suite by suite: once beforehand, so that a misfit is refused before anything is played, and again in turn.
    """

    def __init__(self, config: PolicyConfig, specs: Sequence[EnvSpec], device: torch.device) -> None:
        self._config, self._device = config, device
        self._by_suite = {spec.suite: joint_spec([s for s in specs if s.suite == spec.suite]) for spec in specs}
        self._suite: str | None = None  # that it is loaded for; None: all
        try:
            self.model = config.load(joint_spec(specs), device)
            self.caveats = self.model.caveats
            return
        except InputError:
            if config.path is None or len(self._by_suite) == 1:  # without a path, each suite could get other weights
                raise
        caveats = [caveat for suite in reversed(self._by_suite) for caveat in self._load(suite).caveats]
        self.caveats = tuple(dict.fromkeys(caveats))

    def of(self, spec: EnvSpec) -> Model:
        """The model for one of the suites. Hold on to no earlier one: two may not fit in memory."""
        return self.model if self._suite in (None, spec.suite) else self._load(spec.suite)

    def _load(self, suite: str) -> Model:
        vars(self).pop("model", None)
        gc.collect()
        self.model, self._suite = self._config.load(self._by_suite[suite], self._device), suite
        return self.model

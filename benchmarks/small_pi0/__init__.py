"""A LeRobot plugin for `eval_speed.py`, with which LeRobot builds π0 at the sizes of the checkpoint in `SMALL_PI0`.

LeRobot's config has no keys for them, so without it `lerobot-eval` builds 3 billion random weights. It changes no
other code.
"""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lerobot.policies.pi0 import modeling_pi0

from vla_rl_policies.pi0.checkpoint import PiSizes
from vla_rl_policies.pi0.network import patched_sizes

_SIZES, _EXPERT = PiSizes.read(Path(os.environ["SMALL_PI0"])), modeling_pi0.PiGemmaForCausalLM


def _small_expert(config: Any) -> Any:
    """LeRobot keeps the expert's unused text head, and checks its size."""
    config.vocab_size = _SIZES.vocabulary
    return _EXPERT(config=config)


modeling_pi0.PiGemmaForCausalLM = _small_expert
_UNTIL_EXIT = ExitStack()
_UNTIL_EXIT.enter_context(patched_sizes(modeling_pi0, _SIZES))

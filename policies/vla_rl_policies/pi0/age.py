"""Whether LeRobot up to 0.4.4 trained a checkpoint, which no file records.

Those versions padded non-square frames with -3 and not -1, and wrote π0.5's state into the prompt with its padding.
"""

from vla_rl.contracts import Conventions, EnvSpec
from vla_rl.policy import require_weights, tensor_types
from vla_rl_policies.lerobot.checkpoint import WEIGHTS, Checkpoint
from vla_rl_policies.lerobot.pipeline import STATE_PROMPT
from vla_rl_policies.lerobot.statistics import is_base

UNKNOWN_AGE = (
    "The checkpoint is from LeRobot 0.4 or 0.5.0, which prepared inputs differently, and its files do not say which. "
    "0.5.0 is assumed. Confirm that with policy.old_lerobot=false, or give true if it was trained with 0.4."
)

_SINCE_0_5_1 = "use_relative_actions"
_IN_0_4_4 = {"use_peft", "train_expert_only"}


def is_old(checkpoint: Checkpoint) -> bool | None:
    """Of a checkpoint in LeRobot's layout without our manifest. None: its files do not tell."""
    config = checkpoint.config
    if known := checkpoint.family.known(checkpoint.source):
        return known.old_lerobot
    if is_base(checkpoint) or _SINCE_0_5_1 in config:  # a base model will learn whichever inputs it is given
        return False
    if not config.keys() >= _IN_0_4_4:
        return True
    # 0.5.0 has the config of 0.4.4. But it stores the token embedding apart from lm_head, and never rounds SigLIP.
    if checkpoint.peft:  # the base model's weights say nothing of who trained the adapter
        return None
    require_weights(checkpoint.name, checkpoint.family.advice)
    types = tensor_types(checkpoint.name, WEIGHTS)
    signs = {not any(name.endswith("language_model.embed_tokens.weight") for name in types)}
    if config.get("dtype") == "bfloat16":
        signs.add(any(".vision_tower." in name and dtype == "BF16" for name, dtype in types.items()))
    return signs.pop() if len(signs) == 1 else None


def differences(checkpoint: Checkpoint, conventions: Conventions, spec: EnvSpec) -> list[str]:
    """What the age changes in `spec`, as it is in LeRobot since 0.5.0."""
    found = []
    state_size, padded = conventions.state_size(spec), checkpoint.config["max_state_dim"]
    if STATE_PROMPT in checkpoint.preprocessor.steps and state_size < padded:
        found.append(f"writes {state_size} state numbers into the prompt, not {padded}")
    height, width = checkpoint.config.get("image_resolution", (224, 224))
    if any(spec.cameras[role][0] * width != spec.cameras[role][1] * height for role in conventions.cameras):
        found.append("pads frames with -1, not -3")
    return found

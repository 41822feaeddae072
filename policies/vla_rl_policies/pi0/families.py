"""What LeRobot's small files look like for π0 and π0.5."""

from vla_rl.policy import LIBERO
from vla_rl_policies.lerobot.family import Default, Family, Published
from vla_rl_policies.lerobot.pipeline import STATE_PROMPT

PLAIN_PROMPT = "pi0_new_line_processor"
TOKENIZER = "google/paligemma-3b-pt-224"

_GATED = (
    f"In place of the usual {TOKENIZER}, which is gated, you can give policy.tokenizer= a folder "
    "that holds a copy of it, or openpi's paligemma_tokenizer.model."
)

LEROBOT_NAME = "lerobot/{kind}_libero_finetuned"
RLINF_PI0 = "RLinf/RLinf-Pi0-LIBERO-Spatial-Object-Goal-SFT"
RLINF_PI0_LONG = "RLinf/RLinf-Pi0-LIBERO-Long-SFT"
RLINF_PI05 = "RLinf/RLinf-Pi05-LIBERO-SFT"

_LEROBOT_PI0, _LEROBOT_PI05 = (LEROBOT_NAME.format(kind=kind) for kind in ("pi0", "pi05"))
_SHORT, _LONG = ("libero_spatial", "libero_object", "libero_goal"), ("libero_10",)
_FROM_LEROBOT = Published(LIBERO, _SHORT + _LONG, old_lerobot=True)  # its names redirect to those in _v044

# The defaults' chunks and denoising steps are those of RLinf's configs for each suite.
PI0 = Family(
    "pi0",
    prompt_steps=(PLAIN_PROMPT,),
    tokenizer_advice=_GATED,
    published={
        _LEROBOT_PI0: _FROM_LEROBOT,
        f"{_LEROBOT_PI0}_v044": _FROM_LEROBOT,
        RLINF_PI0: Published(LIBERO, _SHORT),
        RLINF_PI0_LONG: Published(LIBERO, _LONG),
    },
    defaults={
        "libero": Default(_LEROBOT_PI0, chunk=5, denoising_steps=4),
        "libero/libero_10": Default(_LEROBOT_PI0, chunk=10, denoising_steps=4),
    },
)
PI05 = Family(
    "pi05",
    prompt_steps=(STATE_PROMPT, PLAIN_PROMPT),
    tokenizer_advice=_GATED,
    published={
        _LEROBOT_PI05: _FROM_LEROBOT,
        f"{_LEROBOT_PI05}_v044": _FROM_LEROBOT,
        RLINF_PI05: Published(LIBERO, _SHORT + _LONG),
    },
    # LeRobot's π0.5 succeeds in 96% or more, which leaves RL nothing to gain.
    defaults={
        "libero": Default(RLINF_PI05, chunk=5, denoising_steps=5),
        "libero/libero_spatial": Default(RLINF_PI05, chunk=5, denoising_steps=3),
        "libero/libero_10": Default(RLINF_PI05, chunk=10, denoising_steps=5),
    },
)

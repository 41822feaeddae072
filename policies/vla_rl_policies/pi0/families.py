"""What LeRobot's small files look like for π0 and π0.5."""

from vla_rl.policy.conventions import LIBERO
from vla_rl_policies.lerobot.family import Family

PLAIN_PROMPT = "pi0_new_line_processor"
STATE_PROMPT = "pi05_prepare_state_tokenizer_processor_step"
TOKENIZER = "google/paligemma-3b-pt-224"

_GATED = (
    f"The usual tokenizer, {TOKENIZER}, is gated: accept its licence on the Hub and run `hf auth login`, "
    "or give policy.tokenizer= a folder that holds a copy."
)

PI0 = Family(
    "pi0",
    prompt_steps=(PLAIN_PROMPT,),
    tokenizer_advice=_GATED,
    published={"libero": ("lerobot/pi0_libero_finetuned", LIBERO)},
)
PI05 = Family(
    "pi05",
    prompt_steps=(STATE_PROMPT, PLAIN_PROMPT),
    tokenizer_advice=_GATED,
    published={"libero": ("lerobot/pi05_libero_finetuned", LIBERO)},
)

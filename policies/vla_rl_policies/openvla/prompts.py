"""Instructions as token ids, by the checkpoint's `tokenizer.json`."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vla_rl.contracts import EnvSpec, InputError
from vla_rl.storage import damaged
from vla_rl_policies.openvla.checkpoint import Checkpoint

TOKENIZER = "tokenizer.json"
QUESTION, ANSWER = "In: What action should the robot take to", "?\nOut:"
START, STOP, SPACE = "<s>", "</s>", "▁"  # Llama's 1, 2 and 29871

_MOST_TOKENS = 1024  # with the patches of a few cameras, that fills the 2,048 positions of OpenVLA's training


class Prompts:
    def __init__(self, checkpoint: Checkpoint, spec: EnvSpec) -> None:
        from tokenizers import Tokenizer

        path = checkpoint.folder / TOKENIZER
        try:
            self._tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # the Rust library raises a bare Exception
            raise damaged(path, " ".join(str(error).split())[:160]) from error
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        marks: list[Any] = [self._tokenizer.token_to_id(mark) for mark in (START, STOP, SPACE)]
        if None in marks:
            raise damaged(path, f"it is not Llama's: it lacks {START}, {STOP} or {SPACE}")
        self.start, self.stop, self._space = marks
        prompts = [self.ids(task.instruction) for task in spec.tasks]
        highest, limit = max(max(ids) for ids in (marks, *prompts)), checkpoint.architecture.action_ids.stop
        if highest >= limit:
            raise damaged(path, f"it gives token {highest}, and the model has {limit}")
        self._length = max(map(len, prompts), default=0)

    def __call__(self, instructions: Sequence[str]) -> tuple[Tensor, Tensor]:
        """The ids after the start token `[B, T]`, padded on the left to the longest task's, and which are real."""
        prompts = [self.ids(text) for text in instructions]
        length = max(self._length, *map(len, prompts))
        padded = torch.from_numpy(np.array([[-1] * (length - len(ids)) + ids for ids in prompts]))
        return padded.clamp(min=0), padded >= 0

    def ids(self, instruction: str) -> list[int]:
        tokens = _tokenise(self._tokenizer, instruction)
        if len(tokens) > _MOST_TOKENS:
            raise InputError(
                f"The instruction '{instruction[:40]}...' makes a prompt of {len(tokens)} tokens, and the policy reads "
                f"at most {_MOST_TOKENS}. Shorten it."
            )
        # In training a space followed the colon, and became a token of its own before the first action.
        return [*tokens, self._space]


@lru_cache(maxsize=4096)  # a server may be sent any number of instructions
def _tokenise(tokenizer: Any, instruction: str) -> list[int]:
    return tokenizer.encode(f"{QUESTION} {instruction.lower()}{ANSWER}", add_special_tokens=False).ids

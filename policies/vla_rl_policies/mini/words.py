"""Instructions as word numbers."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

PADDING, UNKNOWN = 0, 1


def split_words(instruction: str) -> list[str]:
    return re.findall(r"\w+", instruction.lower())


class Vocabulary:
    def __init__(self, words: Sequence[str]) -> None:
        self._numbers = {word: number for number, word in enumerate(words, start=UNKNOWN + 1)}

    def __len__(self) -> int:
        return len(self._numbers) + UNKNOWN + 1

    def unknown(self, instructions: Sequence[str]) -> list[str]:
        return sorted({word for text in instructions for word in split_words(text)} - set(self._numbers))

    def encode(self, instructions: Sequence[str]) -> tuple[Tensor, Tensor]:
        """The distinct sentences `[S, L]`, padded on the right, and each instruction's row in them `[B]`."""
        rows = {text: row for row, text in enumerate(dict.fromkeys(instructions))}
        sentences = [
            torch.tensor([self._numbers.get(word, UNKNOWN) for word in split_words(text)] or [UNKNOWN]) for text in rows
        ]
        padded = torch.nn.utils.rnn.pad_sequence(sentences, batch_first=True, padding_value=PADDING)
        return padded, torch.tensor([rows[text] for text in instructions])

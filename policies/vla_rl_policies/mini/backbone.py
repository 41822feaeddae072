"""The frozen backbone of `mini`. It reads the instruction, and locates what that names in the images."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn

PADDING, UNKNOWN = 0, 1

LANDMARKS = 2  # the named object and its goal
POSE_SIZE = 5  # per landmark: its offset from the tool, and its yaw as a sine and a cosine
_CHANNELS, _HEADS, _VALUES, _QUERY_SIZE = 32, 3, 12, 16


class MiniBackbone(nn.Module):
    """Estimates the poses of the named object and of its goal, relative to the tool."""

    def __init__(self, cameras: int, state_size: int, words: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, 32, padding_idx=PADDING)
        self.reader = nn.GRU(32, 32, batch_first=True, bidirectional=True)
        self.pick = nn.Linear(64, LANDMARKS)
        self.meaning = nn.Linear(64, _QUERY_SIZE)
        self.eyes = nn.ModuleList(CameraEncoder() for _ in range(cameras))
        self.readout = nn.Sequential(
            nn.Linear(cameras * CameraEncoder.size + state_size + _QUERY_SIZE, 256),
            nn.SiLU(),
            nn.Linear(256, 256),
            nn.SiLU(),
            nn.Linear(256, 128),
            nn.SiLU(),
            nn.Linear(128, POSE_SIZE),
        )

    def forward(self, frames: Sequence[Tensor], state: Tensor, sentences: Tensor, rows: Tensor) -> Tensor:
        """Return the poses `[B, LANDMARKS, POSE_SIZE]`. `sentences` and `rows` come from `Vocabulary.encode`."""
        targets = self._encode_words(sentences)[rows]
        seen = [eye(picture, targets) for eye, picture in zip(self.eyes, frames, strict=True)]
        return self.readout(torch.cat([*seen, state[:, None].expand(-1, LANDMARKS, -1), targets], dim=2))

    def _encode_words(self, sentences: Tensor) -> Tensor:
        """Embed what to look for, as `[S, LANDMARKS, Q]`. Each landmark attends to its own words."""
        present = sentences != PADDING
        packed = nn.utils.rnn.pack_padded_sequence(
            self.embedding(sentences), present.sum(dim=1).cpu(), batch_first=True, enforce_sorted=False
        )
        words, _ = nn.utils.rnn.pad_packed_sequence(self.reader(packed)[0], batch_first=True)
        attention = self.pick(words).masked_fill(~present[..., None], -torch.inf).softmax(dim=1)
        return 3 * self.meaning(attention.transpose(1, 2) @ words)


class CameraEncoder(nn.Module):
    """Encodes one camera: each query attends over the image, and reports where it looked and what it saw."""

    size = _HEADS * (2 + 1 + _VALUES)

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            _convolution(3, 16, 4, 2),
            _convolution(16, _CHANNELS, 4, 2),
            _convolution(_CHANNELS, _CHANNELS, 3, 1),
        ).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.query = nn.Linear(_QUERY_SIZE, _HEADS * _CHANNELS)
        self.value = nn.Linear(_CHANNELS, _VALUES)

    def forward(self, frames: Tensor, targets: Tensor) -> Tensor:
        """Map uint8 `frames` `[B, H, W, 3]` and `targets` `[B, LANDMARKS, Q]` to features `[B, LANDMARKS, size]`."""
        maps = self.features(frames.permute(0, 3, 1, 2).float().mul_(1 / 127.5).sub_(1.0))
        cells = maps.permute(0, 2, 3, 1).flatten(1, 2)
        queries = self.query(targets).view(len(frames), LANDMARKS * _HEADS, _CHANNELS)
        scores = queries @ cells.transpose(1, 2)
        attention = scores.softmax(dim=2)
        grid = torch.cartesian_prod(*(torch.linspace(-2, 2, n, device=maps.device) for n in maps.shape[2:]))
        presence = 0.1 * scores.amax(dim=2, keepdim=True)
        seen = torch.cat([attention @ grid, presence, self.value(attention @ cells)], dim=2)
        return seen.view(len(frames), LANDMARKS, self.size)


class Vocabulary:
    """Maps words to token ids. The ids `PADDING` and `UNKNOWN` come first."""

    def __init__(self, words: Sequence[str]) -> None:
        self._numbers = {word: number for number, word in enumerate(words, start=UNKNOWN + 1)}

    def __len__(self) -> int:
        return len(self._numbers) + UNKNOWN + 1

    def unknown(self, instructions: Sequence[str]) -> list[str]:
        return sorted({word for text in instructions for word in split_words(text)} - set(self._numbers))

    def encode(self, instructions: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Return the right-padded ids `[S, L]` of the S distinct sentences, and each instruction's row `[B]`."""
        rows = {text: row for row, text in enumerate(dict.fromkeys(instructions))}
        sentences = [
            torch.tensor([self._numbers.get(word, UNKNOWN) for word in split_words(text)] or [UNKNOWN]) for text in rows
        ]
        padded = torch.nn.utils.rnn.pad_sequence(sentences, batch_first=True, padding_value=PADDING)
        return padded, torch.tensor([rows[text] for text in instructions])


def split_words(instruction: str) -> list[str]:
    return re.findall(r"\w+", instruction.lower())


def _convolution(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )

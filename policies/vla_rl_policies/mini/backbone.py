"""The frozen part of `mini`: it finds what the instruction names in the pictures."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from vla_rl_policies.mini.words import PADDING

LANDMARKS = 2  # the named object and its goal
SIGHT = 5  # per landmark: its offset from the tool, and its yaw as a sine and a cosine
_CHANNELS, _HEADS, _VALUES, _MEANING = 32, 3, 12, 16


def _convolution(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


class Eye(nn.Module):
    """One camera: each query attends over the picture, and reports where it looked and what it saw."""

    size = _HEADS * (2 + 1 + _VALUES)

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            _convolution(3, 16, 4, 2),
            _convolution(16, _CHANNELS, 4, 2),
            _convolution(_CHANNELS, _CHANNELS, 3, 1),
        ).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.query = nn.Linear(_MEANING, _HEADS * _CHANNELS)
        self.value = nn.Linear(_CHANNELS, _VALUES)

    def forward(self, frames: Tensor, meanings: Tensor) -> Tensor:
        """uint8 frames `[B, H, W, 3]` and meanings `[B, LANDMARKS, M]` to `[B, LANDMARKS, size]`."""
        maps = self.features(frames.permute(0, 3, 1, 2).float().mul_(1 / 127.5).sub_(1.0))
        cells = maps.permute(0, 2, 3, 1).flatten(1, 2)
        queries = self.query(meanings).view(len(frames), LANDMARKS * _HEADS, _CHANNELS)
        scores = queries @ cells.transpose(1, 2)
        attention = scores.softmax(dim=2)
        grid = torch.cartesian_prod(*(torch.linspace(-2, 2, n, device=maps.device) for n in maps.shape[2:]))
        presence = 0.1 * scores.amax(dim=2, keepdim=True)
        seen = torch.cat([attention @ grid, presence, self.value(attention @ cells)], dim=2)
        return seen.view(len(frames), LANDMARKS, self.size)


class Backbone(nn.Module):
    def __init__(self, cameras: int, state_size: int, words: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, 32, padding_idx=PADDING)
        self.reader = nn.GRU(32, 32, batch_first=True, bidirectional=True)
        self.pick = nn.Linear(64, LANDMARKS)
        self.meaning = nn.Linear(64, _MEANING)
        self.eyes = nn.ModuleList(Eye() for _ in range(cameras))
        self.readout = nn.Sequential(
            nn.Linear(cameras * Eye.size + state_size + _MEANING, 256),
            nn.SiLU(),
            nn.Linear(256, 256),
            nn.SiLU(),
            nn.Linear(256, 128),
            nn.SiLU(),
            nn.Linear(128, SIGHT),
        )

    def forward(self, frames: Sequence[Tensor], state: Tensor, sentences: Tensor, rows: Tensor) -> Tensor:
        """The estimate `[B, LANDMARKS, SIGHT]`. See `Vocabulary.encode` for `sentences` and `rows`."""
        meanings = self._read(sentences)[rows]
        seen = [eye(picture, meanings) for eye, picture in zip(self.eyes, frames, strict=True)]
        return self.readout(torch.cat([*seen, state[:, None].expand(-1, LANDMARKS, -1), meanings], dim=2))

    def _read(self, sentences: Tensor) -> Tensor:
        """What to look for `[S, LANDMARKS, M]`: each landmark attends to its own words."""
        present = sentences != PADDING
        packed = nn.utils.rnn.pack_padded_sequence(
            self.embedding(sentences), present.sum(dim=1).cpu(), batch_first=True, enforce_sorted=False
        )
        words, _ = nn.utils.rnn.pad_packed_sequence(self.reader(packed)[0], batch_first=True)
        attention = self.pick(words).masked_fill(~present[..., None], -torch.inf).softmax(dim=1)
        return 3 * self.meaning(attention.transpose(1, 2) @ words)

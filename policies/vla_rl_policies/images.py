"""Resizing and JPEG compression of frames on any device, matching the libraries that the models were trained with.

The JPEG round trip uses libjpeg's fixed-point arithmetic: each step is a product with a matrix of integers, and then a
shift. float64 holds those integers exactly, and unlike an integer type it has matrix products on a GPU.
"""

import io
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_PILLOW_BITS = 22  # Pillow's weights are fixed-point numbers with so many bits after the point

_LANCZOS_LOBES = 3
_WEIGHT_BITS = 21  # a byte times two such weights is exact in float64, so no pixel depends on the batch or device

_JPEG_QUALITY = 95  # TensorFlow's default, which also halves the colour's resolution
_BLOCK = 8
_TO_YCC = ((0.299, 0.587, 0.114), (-0.16874, -0.33126, 0.5), (0.5, -0.41869, -0.08131))
_TO_RGB = ((1.0, 0.0, 1.402), (1.0, -0.34414, -0.71414), (1.0, 1.772, 0.0))
# The left half of 2^13 √2 cos((2x + 1) k π / 16), with the rounding of libjpeg's "slow" integer transform.
_COSINES = (
    (8192, 8192, 8192, 8192),
    (11363, 9633, 6437, 2260),
    (10703, 4433, -4433, -10703),
    (9633, -2259, -11362, -6436),
    (8192, -8192, -8192, 8192),
    (6437, -11362, 2261, 9633),
    (4433, -10704, 10704, -4433),
    (2260, -6436, 9633, -11363),
)


def resize_like_pillow(frames: Tensor, height: int, width: int) -> Tensor:
    """Resize uint8 `[B, H, W, 3]` to the same bytes as Pillow's bilinear filter, which widens when it shrinks."""
    for axis, size in ((2, width), (1, height)):  # Pillow rounds to bytes after each, so the order matters
        if frames.shape[axis] != size:
            frames = _resize_axis(frames, axis, size)
    return frames


def prepare_like_openvla(frames: Tensor, size: int, jpeg: bool, crop: float) -> Tensor:
    """Prepare frames as OpenVLA's evaluation does in TensorFlow: JPEG round trip, Lanczos resize, centre crop.

    Takes uint8 `[B, H, W, 3]` and returns uint8 `[B, 3, size, size]`. `crop` is the fraction of the area to keep.
    """
    planes, device = frames.permute(0, 3, 1, 2).contiguous().double(), frames.device
    if jpeg:
        planes = through_jpeg(planes)
    height, width = planes.shape[2:]
    if (height, width) != (size, size):
        planes = (_lanczos(height, size, device) @ planes @ _lanczos(width, size, device).T).round_().clamp_(0, 255)
    if crop < 1:
        zoom = _zoom(size, crop**0.5, device)
        planes = (zoom @ planes @ zoom.T).mul_(255.5 / 255)  # TensorFlow scales [0, 1] by 255.5 and truncates
    return planes.byte()


def through_jpeg(planes: Tensor) -> Tensor:
    """Compress and decompress float64 RGB `[B, 3, H, W]`, whole numbers from 0 to 255, exactly as libjpeg does."""
    tables, (height, width) = _jpeg_tables(planes.device), planes.shape[2:]
    ycc = (tables.to_ycc @ planes.flatten(2)).add_(tables.ycc_bias).floor_().view(planes.shape)
    brightness = _quantised(ycc[:, :1], tables.cosines, tables.steps[0])

    sums = functional.avg_pool2d(_padded(ycc[:, 1:], 2, 2 * _BLOCK), 2, divisor_override=1)
    halved = sums.unflatten(3, (-1, 2)).add_(tables.halving_bias).div_(4).floor_().flatten(3)
    halved = _quantised(halved, tables.cosines, tables.steps[1])[..., : (width + 1) // 2]
    # libjpeg's "fancy" upsampling is bilinear, but it only repeats the pixels of a colour plane that is this narrow.
    doubled = functional.interpolate(halved, scale_factor=2, mode="bilinear" if halved.shape[3] > 2 else "nearest")
    colour = doubled.unflatten(3, (-1, 2)).add_(tables.doubling_bias).floor_().flatten(3)

    ycc = torch.cat([brightness, colour[..., :height, :width]], dim=1)
    return (tables.to_rgb @ ycc.flatten(2)).add_(128.5).floor_().clamp_(0, 255).view(planes.shape)


def _resize_axis(frames: Tensor, axis: int, size: int) -> Tensor:
    lines = frames.movedim(axis, 0).contiguous()
    sources, weights = _taps(len(lines), size, frames.device)
    total = torch.full((size, *lines.shape[1:]), 1 << (_PILLOW_BITS - 1), dtype=torch.int32, device=frames.device)
    for source, weight in zip(sources, weights, strict=True):
        total.addcmul_(lines.index_select(0, source).int(), weight.view(-1, 1, 1, 1))
    return total.bitwise_right_shift_(_PILLOW_BITS).clamp_(0, 255).byte().movedim(0, axis)


@lru_cache(maxsize=32)
def _taps(old: int, new: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The source lines of each resized line, and their weights: both `[taps, new]`."""
    stretch = max(old / new, 1.0)
    centres = (np.arange(new) + 0.5) * (old / new)
    first = np.maximum((centres - stretch + 0.5).astype(int), 0)
    beyond = np.minimum((centres + stretch + 0.5).astype(int), old)
    sources = first + np.arange((beyond - first).max())[:, None]
    distances = np.abs(sources - centres + 0.5) / stretch
    weights = np.where((sources < beyond) & (distances < 1), 1 - distances, 0.0)
    weights = weights / weights.sum(axis=0) * 2**_PILLOW_BITS
    rounded = (weights + np.copysign(0.5, weights)).astype(np.int32)
    return torch.from_numpy(np.minimum(sources, old - 1)).to(device), torch.from_numpy(rounded).to(device)


@cache
def _lanczos(source: int, size: int, device: torch.device) -> Tensor:
    """Weights `[size, source]`. The kernel widens when it shrinks a picture, against aliasing."""
    scale = source / size
    distance = (np.arange(source) + 0.5 - (np.arange(size)[:, None] + 0.5) * scale) / max(scale, 1)
    weights = np.sinc(distance) * np.sinc(distance / _LANCZOS_LOBES) * (np.abs(distance) < _LANCZOS_LOBES)
    return _fixed_point(weights / weights.sum(1, keepdims=True), device)


@cache
def _zoom(size: int, side: float, device: torch.device) -> Tensor:
    """Bilinear weights `[size, size]` that stretch the central fraction `side` of an axis over the whole axis."""
    places = np.linspace((1 - side) / 2, (1 + side) / 2, size) * (size - 1)
    return _fixed_point(np.maximum(1 - np.abs(np.arange(size) - places[:, None]), 0), device)


def _fixed_point(weights: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy((weights * 2**_WEIGHT_BITS).round() / 2**_WEIGHT_BITS).to(device)


@dataclass(frozen=True)
class _JpegTables:
    to_ycc: Tensor  # [3, 3]
    ycc_bias: Tensor  # [3, 1]: it rounds, and centres the brightness on 0 as the colours are
    to_rgb: Tensor  # [3, 3]
    cosines: Tensor  # [frequency, place]
    steps: Tensor  # [2, 8, 8]: the quantisation of brightness, and of colour
    halving_bias: Tensor  # [2], for even and odd columns
    doubling_bias: Tensor  # likewise


def _quantised(planes: Tensor, cosines: Tensor, steps: Tensor) -> Tensor:
    """Round each block's cosine transform to multiples of `steps`. `planes` `[B, C, H, W]` are centred on 0."""
    tiles = _padded(planes, _BLOCK, _BLOCK).unflatten(3, (-1, _BLOCK)).unflatten(2, (-1, _BLOCK))
    blocks = tiles.transpose(3, 4)
    spectrum = _shifted(_shifted(blocks @ cosines.T, 11).mT @ cosines.T, 15).div_(8 * steps.T)  # transposed
    spectrum = spectrum.abs().add_(0.5).floor_().copysign_(spectrum).mul_(steps.T)
    blocks = _shifted(_shifted(spectrum @ cosines, 11).mT @ cosines, 18).clamp_(-128, 127)
    return blocks.transpose(3, 4).flatten(4).flatten(2, 3)[..., : planes.shape[2], : planes.shape[3]]


def _shifted(values: Tensor, bits: int) -> Tensor:
    """Divide by 2^`bits` in place, rounding halves up."""
    return values.mul_(2.0**-bits).add_(0.5).floor_()


def _padded(planes: Tensor, rows: int, columns: int) -> Tensor:
    """Pad the height and width to multiples of `rows` and `columns`, by repeating the edge."""
    below, right = -planes.shape[2] % rows, -planes.shape[3] % columns
    return functional.pad(planes, (0, right, 0, below), mode="replicate") if below or right else planes


@cache
def _jpeg_tables(device: torch.device) -> _JpegTables:
    from PIL import Image

    def exact(values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.float64).to(device)

    file = io.BytesIO()
    Image.new("RGB", (1, 1)).save(file, "JPEG", quality=_JPEG_QUALITY)
    steps = list(Image.open(file).quantization.values())  # type: ignore[attr-defined]
    return _JpegTables(
        to_ycc=(exact(_TO_YCC) * 2**16).round() / 2**16,
        ycc_bias=exact([[0.5 - 128], [0.5 - 2**-16], [0.5 - 2**-16]]),
        to_rgb=(exact(_TO_RGB) * 2**16).round() / 2**16,
        cosines=exact([[*half, *((-1) ** k * each for each in half[::-1])] for k, half in enumerate(_COSINES)]),
        steps=exact(steps).view(2, _BLOCK, _BLOCK),
        halving_bias=exact([1, 2]),
        doubling_bias=exact([8 / 16, 7 / 16]),
    )

"""What a frame loses in a JPEG file, on any device, to the very bytes that libjpeg gives.

Every step is libjpeg's fixed-point arithmetic: a product with a matrix of integers, and then a shift. float64
holds those integers exactly, and unlike an integer type it can be multiplied as a matrix on a GPU.
"""

import io
from dataclasses import dataclass
from functools import cache

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

_QUALITY = 95  # TensorFlow's default, which also halves the colour's resolution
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


@dataclass(frozen=True)
class _Tables:
    to_ycc: Tensor  # [3, 3]
    ycc_bias: Tensor  # [3, 1]: it rounds, and centres the brightness on 0 as the colours are
    to_rgb: Tensor  # [3, 3]
    cosines: Tensor  # [frequency, place]
    steps: Tensor  # [2, 8, 8]: the quantisation of brightness, and of colour
    halving_bias: Tensor  # [2], for even and odd columns
    doubling_bias: Tensor  # likewise


def through_jpeg(planes: Tensor) -> Tensor:
    """float64 RGB `[B, 3, H, W]`, in whole numbers from 0 to 255, after compression and decompression."""
    tables, (height, width) = _tables(planes.device), planes.shape[2:]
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


def _quantised(planes: Tensor, cosines: Tensor, steps: Tensor) -> Tensor:
    """`[B, C, H, W]` about 0, with each block's cosine transform rounded to multiples of `steps`."""
    tiles = _padded(planes, _BLOCK, _BLOCK).unflatten(3, (-1, _BLOCK)).unflatten(2, (-1, _BLOCK))
    blocks = tiles.transpose(3, 4)
    spectrum = _shifted(_shifted(blocks @ cosines.T, 11).mT @ cosines.T, 15).div_(8 * steps.T)  # transposed
    spectrum = spectrum.abs().add_(0.5).floor_().copysign_(spectrum).mul_(steps.T)
    blocks = _shifted(_shifted(spectrum @ cosines, 11).mT @ cosines, 18).clamp_(-128, 127)
    return blocks.transpose(3, 4).flatten(4).flatten(2, 3)[..., : planes.shape[2], : planes.shape[3]]


def _shifted(values: Tensor, bits: int) -> Tensor:
    """Divided by 2^`bits`, with halves rounded up. In place."""
    return values.mul_(2.0**-bits).add_(0.5).floor_()


def _padded(planes: Tensor, rows: int, columns: int) -> Tensor:
    """To multiples of so many `rows` and `columns`, by repeating the last."""
    below, right = -planes.shape[2] % rows, -planes.shape[3] % columns
    return functional.pad(planes, (0, right, 0, below), mode="replicate") if below or right else planes


@cache
def _tables(device: torch.device) -> _Tables:
    def exact(values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.float64).to(device)

    file = io.BytesIO()
    Image.new("RGB", (1, 1)).save(file, "JPEG", quality=_QUALITY)
    steps = list(Image.open(file).quantization.values())  # type: ignore[attr-defined]
    return _Tables(
        to_ycc=(exact(_TO_YCC) * 2**16).round() / 2**16,
        ycc_bias=exact([[0.5 - 128], [0.5 - 2**-16], [0.5 - 2**-16]]),
        to_rgb=(exact(_TO_RGB) * 2**16).round() / 2**16,
        cosines=exact([[*half, *((-1) ** k * each for each in half[::-1])] for k, half in enumerate(_COSINES)]),
        steps=exact(steps).view(2, _BLOCK, _BLOCK),
        halving_bias=exact([1, 2]),
        doubling_bias=exact([8 / 16, 7 / 16]),
    )

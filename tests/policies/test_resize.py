import numpy as np
import pytest
import torch
from PIL import Image

from vla_rl_policies.images import resize_like_pillow


@pytest.mark.parametrize(
    ("old", "new"), [((256, 256), (224, 224)), ((480, 640), (168, 224)), ((64, 37), (224, 129)), ((9, 50), (9, 7))]
)
def test_frames_are_resized_to_pillows_very_bytes(old, new):
    frames = np.random.default_rng(0).integers(256, size=(2, *old, 3), dtype=np.uint8)
    expected = [np.asarray(Image.fromarray(each).resize(new[::-1], Image.Resampling.BILINEAR)) for each in frames]
    np.testing.assert_array_equal(resize_like_pillow(torch.from_numpy(frames), *new).numpy(), expected)

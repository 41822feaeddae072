import io

import numpy as np
import pytest
from PIL import Image

from vla_rl.contracts import InputError
from vla_rl_robot.driver import Frame
from vla_rl_robot.images import frame_to_image
from vla_rl_robot.settings import CameraConfig

RGB = np.random.default_rng(0).integers(0, 256, (16, 20, 3), np.uint8)
PLAIN = CameraConfig("/camera")


def raw(pixels, encoding, padding=0):
    rows = np.pad(pixels.reshape(len(pixels), -1), ((0, 0), (0, padding)), constant_values=77)
    return Frame(0.0, rows.tobytes(), encoding, *pixels.shape[:2], rows.shape[1])


def compressed(pixels, kind):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), kind)
    return Frame(0.0, buffer.getvalue(), "compressed")


@pytest.mark.parametrize("padding", [0, 5])
@pytest.mark.parametrize(
    ("encoding", "channels"),
    [("rgb8", [0, 1, 2]), ("bgr8", [2, 1, 0]), ("rgba8", [0, 1, 2, 0]), ("bgra8", [2, 1, 0, 1])],
)
def test_every_channel_order_and_row_padding_gives_the_same_picture(encoding, channels, padding):
    assert (frame_to_image(raw(RGB[..., channels], encoding, padding), PLAIN, (16, 20)) == RGB).all()


def test_compressed_and_grey_frames_become_rgb():
    assert (frame_to_image(compressed(RGB, "PNG"), PLAIN, (16, 20)) == RGB).all()
    orange = np.full((16, 20, 3), (250, 120, 10), np.uint8)
    assert np.abs(frame_to_image(compressed(orange, "JPEG"), PLAIN, (16, 20)) - orange.astype(int)).max() < 4
    assert (frame_to_image(raw(RGB[..., 0], "mono8"), PLAIN, (16, 20)) == RGB[..., :1]).all()


@pytest.mark.parametrize(
    ("setting", "mounted"),
    [("upside_down", np.rot90(RGB, 2)), ("mirrored", RGB[:, ::-1]), ("swap_red_blue", RGB[..., ::-1])],
)
def test_a_cameras_mounting_is_undone(setting, mounted):
    assert (frame_to_image(raw(mounted, "rgb8"), CameraConfig("/camera", **{setting: True}), (16, 20)) == RGB).all()


@pytest.mark.parametrize("given", [(480, 640), (101, 37), (16, 20), (1, 1), (2, 300)])
@pytest.mark.parametrize("size", [(224, 224), (30, 41), (1, 1)])
def test_resizing_equals_pillows_but_for_rounding_and_keeps_white(given, size):
    pixels = np.random.default_rng(0).integers(0, 256, (*given, 3), np.uint8)
    top, left = np.maximum(given - min(np.divide(given, size)) * np.array(size), 0) / 2
    box = left, top, given[1] - left, given[0] - top
    expected = np.array(Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BILINEAR, box), int)
    assert np.abs(frame_to_image(raw(pixels, "rgb8"), PLAIN, size) - expected).max() <= 1
    assert (frame_to_image(raw(pixels | 255, "rgb8", padding=3), PLAIN, size) == 255).all()


def test_the_middle_is_kept_and_nothing_is_stretched():
    assert (frame_to_image(raw(RGB, "rgb8"), PLAIN, (16, 16)) == RGB[:, 2:18]).all()
    large = RGB.repeat(8, axis=0).repeat(8, axis=1)
    assert np.corrcoef(frame_to_image(raw(large, "rgb8"), PLAIN, (16, 16)).ravel(), RGB[:, 2:18].ravel())[0, 1] > 0.9


@pytest.mark.parametrize(
    ("setting", "mounted"),
    [("swap_red_blue", RGB[..., ::-1]), ("upside_down", np.rot90(RGB, 2)), ("mirrored", RGB[:, ::-1])],
)
def test_a_crop_counts_in_the_upright_frame(setting, mounted):
    camera = CameraConfig.of("scene", {"source": "/camera", "crop": [3, 1, 11, 7], setting: True})
    assert (frame_to_image(raw(mounted, "rgb8"), camera, (6, 8)) == RGB[1:7, 3:11]).all()
    assert (frame_to_image(raw(mounted, "rgb8"), camera, (6, 6)) == RGB[1:7, 4:10]).all()


def test_nothing_outside_a_crop_bleeds_into_the_image():
    pixels = np.full((90, 160, 3), 255, np.uint8)
    pixels[10:70, 20:80] = 0
    assert not frame_to_image(raw(pixels, "rgb8"), CameraConfig("/camera", crop=(20, 10, 80, 70)), (16, 16)).any()


@pytest.mark.parametrize("given", [(720, 1280), (480, 640), (101, 37), (224, 224)])
def test_padding_keeps_the_whole_frame_as_openpis_client_does(given):
    image_tools = pytest.importorskip("openpi_client.image_tools")
    pixels = np.random.default_rng(0).integers(0, 256, (*given, 3), np.uint8)
    ours = frame_to_image(raw(pixels, "rgb8"), CameraConfig.of("scene", "/camera", fit="pad"), (224, 224))
    assert np.abs(ours - image_tools.resize_with_pad(pixels, 224, 224).astype(int)).max() <= 1


def test_a_cameras_own_fit_goes_before_the_robots():
    assert CameraConfig.of("scene", {"source": 0, "fit": "crop"}, fit="pad").fit == "crop"


def test_a_crop_beyond_the_frame_is_refused():
    with pytest.raises(InputError, match="gives 20×16 pixels, and its crop reaches to 21×16"):
        frame_to_image(raw(RGB, "rgb8"), CameraConfig("/camera", crop=(0, 0, 21, 16)), (16, 16))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("crop", each) for each in ([0, 0, 8], [8, 0, 8, 8], [-1, 0, 8, 8], [0, 0, 0.5, 0.5], "all")],
        *[("delay_s", each) for each in (-0.1, float("nan"), 200, True, "0.1")],
        ("fit", "stretch"),
    ],
)
def test_a_bad_camera_setting_is_refused_by_its_key(key, value):
    with pytest.raises(InputError, match=f"robot.cameras.scene.{key}"):
        CameraConfig.of("scene", {"source": "/camera", key: value})


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (Frame(0.0, b"", "16UC1", 4, 4, 8), "'16UC1' frames"),
        (Frame(0.0, bytes(10), "rgb8", 4, 4, 12), "cannot be decoded"),
        (Frame(0.0, bytes(48), "rgb8", 4, 4, 3), "cannot be decoded"),
        (Frame(0.0, bytes(48), "bgra8", 4, 4, 12), "cannot be decoded"),
        (Frame(0.0, bytes(48), "rgb8", -4, -4, 12), "the limit is"),
        (Frame(0.0, b"", "rgb8", 0, 0, 0), "the limit is"),
        (Frame(0.0, b"not a picture", "compressed"), "cannot be decoded"),
        (Frame(0.0, b"", "rgb8", 10**5, 10**5, 3 * 10**5), "the limit is"),
    ],
)
def test_a_frame_that_cannot_be_used_is_refused_by_its_source(frame, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        frame_to_image(frame, PLAIN, (16, 16))
    assert "/camera" in str(refusal.value)

import ctypes.util
import time

import av
import numpy as np
import pytest

from tests.robot.direct.rig import direct_config, eventually, script
from vla_rl.contracts import InputError
from vla_rl_robot.safety import Mode, Reason

pytestmark = [pytest.mark.franky, pytest.mark.slow]
needs_libusb = pytest.mark.skipif(not ctypes.util.find_library("usb-1.0"), reason="pyrealsense2 needs libusb-1.0-0")
RATE = 20


def write_video(path, frames):
    """Lossless. The top left is red, and the green of the bottom half counts the frames."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("ffv1", RATE, width=64, height=48, pix_fmt="bgr0")
        for index in range(frames):
            pixels = np.zeros((48, 64, 3), np.uint8)
            pixels[:24, :32, 0], pixels[24:, :, 1] = 255, min(index, 255)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return path


def test_a_video_reaches_the_policy_as_upright_rgb_and_no_faster_than_its_rate(connect, tmp_path):
    path, began = write_video(tmp_path / "scene.avi", 1000), time.monotonic()
    operator = connect(f"robot.cameras.scene={path}", "robot.image_size=[48,64]")
    image = operator.begin().images["scene"][0]
    assert image[0, 0].tolist() == [255, 0, 0] and image[0, -1].tolist() == [0, 0, 0]
    for _ in range(5):
        step = operator.step()
        assert step.observation.images["scene"][0, -1, 0, 1] <= (time.monotonic() - began) * RATE
        assert step.ages["scene"] >= 0
    eventually(lambda: operator.step().observation.images["scene"][0, -1, 0, 1] > image[-1, 0, 1])


def test_the_end_of_a_video_is_a_dead_camera(connect, tmp_path, capfd):
    path = write_video(tmp_path / "scene.avi", 5)
    operator = connect(f"robot.cameras.scene={path}", "robot.safety.frame_timeout=0.5")
    eventually(lambda: "The scene camera: Its video has ended." in capfd.readouterr().err)
    eventually(lambda: (report := operator.status(frames=True)).time > report.frames["scene"].stamp + 0.6)
    operator.say("arm")
    assert eventually(lambda: operator.status().fault).reason is Reason.STALE_FRAME
    assert operator.status().mode is Mode.DISARMED


def test_a_source_that_is_no_video_is_refused(tmp_path):
    (path := tmp_path / "notes.txt").write_text("no video")
    with pytest.raises(InputError, match=r"robot\.cameras\.scene=.*notes\.txt cannot be opened"):
        direct_config(f"robot.cameras.scene={path}").open()


@needs_libusb
def test_a_realsense_that_is_not_there_is_refused():
    with pytest.raises(InputError, match=r"realsense:0000 is not connected\. RealSense cameras found"):
        direct_config("robot.cameras.wrist=realsense:0000").open()


@needs_libusb
def test_a_realsense_frame_is_rgb_and_stamped_at_its_capture(tmp_path):
    frame = script("recorded_realsense.py", tmp_path, 64)
    assert frame["layout"] == ["rgb8", 48, 64, 192] and frame["whole"]
    assert abs(frame["stamp"]) < 0.9  # seconds into a recording that was played back over a second later


@needs_libusb
def test_a_size_that_a_realsense_does_not_offer_is_refused(tmp_path):
    assert "does not stream 80×48 at 30 Hz" in script("recorded_realsense.py", tmp_path, 80)

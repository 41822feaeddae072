"""`recorded_realsense.py FOLDER WIDTH`, for the franky environment: librealsense plays back a camera of 64×48."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pyrealsense2 as rs

from vla_rl.contracts import InputError
from vla_rl_robot.direct import devices
from vla_rl_robot.direct.settings import CaptureConfig

PIXELS = np.full((48, 64, 3), (200, 100, 50), np.uint8)


def record(path, captured):
    device, stream, lens = rs.software_device(), rs.video_stream(), rs.intrinsics()
    lens.width, lens.height = stream.width, stream.height = 64, 48
    stream.type, stream.fmt, stream.fps, stream.bpp, stream.intrinsics = rs.stream.color, rs.format.rgb8, 30, 3, lens
    sensor = device.add_sensor("Colour")
    profile = sensor.add_video_stream(stream).as_video_stream_profile()
    device.register_info(rs.camera_info.serial_number, "0123")
    recorder = rs.recorder(path, device)
    sensor.open(profile)
    sensor.start(lambda _: None)
    for number in range(30):
        frame = rs.software_video_frame()
        frame.pixels, frame.bpp, frame.stride, frame.profile, frame.frame_number = PIXELS, 3, 64 * 3, profile, number
        frame.domain, frame.timestamp = rs.timestamp_domain.system_time, captured * 1000 + number / 100
        sensor.on_video_frame(frame)
        time.sleep(1 / 30)
    sensor.stop()
    sensor.close()
    del recorder


def main(folder, width):
    path, began = str(Path(folder) / "camera.db3"), time.monotonic()
    record(path, time.time())
    context = rs.context()
    playback = context.load_device(path)
    rs.context = lambda: context  # a recording is a device only in the context that has loaded it
    devices._OLDEST_S = 1000.0  # however long this machine took over the recording
    try:
        camera = devices.open_camera("wrist", "realsense:0123", CaptureConfig(int(width), 48, 30))
    except InputError as error:
        return str(error)
    while (frame := camera.frame) is None:
        time.sleep(0.01)
    camera.close()
    del playback
    layout = [frame.encoding, frame.height, frame.width, frame.step]
    return {"layout": layout, "whole": frame.data == PIXELS.tobytes(), "stamp": frame.stamp - began}


print(json.dumps(main(*sys.argv[1:])))

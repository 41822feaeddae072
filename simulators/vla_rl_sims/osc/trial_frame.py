"""A script that draws a frame with the back end in MUJOCO_GL. It runs apart, since broken drivers crash.

It prints two lines: EGL's number of the GPU that it chose, which may be empty, and the device's name.
"""

import ctypes
import importlib
import os

_EGL_CUDA_DEVICE_NV = 0x323A  # answers with CUDA's number, among the visible devices
_GPU = int(os.environ.get("VLA_RL_GPU") or 0)  # as `policy_gpu`, which this script cannot import
_RED_BALL = """
<mujoco><worldbody>
  <camera pos="0 0 1"/>
  <geom size="0.3" rgba="1 0 0 1"/>
</worldbody></mujoco>
"""


def own_egl_device() -> str:
    """Return EGL's number of this learner's GPU, or "". EGL ignores CUDA_VISIBLE_DEVICES and would use the first."""
    from mujoco.egl import egl_ext

    if not (address := egl_ext.eglGetProcAddress(b"eglQueryDeviceAttribEXT")):
        return ""
    query = ctypes.CFUNCTYPE(ctypes.c_uint, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(address)
    for number, device in enumerate(egl_ext.eglQueryDevicesEXT()):
        cuda = ctypes.c_ssize_t(-1)
        if query(ctypes.cast(device, ctypes.c_void_p), _EGL_CUDA_DEVICE_NV, ctypes.byref(cuda)) and cuda.value == _GPU:
            return str(number)
    return ""


def main() -> None:
    # By name, because `import mujoco` alone hides why a back end did not load.
    importlib.import_module(f"mujoco.{os.environ['MUJOCO_GL']}")
    import mujoco
    from OpenGL import GL

    chooses = os.environ["MUJOCO_GL"] == "egl" and "MUJOCO_EGL_DEVICE_ID" not in os.environ
    if chosen := own_egl_device() if chooses and (os.environ.get("CUDA_VISIBLE_DEVICES") or _GPU) else "":
        os.environ["MUJOCO_EGL_DEVICE_ID"] = chosen
    model = mujoco.MjModel.from_xml_string(_RED_BALL)
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    with mujoco.Renderer(model, 32, 32) as renderer:
        renderer.update_scene(data, camera=0)
        red, green, blue = renderer.render()[16, 16].tolist()
        if red < max(green, blue) + 50:
            raise SystemExit(f"a red ball came out as RGB {red}, {green}, {blue}")
        print(chosen, GL.glGetString(GL.GL_RENDERER).decode(), sep="\n")


if __name__ == "__main__":
    main()

"""Draws a frame with the back end in MUJOCO_GL and prints the device. Run alone: broken drivers crash."""

import importlib
import os

_RED_BALL = """
<mujoco><worldbody>
  <camera pos="0 0 1"/>
  <geom size="0.3" rgba="1 0 0 1"/>
</worldbody></mujoco>
"""


def main() -> None:
    # By name, because `import mujoco` alone hides why a back end did not load.
    importlib.import_module(f"mujoco.{os.environ['MUJOCO_GL']}")
    import mujoco
    from OpenGL import GL

    model = mujoco.MjModel.from_xml_string(_RED_BALL)
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    with mujoco.Renderer(model, 32, 32) as renderer:
        renderer.update_scene(data, camera=0)
        red, green, blue = renderer.render()[16, 16].tolist()
        if red < max(green, blue) + 50:
            raise SystemExit(f"a red ball came out as RGB {red}, {green}, {blue}")
        print(GL.glGetString(GL.GL_RENDERER).decode())


if __name__ == "__main__":
    main()

import mujoco
import numpy as np
import pytest

from vla_rl_sims.rendering import Renderer

SCENE = """
<mujoco>
  <statistic extent="1"/>
  <visual><headlight ambient="0.2 0.2 0.2" diffuse="0 0 0"/></visual>
  <asset>
    <mesh name="wedge" vertex="0 0 0  .4 0 0  0 .3 0  0 0 .35  .3 .3 .1"/>
    <hfield name="hill" nrow="3" ncol="3" size=".25 .2 .2 .001" elevation="0 0 0  0 1 .5  0 0 0"/>
    <texture name="cloth" type="2d" builtin="flat" rgb1="1 0 1" rgb2="1 0 1" width="4" height="4"/>
    <material name="cloth" texture="cloth" rgba=".5 1 1 1"/>
  </asset>
  <worldbody>
    <light directional="true" dir="0 0 -1" diffuse=".6 .6 .6"/>
    <camera pos="0.1 -1.7 1.3" xyaxes="1 .1 0 0 .6 .8" fovy="55"/>
    <camera pos="-.1 .1 .25" xyaxes=".3 -1 0 .3 .1 1" fovy="110"/>
    <camera pos="0 0 3" fovy="40"/>
    <geom type="plane" size="0 0 1" material="cloth"/>
    <geom type="sphere" pos="-.6 -.3 .2" size=".18" rgba="1 0 0 1"/>
    <geom type="capsule" pos="0 -.4 .25" size=".08 .2" euler="60 30 0"/>
    <geom type="ellipsoid" pos=".6 -.3 .2" size=".1 .2 .15" euler="10 30 50"/>
    <geom type="cylinder" pos="-.6 .4 .25" size=".15 .12" euler="40 -20 0"/>
    <geom type="box" pos="0 .5 .2" size=".3 .1 .15" euler="15 25 35"/>
    <geom type="mesh" mesh="wedge" pos=".2 -.1 .05" euler="10 0 20"/>
    <geom type="hfield" hfield="hill" pos=".7 .6 .002"/>
    <geom type="box" pos="0 0 .8" size=".4 .4 .01" group="3"/>
    <geom type="box" pos="0 0 .9" size=".4 .4 .01" rgba="1 1 1 0"/>
  </worldbody>
</mujoco>
"""


@pytest.fixture(scope="module")
def scene():
    model = mujoco.MjModel.from_xml_string(SCENE)
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    return model, data, Renderer(model)


@pytest.mark.parametrize(("camera", "shapes"), [(0, 8), (1, 4), (2, 8)], ids=["outside", "among them", "above"])
def test_every_shape_is_where_mujocos_own_ray_caster_finds_it(scene, camera, shapes):
    model, data, renderer = scene
    height, width = 48, 64
    surfaces, geoms = renderer.surfaces(data, camera, height, width)
    focal = height / 2 / np.tan(np.radians(model.cam_fovy[camera]) / 2)
    groups, hit = np.array([1, 1, 1, 0, 0, 0], np.uint8), np.zeros(1, np.int32)
    wrong = 0
    for y, x in np.ndindex(height, width):
        ray = data.cam_xmat[camera].reshape(3, 3) @ [(x + 0.5 - width / 2) / focal, (height / 2 - y - 0.5) / focal, -1]
        depth = mujoco.mj_ray(model, data, data.cam_xpos[camera], ray, groups, 1, -1, hit)
        wrong += hit[0] != geoms[y, x] or (hit[0] >= 0 and abs(depth - surfaces[y, x, 0]) > 1e-4 * depth)
    assert wrong <= 3, "a ray may graze an edge"
    assert len(np.unique(geoms[geoms >= 0])) >= shapes


def test_colours_follow_lamberts_law(scene):
    _, data, renderer = scene
    frame, (surfaces, geoms) = renderer.render(data, 2, 200, 200), renderer.surfaces(data, 2, 200, 200)
    assert np.unique(frame[geoms == 0], axis=0).tolist() == [[102, 0, 204]], "0.8 of material times texture"
    upward = (3 - surfaces[geoms == 1][:, 0] - 0.2) / 0.18  # the sphere's normal, from its height
    assert frame[geoms == 1][:, 0] == pytest.approx(255 * (0.2 + 0.6 * upward.clip(0)), abs=1)
    assert not frame[geoms == 1][:, 1:].any()

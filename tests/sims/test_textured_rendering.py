"""The textured renderer on small models, against MuJoCo's ray casting and OpenGL's equations."""

import mujoco
import numpy as np
import pytest

from vla_rl_sims.rendering.textured import TexturedRenderer, tessellation
from vla_rl_sims.rendering.textured.meshes import levels_of, weld

pytestmark = pytest.mark.slow  # whichever runs first compiles the kernels

WHITE_LIGHT = 'ambient="1 1 1" diffuse="0 0 0" specular="0 0 0"'
ABOVE = '<camera pos="0 0 1" fovy="90"/>'  # sees the floor from -1 to 1
SHAPES = """
<light pos="0 0 3" dir="0 0 -1"/>
<camera pos="0.1 -1.7 1.3" xyaxes="1 .1 0 0 .6 .8" fovy="55"/>
<camera pos="-.1 .1 .25" xyaxes=".3 -1 0 .1 .03 1" fovy="110"/>
<geom type="plane" size="0 0 1"/>
<geom type="sphere" pos="-.6 -.3 .2" size=".18"/>
<geom type="capsule" pos="0 -.4 .25" size=".08 .2" euler="60 30 0"/>
<geom type="ellipsoid" pos=".6 -.3 .2" size=".1 .2 .15" euler="10 30 50"/>
<geom type="cylinder" pos="-.6 .4 .25" size=".15 .12" euler="40 -20 0"/>
<geom type="box" pos="0 .5 .2" size=".3 .1 .15" euler="15 25 35"/>
<geom type="mesh" mesh="wedge" pos=".2 -.1 .05" euler="10 0 20"/>
<geom type="hfield" hfield="hill" pos=".7 .6 .02"/>
<geom type="box" pos="0 0 .8" size=".4 .4 .01" group="3"/>
<geom type="box" pos="0 0 .9" size=".4 .4 .01" rgba="1 1 1 0"/>
"""
SHAPE_ASSETS = """
<mesh name="wedge" vertex="0 0 0  .4 0 0  0 .3 0  0 0 .35  .3 .3 .1"/>
<hfield name="hill" nrow="3" ncol="3" size=".25 .2 .2 .001" elevation="0 0 0  0 1 .5  0 0 0"/>
"""
RED, GREEN, BLUE, WHITE = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)
QUARTERS = np.array([[RED, GREEN], [BLUE, WHITE]], np.uint8).repeat(8, axis=0).repeat(8, axis=1)
FACES = np.array([RED, GREEN, BLUE, (255, 255, 0), (255, 0, 255), (0, 255, 255)], np.uint8)  # +x, -x, +y, -y, +z, -z
AXES = [(1, 0, 0), (-1, 0, 0), (0, 1, 0), (0, -1, 0), (0, 0, 1), (0, 0, -1)]


class Scene:
    def __init__(self, world, assets="", headlight=WHITE_LIGHT, texels=None):
        self.model = mujoco.MjModel.from_xml_string(f"""
            <mujoco><statistic extent="1"/><visual><headlight {headlight}/></visual>
            <asset>{assets}</asset><worldbody>{world}</worldbody></mujoco>""")
        if texels is not None:
            self.model.tex_data[:] = texels.ravel()
        self.data, self.renderer = mujoco.MjData(self.model), TexturedRenderer(self.model)

    def capture(self):
        mujoco.mj_forward(self.model, self.data)
        return self.renderer.capture(self.data)

    def draw(self, height=32, width=32, camera=0):
        return self.renderer.draw(self.capture(), camera, height, width).astype(int)


def texture(kind, width, height, material=""):
    return f"""<texture name="t" type="{kind}" builtin="flat" width="{width}" height="{height}"/>
               <material name="m" texture="t" {material}/>"""


def cast_rays(scene, camera, height, width):
    focal = height / 2 / np.tan(np.radians(scene.model.cam_fovy[camera]) / 2)
    origin, rotation = scene.data.cam_xpos[camera], scene.data.cam_xmat[camera].reshape(3, 3)
    geoms, hit, groups = np.empty((height, width), int), np.zeros(1, np.int32), np.array([1, 1, 1, 0, 0, 0], np.uint8)
    for row, column in np.ndindex(height, width):
        ray = rotation @ [(column + 0.5 - width / 2) / focal, (height / 2 - row - 0.5) / focal, -1]
        depth = mujoco.mj_ray(scene.model, scene.data, origin, ray, groups, 1, -1, hit)
        geoms[row, column] = hit[0] if depth < scene.model.vis.map.zfar else -1
    return geoms


@pytest.fixture(scope="module")
def shapes():
    return Scene(SHAPES, SHAPE_ASSETS)


@pytest.mark.parametrize(("camera", "height", "width", "visible"), [(0, 120, 161, 8), (1, 75, 50, 2)])
def test_each_shape_is_where_mujocos_rays_find_it(shapes, camera, height, width, visible):
    ours = shapes.renderer.segment(shapes.capture(), camera, height, width)
    expected = cast_rays(shapes, camera, height, width)
    assert len(np.unique(expected[expected >= 0])) >= visible
    for geom in np.union1d(ours, expected):
        assert ((ours == geom) & (expected == geom)).sum() > 0.93 * ((ours == geom) | (expected == geom)).sum(), geom


def test_a_floor_that_passes_behind_the_camera_has_no_cracks():
    scene = Scene('<camera pos="0 0 .02" euler="35 0 45" fovy="90"/><geom type="plane" size="3 3 .05" rgba="1 1 1 1"/>')
    assert (scene.draw(96, 96) == 255).all()


def test_the_near_plane_cuts_a_surface():
    scene = Scene('<camera pos="0 0 .01" fovy="90"/><geom type="plane" size="1 1 1" euler="20 0 0"/>')
    geoms = scene.renderer.segment(scene.capture(), 0, 32, 32)  # near is 0.01, which the floor reaches in the middle
    assert (geoms[:16] == -1).all() and (geoms[16:] == 0).all()


def test_an_edge_is_smoothed_by_the_share_of_the_pixel_that_it_covers():
    for quarters in range(5):
        edge = quarters / 4 * 2 / 32
        row = Scene(f'{ABOVE}<geom type="plane" pos="{edge - 2} 0 0" size="2 2 1" rgba="1 1 1 1"/>').draw()[9, :, 0]
        assert row[15:18] == pytest.approx([255, 255 * quarters / 4, 0], abs=1)


def test_lighting_follows_opengls_equation():
    scene = Scene(
        f"""{ABOVE}<geom type="plane" size="1.2 1.2 .006" material="m"/>
        <light pos=".3 .2 .8" dir="-.2 0 -1" cutoff="50" exponent="3" attenuation="1 .2 .3"
               ambient=".05 .05 .05" diffuse=".7 .6 .5" specular=".4 .5 .6"/>
        <light directional="true" dir="0 .6 -.8" diffuse=".1 .2 .1" specular="0 0 0"/>""",
        '<material name="m" rgba=".8 .6 .4 1" emission=".1" specular=".7" shininess=".2"/>',
        headlight='ambient=".1 .1 .1" diffuse=".15 .15 .15" specular="0 0 0"',
    )

    def unit(vectors):
        return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)

    centres = (np.arange(64) + 0.5) / 32 - 1
    points = np.stack([*np.meshgrid(centres, -centres), np.zeros((64, 64))], axis=2)
    colour, offset = np.array([0.8, 0.6, 0.4]), [0.3, 0.2, 0.8] - points
    distance, towards = np.linalg.norm(offset, axis=2, keepdims=True), unit(offset)
    cosine = (-towards @ unit(np.array([-0.2, 0, -1])))[..., None]
    gleam = unit(towards + unit([0, 0, 1] - points))[..., 2:] ** (0.2 * 128)
    spot = colour * (0.05 + towards[..., 2:] * [0.7, 0.6, 0.5]) + 0.7 * gleam * [0.4, 0.5, 0.6]
    spot *= (cosine > np.cos(np.radians(50))) * cosine**3 / (1 + 0.2 * distance + 0.3 * distance**2)
    expected = (colour * (0.1 + 0.1 + 0.15 + 0.8 * np.array([0.1, 0.2, 0.1])) + spot).clip(0, 1)
    off_the_rim = np.abs(cosine[..., 0] - np.cos(np.radians(50))) > 0.02
    assert np.abs(scene.draw(64, 64) - 255 * expected)[off_the_rim].max() < 1.5


def test_a_stretched_shape_is_lit_by_its_true_normals():
    scene = Scene(
        '<camera pos="0 0 100" fovy="1.1459"/><geom type="ellipsoid" size="1 1 .3" rgba="1 1 1 1"/>',
        headlight='ambient="0 0 0" diffuse="1 1 1" specular="0 0 0"',
    )
    scene.model.vis.map.zfar = 200
    scene.renderer = TexturedRenderer(scene.model)
    x = (np.arange(20, 108) + 0.5) / 64 - 1
    slope = 0.3 * x / np.sqrt(1 - x**2)
    assert scene.draw(128, 128)[64, 20:108, 0] == pytest.approx(255 / np.hypot(1, slope), abs=8)


@pytest.mark.parametrize(
    ("geom", "material", "tiles"),
    [
        ('type="plane" size="1 1 1"', "", 1),
        ('type="plane" size="1 1 1"', 'texrepeat="3 3"', 3),
        ('type="plane" size="3 3 1"', 'texrepeat="3 3"', 1),
        ('type="plane" size="3 3 1"', 'texrepeat="3 3" texuniform="true"', 3),
        ('type="box" pos="0 0 -1" size="3 3 1"', 'texrepeat="3 3"', 1),
        ('type="box" pos="0 0 -1" size="3 3 1"', 'texuniform="true"', 1),
    ],
)
def test_a_flat_texture_lies_upright_and_repeats(geom, material, tiles):
    scene = Scene(f'{ABOVE}<geom {geom} material="m"/>', texture("2d", 16, 16, material), texels=QUARTERS)
    middles = scene.draw(32 * tiles, 32 * tiles)[8::16, 8::16]
    assert (middles == np.tile(QUARTERS[::8, ::8], (tiles, tiles, 1))).all()


def test_a_mesh_uses_its_own_texture_coordinates():
    pyramid = """<mesh name="p" vertex="-1 -1 0  1 -1 0  1 1 0  -1 1 0  0 0 -1" texcoord="1 0  1 1  0 1  0 0  0 0"
                  face="0 1 2  0 2 3  1 0 4  2 1 4  3 2 4  0 3 4"/>"""
    world = f'{ABOVE}<geom type="mesh" mesh="p" material="m"/>'
    scene = Scene(world, pyramid + texture("2d", 16, 16), texels=QUARTERS)
    assert (scene.draw()[8::16, 8::16] == [[RED, BLUE], [GREEN, WHITE]]).all()  # u runs down the picture, v across


@pytest.mark.parametrize("side", [256, 1200])
def test_a_texture_finer_than_the_pixels_averages_out(side):
    noise = np.random.default_rng(0).integers(0, 2, (side, side, 3), np.uint8) * 255
    scene = Scene(f'{ABOVE}<geom type="plane" size="1 1 1" material="m"/>', texture("2d", side, side), texels=noise)
    picture = scene.draw(12, 12)
    assert picture.mean() == pytest.approx(127.5, abs=2) and picture.std() < 10


def test_texels_are_interpolated_and_wrap_round():
    stripes = np.array([[(0, 0, 0), WHITE]] * 2, np.uint8)
    scene = Scene(f'{ABOVE}<geom type="plane" size="1 1 1" material="m"/>', texture("2d", 2, 2), texels=stripes)
    expected = np.interp((np.arange(32) + 0.5) / 32, [0.25, 0.75], [0, 255], period=1)
    assert scene.draw()[5, :, 0] == pytest.approx(expected, abs=1)


def test_a_cube_texture_puts_each_face_on_its_side():
    cameras = "".join(f'<camera pos="{3 * x} {3 * y} {3 * z}" zaxis="{x} {y} {z}"/>' for x, y, z in AXES)
    world = f'{cameras}<geom type="box" size="1 .7 .5" material="m"/>'
    scene = Scene(world, texture("cube", 4, 24), texels=FACES.repeat(16, axis=0))
    assert np.array_equal([scene.draw(camera=camera)[16, 16] for camera in range(6)], FACES)


def test_the_sky_is_a_cube_map_with_y_up():
    cameras = "".join(f'<camera zaxis="{-x} {-y} {-z}" fovy="120"/>' for x, y, z in AXES)
    sky = '<texture type="skybox" builtin="flat" width="16" height="96"/>'
    scene = Scene(cameras, sky, texels=FACES.repeat(256, axis=0))
    assert np.array_equal([scene.draw(camera=camera)[16, 16] for camera in range(6)], FACES[[0, 1, 5, 4, 2, 3]])
    down = scene.draw(camera=5)[16]  # the faces meet at 45 degrees, between columns 6 and 7 and 24 and 25
    assert (down[:7] == FACES[1]).all() and (down[7:25] == FACES[3]).all() and (down[25:] == FACES[0]).all()
    assert (scene.renderer.segment(scene.capture(), 0, 8, 8) == -1).all()


def test_glass_is_blended_twice_as_mujoco_does_and_hidden_by_what_is_nearer():
    scene = Scene(f"""{ABOVE}<geom type="plane" size="2 2 1" rgba="1 0 0 1"/>
        <geom type="box" pos=".2 0 .1" size=".5 .5 .01" rgba="0 0 1 .4"/>
        <geom type="box" pos=".3 0 .3" size=".1 .1 .01" rgba="0 1 0 1"/>""")
    row = scene.draw()[16]
    assert row[[2, 16, 23]] == pytest.approx(np.array([RED, (255 * 0.36, 0, 255 * 0.64), GREEN]), abs=1)


@pytest.mark.parametrize("mirror", ['type="plane" size="1 1 1"', 'type="box" pos="0 0 -.01" size="1 1 .01"'])
def test_a_mirror_adds_the_image_of_what_is_above_it(mirror):
    others = '<camera pos="0 -3 1" euler="72 0 0"/><geom pos=".2 0 {}" size=".15" rgba="1 0 0 1"/>'
    world = f'<geom {mirror} material="m"/><geom pos="-.4 0 -.3" size=".15" rgba="1 0 0 1"/>{others.format(0.3)}'
    picture = Scene(world, '<material name="m" rgba="0 0 .2 1" reflectance=".4"/>').draw(90, 90)
    upright, image = (Scene(others.format(z)).draw(90, 90)[..., 0] for z in (0.3, -0.3))
    below = np.arange(90)[:, None] >= 45
    on_mirror = below & (picture[..., 2] == 51)
    assert image[on_mirror].sum() > 50 * 255
    assert picture[..., 0][on_mirror].sum() == pytest.approx(0.4 * (image + upright)[on_mirror].sum(), rel=0.25)
    assert (picture[..., 0][on_mirror & (image == 0)] <= 26).all()


def test_a_frame_depends_on_its_snapshot_alone():
    scene = Scene(f"""{ABOVE}<geom name="floor" type="plane" size="2 2 1" material="m"/>
        <site name="glow" pos="-.5 0 0" size=".2" rgba="1 0 0 0"/>
        <body name="thing" pos=".5 0 0"><geom name="thing" size=".2" rgba="0 1 0 1"/></body>""",
        '<material name="m" rgba="1 1 1 1"/>')  # fmt: skip
    first = scene.capture()
    before = scene.renderer.draw(first, 0, 32, 32)
    scene.model.site("glow").rgba[3], scene.model.body("thing").pos[1], scene.model.mat_rgba[0, :2] = 1, 0.5, 0
    scene.model.geom("thing").size[0] = 0.4
    after = scene.draw()
    assert np.array_equal(before[[16, 16, 8, 8], [8, 24, 24, 19]], [WHITE, GREEN, WHITE, WHITE])
    assert np.array_equal(after[[16, 16, 8, 8], [8, 24, 24, 19]], [RED, BLUE, GREEN, GREEN])
    assert np.array_equal(scene.renderer.draw(first, 0, 32, 32), before)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_a_diverged_pose_leaves_the_rest_of_the_picture(shapes, value):
    broken, hidden = shapes.capture(), shapes.capture()
    broken.positions[[2, 6]], broken.colours[2, 3], hidden.colours[[2, 6], 3] = value, 0.5, 0
    with np.errstate(all="ignore"):
        assert np.array_equal(shapes.renderer.draw(broken, 0, 40, 40), shapes.renderer.draw(hidden, 0, 40, 40))


@pytest.mark.parametrize(("height", "width"), [(1, 1), (3, 7), (9, 2)])
def test_any_size_of_an_empty_world_is_black(height, width):
    assert np.array_equal(Scene(ABOVE).draw(height, width), np.zeros((height, width, 3)))


def test_what_cannot_be_drawn_is_refused(shapes):
    with pytest.raises(ValueError, match="no camera 2: the model has 2"):
        shapes.draw(camera=2)
    with pytest.raises(ValueError, match="0 x 32 pixels"):
        shapes.draw(height=0)
    new_name = hasattr(shapes.model, "cam_projection")
    with pytest.raises(ValueError, match="orthographic"):
        Scene('<camera projection="orthographic"/>' if new_name else '<camera orthographic="true"/>').draw()


def test_each_level_of_a_sphere_is_smaller_and_within_its_error(shapes):
    shapes.model.vis.quality.numslices = shapes.model.vis.quality.numstacks = 96
    levels = list(levels_of(tessellation.capsule(shapes.model, 0.0)))
    assert len(levels[-1][1].faces) < len(levels[0][1].faces) / 100
    for error, mesh in levels[1:]:
        middles = mesh.points[mesh.faces, :3].mean(axis=1)
        assert 1 - np.linalg.norm(middles, axis=1).min() < 1.5 * error


def test_simplifying_keeps_a_sheets_outline_and_its_texture_seam():
    cells = np.stack(np.meshgrid(np.arange(32), np.arange(32)), axis=2).reshape(-1, 1, 2)
    xy = (cells + np.array([(0, 0), (1, 0), (1, 1), (0, 0), (1, 1), (0, 1)])).reshape(-1, 3, 2) / 32

    def atlas(xy):  # the right half lies elsewhere in the texture
        return 0.4 * xy + 0.5 * (xy[..., :1].mean(axis=1, keepdims=True) > 0.5)

    positions = np.pad(xy, ((0, 0), (0, 0), (0, 1)))
    _, (_, mesh), *_ = levels_of(weld(positions, np.broadcast_to([0, 0, 1], positions.shape), atlas(xy)))
    corners, uvs = mesh.points[mesh.faces, :3], np.stack([mesh.points[:, 3], mesh.normals[:, 3]], axis=1)[mesh.faces]
    areas = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])[:, 2] / 2
    assert len(areas) < len(xy) / 4 and (areas > 0).all() and areas.sum() == pytest.approx(1)
    assert uvs == pytest.approx(atlas(corners[..., :2]), abs=1e-6)

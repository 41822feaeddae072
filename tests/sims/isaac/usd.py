"""USD files made of boxes, so that Isaac Lab runs without its remote assets. As a script: `usd.py FOLDER`."""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation


@dataclass
class Link:
    """A box on a joint. `at` and `turn` (Euler angles in degrees) place it in its parent's frame."""

    name: str
    parent: str | None  # None: the world
    joint: str = ""  # empty: fixed
    kind: str = "Revolute"  # or "Prismatic"
    axis: str = "Z"
    limits: tuple = (-170, 170)  # degrees or metres
    at: tuple = (0, 0, 0)
    turn: tuple = (0, 0, 0)
    size: tuple = (0.01, 0.01, 0.01)
    centre: tuple = (0, 0, 0)
    colour: tuple = (0.1, 0.1, 0.1)


def write_assets(root: Path) -> None:
    """The gantry, and stand-ins where Isaac Lab looks for its cart and pole, its Franka and that robot's props."""
    _write_robot(root / "Isaac/gantry.usda", _gantry())
    _write_robot(root / "Isaac/IsaacLab/Robots/FrankaEmika/franka_panda.usda", _panda())
    cart = Link("cart", "slider", "slider_to_cart", "Prismatic", "Y", (-4, 4))
    pole = Link("pole", "cart", "cart_to_pole", "Revolute", "X", (-3600, 3600), centre=(0, 0, 0.5))
    _write_robot(root / "Isaac/IsaacLab/Robots/Classic/Cartpole/cartpole.usd", [Link("slider", None), cart, pole])
    blocks = ("red_block", "green_block", "blue_block", "DexCube/dex_cube_instanceable")
    for name, colour in zip(blocks, ((1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 0)), strict=True):
        block = _box((0.04, 0.04, 0.04), (0, 0, 0), colour, "PhysicsCollisionAPI")
        _write(root / f"Isaac/Props/Blocks/{name}.usd", "PhysicsRigidBodyAPI", block)
    table = _box((1, 1.2, 0.04), (0, 0, -0.02), (0.3, 0.3, 0.3), "PhysicsCollisionAPI")
    _write(root / "Isaac/Props/Mounts/SeattleLabTable/table_instanceable.usd", "", table)


def _gantry() -> list[Link]:
    finger = {"kind": "Prismatic", "axis": "Y", "limits": (0, 0.04), "size": (0.02, 0.01, 0.06)}
    palm = {"size": (0.06, 0.12, 0.04), "centre": (0, 0, 0.05), "colour": (0.1, 0.3, 0.9)}
    return [
        Link("base", None),
        Link("bridge", "base", "arm_x", "Prismatic", "X", (-1, 1)),
        Link("trolley", "bridge", "arm_y", "Prismatic", "Y", (-1, 1)),
        Link("mast", "trolley", "arm_z", "Prismatic", "Z", (-1, 1)),
        Link("gimbal", "mast", "arm_yaw"),
        Link("fork", "gimbal", "arm_pitch", axis="Y"),
        Link("hand", "fork", "arm_roll", axis="X", **palm),
        Link("left", "hand", "finger_left", **finger),
        Link("right", "hand", "finger_right", turn=(0, 0, 180), **finger),
    ]


def _panda() -> list[Link]:
    """A Panda's names and kinematics."""
    places = [(0, 0, 0.333), (0, 0, 0), (0, -0.316, 0), (0.0825, 0, 0), (-0.0825, 0.384, 0), (0, 0, 0), (0.088, 0, 0)]
    links = [Link("panda_link0", None)]
    for n, (at, twist) in enumerate(zip(places, (0, -90, 90, 90, -90, 90, 90), strict=True), 1):
        joint = {"limits": (-215, 215), "at": at, "turn": (twist, 0, 0)}
        links.append(Link(f"panda_link{n}", links[-1].name, f"panda_joint{n}", **joint))
    palm = {"at": (0, 0, 0.107), "turn": (0, 0, -45), "size": (0.05, 0.2, 0.06), "centre": (0, 0, 0.03)}
    finger = {"kind": "Prismatic", "axis": "Y", "limits": (0, 0.04), "at": (0, 0, 0.08), "size": (0.02, 0.01, 0.05)}
    return [
        *links,
        Link("panda_hand", "panda_link7", **palm),
        Link("panda_leftfinger", "panda_hand", "panda_finger_joint1", **finger),
        Link("panda_rightfinger", "panda_hand", "panda_finger_joint2", turn=(0, 0, 180), **finger),
    ]


def _write_robot(path: Path, links: list[Link]) -> None:
    poses, prims = {None: (np.zeros(3), Rotation.identity())}, []
    for link in links:
        (origin, axes), turn = poses[link.parent], Rotation.from_euler("xyz", link.turn, degrees=True)
        poses[link.name] = origin + axes.apply(link.at), axes * turn
        prims += [_body(link, *poses[link.name]), _joint(link, turn)]
    _write(path, "PhysicsArticulationRootAPI", "".join(prims))


def _write(path: Path, schema: str, prims: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    header = '#usda 1.0\n(\ndefaultPrim = "Root"\nmetersPerUnit = 1\nupAxis = "Z"\n)\n'
    path.write_text(f'{header}def Xform "Root" {_applied(schema)} {{{prims}}}\n')


def _applied(schema: str) -> str:
    return f'(prepend apiSchemas = ["{schema}"])' if schema else ""


def _wxyz(rotation: Rotation) -> tuple:
    return tuple(rotation.as_quat(scalar_first=True).tolist())


def _box(size: tuple, centre: tuple, colour: tuple, schema: str = "") -> str:
    return f"""
def Cube "box" {_applied(schema)} {{
    double size = 1
    color3f[] primvars:displayColor = [{colour}]
    double3 xformOp:translate = {centre}
    float3 xformOp:scale = {size}
    uniform token[] xformOpOrder = ["xformOp:translate", "xformOp:scale"]
}}
"""


def _body(link: Link, origin: np.ndarray, axes: Rotation) -> str:
    return f"""
def Xform "{link.name}" (prepend apiSchemas = ["PhysicsRigidBodyAPI", "PhysicsMassAPI"]) {{
    float physics:mass = 0.2
    float3 physics:diagonalInertia = (0.01, 0.01, 0.01)
    point3f physics:centerOfMass = {link.centre}
    double3 xformOp:translate = {tuple(origin.tolist())}
    quatd xformOp:orient = {_wxyz(axes)}
    uniform token[] xformOpOrder = ["xformOp:translate", "xformOp:orient"]
    {_box(link.size, link.centre, link.colour)}
}}"""


def _joint(link: Link, turn: Rotation) -> str:
    drive = "linear" if link.kind == "Prismatic" else "angular"
    kind, schema = (link.kind, f"PhysicsDriveAPI:{drive}") if link.joint else ("Fixed", "")
    moving = f"""
    uniform token physics:axis = "{link.axis}"
    float physics:lowerLimit = {link.limits[0]}
    float physics:upperLimit = {link.limits[1]}
    float drive:{drive}:physics:stiffness = 500
    float drive:{drive}:physics:damping = 30"""
    return f"""
def Physics{kind}Joint "{link.joint or link.name + "_mount"}" {_applied(schema)} {{
    {f"rel physics:body0 = </Root/{link.parent}>" if link.parent else ""}
    rel physics:body1 = </Root/{link.name}>
    point3f physics:localPos0 = {link.at}
    quatf physics:localRot0 = {_wxyz(turn)}{moving if link.joint else ""}
}}
"""


if __name__ == "__main__":
    write_assets(Path(sys.argv[1]))

"""USD files of robots made of boxes, so that Isaac Lab runs without its remote assets."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass
class Link:
    """A box on a joint. At rest all links have the world's axes, and `at` is the link's place in the robot."""

    name: str
    parent: str | None  # None: fixed to the world
    joint: str = ""
    kind: str = "Fixed"  # or "Prismatic", "Revolute"
    axis: str = "X"
    limits: tuple = (-1.0, 1.0)  # m or degrees
    at: tuple = (0.0, 0.0, 0.0)
    size: tuple = (0.01, 0.01, 0.01)
    centre: tuple = (0.0, 0.0, 0.0)
    colour: tuple = (0.5, 0.5, 0.5)
    turn: tuple = (1, 0, 0, 0)  # of the joint's axis, wxyz


def write_robot(path: Path, links: list[Link]) -> None:
    places = {link.name: np.array(link.at) for link in links}
    prims = [
        _body(link) + _joint(link, tuple((places[link.name] - places.get(link.parent, 0)).tolist())) for link in links
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        '#usda 1.0\n(\ndefaultPrim = "Robot"\nmetersPerUnit = 1\nupAxis = "Z"\n)\n'
        f'def Xform "Robot" (prepend apiSchemas = ["PhysicsArticulationRootAPI"]) {{{"".join(prims)}}}\n'
    )


def _body(link: Link) -> str:
    return f"""
def Xform "{link.name}" (prepend apiSchemas = ["PhysicsRigidBodyAPI", "PhysicsMassAPI"]) {{
    float physics:mass = 0.2
    float3 physics:diagonalInertia = (0.01, 0.01, 0.01)
    point3f physics:centerOfMass = {link.centre}
    double3 xformOp:translate = {link.at}
    uniform token[] xformOpOrder = ["xformOp:translate"]
    def Cube "box" {{
        double size = 1
        color3f[] primvars:displayColor = [{link.colour}]
        double3 xformOp:translate = {link.centre}
        float3 xformOp:scale = {link.size}
        uniform token[] xformOpOrder = ["xformOp:translate", "xformOp:scale"]
    }}
}}"""


def _joint(link: Link, offset: tuple) -> str:
    parent = f"rel physics:body0 = </Robot/{link.parent}>" if link.parent else ""
    drive = f"PhysicsDriveAPI:{'linear' if link.kind == 'Prismatic' else 'angular'}"
    moving = f"""
    uniform token physics:axis = "{link.axis}"
    float physics:lowerLimit = {link.limits[0]}
    float physics:upperLimit = {link.limits[1]}"""
    schemas, moving = ("", "") if link.kind == "Fixed" else (f'(prepend apiSchemas = ["{drive}"])', moving)
    return f"""
def Physics{link.kind}Joint "{link.joint or link.name + "_mount"}" {schemas} {{
    {parent}
    rel physics:body1 = </Robot/{link.name}>
    point3f physics:localPos0 = {offset}
    quatf physics:localRot0 = {link.turn}
    quatf physics:localRot1 = {link.turn}{moving}
}}
"""


def write_assets(root: Path) -> None:
    """The gantry, and a cart and pole where Isaac Lab looks for its own."""
    turns, fingers = (-90, 90), {"limits": (0, 0.04), "size": (0.02, 0.01, 0.06), "colour": (0.1, 0.1, 0.1)}
    gantry = [
        Link("base", None),
        Link("bridge", "base", "arm_x", "Prismatic", "X"),
        Link("trolley", "bridge", "arm_y", "Prismatic", "Y"),
        Link("mast", "trolley", "arm_z", "Prismatic", "Z"),
        Link("gimbal", "mast", "arm_yaw", "Revolute", "Z", turns),
        Link("fork", "gimbal", "arm_pitch", "Revolute", "Y", turns),
        Link(
            "hand",
            "fork",
            "arm_roll",
            "Revolute",
            "X",
            turns,
            size=(0.06, 0.12, 0.04),
            centre=(0, 0, 0.05),
            colour=(0.1, 0.3, 0.9),
        ),
        Link("left", "hand", "finger_left", "Prismatic", "Y", **fingers),
        Link("right", "hand", "finger_right", "Prismatic", "Y", turn=(0, 0, 0, 1), **fingers),
    ]
    write_robot(root / "Isaac/gantry.usda", gantry)
    cartpole = [
        Link("slider", None),
        Link("cart", "slider", "slider_to_cart", "Prismatic", "Y", (-4, 4)),
        Link("pole", "cart", "cart_to_pole", "Revolute", "X", (-3600, 3600), centre=(0, 0, 0.5)),
    ]
    write_robot(root / "Isaac/IsaacLab/Robots/Classic/Cartpole/cartpole.usd", cartpole)


if __name__ == "__main__":
    import sys

    write_assets(Path(sys.argv[1]))

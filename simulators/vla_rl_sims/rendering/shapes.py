"""Where a ray meets each MuJoCo primitive.

All in the geom's frame. A ray is `o + t·d`; the result is the entry `t` (or `MISS`) and an outward
normal that need not have unit length.
"""

from math import sqrt

import mujoco
from numba import njit

Vector = tuple[float, float, float]
Hit = tuple[float, float, float, float]

MISS = 1e30
_TINY = 1e-12
PLANE = int(mujoco.mjtGeom.mjGEOM_PLANE)
SPHERE = int(mujoco.mjtGeom.mjGEOM_SPHERE)
CAPSULE = int(mujoco.mjtGeom.mjGEOM_CAPSULE)
ELLIPSOID = int(mujoco.mjtGeom.mjGEOM_ELLIPSOID)
CYLINDER = int(mujoco.mjtGeom.mjGEOM_CYLINDER)
BOX = int(mujoco.mjtGeom.mjGEOM_BOX)

inlined = njit(inline="always", fastmath=True, error_model="numpy")


@inlined
def _entry(a: float, half_b: float, c: float) -> float:
    """The smaller root of a·t² + 2·half_b·t + c."""
    discriminant = half_b * half_b - a * c
    return MISS if discriminant < 0 or a < _TINY else (-half_b - sqrt(discriminant)) / a


@inlined
def _plane(o: Vector, d: Vector, size: Vector) -> Hit:
    """Seen from above only. A size of zero means endless."""
    t = -o[2] / d[2] if d[2] < -_TINY else MISS
    if (size[0] > 0 and abs(o[0] + t * d[0]) > size[0]) or (size[1] > 0 and abs(o[1] + t * d[1]) > size[1]):
        t = MISS
    return t, 0.0, 0.0, 1.0


@inlined
def _ellipsoid(o: Vector, d: Vector, radii: Vector) -> Hit:
    ix, iy, iz = 1 / radii[0], 1 / radii[1], 1 / radii[2]
    ox, oy, oz, dx, dy, dz = o[0] * ix, o[1] * iy, o[2] * iz, d[0] * ix, d[1] * iy, d[2] * iz
    t = _entry(dx * dx + dy * dy + dz * dz, ox * dx + oy * dy + oz * dz, ox * ox + oy * oy + oz * oz - 1)
    return t, (ox + t * dx) * ix, (oy + t * dy) * iy, (oz + t * dz) * iz


@inlined
def _rod(o: Vector, d: Vector, radius: float, half: float, round_ends: bool) -> Hit:
    """A cylinder or a capsule along z."""
    a, c = d[0] * d[0] + d[1] * d[1], o[0] * o[0] + o[1] * o[1] - radius * radius
    t = _entry(a, o[0] * d[0] + o[1] * d[1], c)
    if t == MISS and c > 0:
        return MISS, 0.0, 0.0, 1.0
    z = o[2] if c <= 0 else o[2] + t * d[2]  # where the ray first lies within the radius
    if abs(z) <= half:
        return t, o[0] + t * d[0], o[1] + t * d[1], 0.0
    end = half if z > 0 else -half
    if round_ends:
        return _ellipsoid((o[0], o[1], o[2] - end), d, (radius, radius, radius))
    t = (end - o[2]) / d[2] if d[2] * end < -_TINY * half else MISS
    if t != MISS and (o[0] + t * d[0]) ** 2 + (o[1] + t * d[1]) ** 2 > radius * radius:
        t = MISS
    return t, 0.0, 0.0, end


@inlined
def _slab(origin: float, direction: float, half: float) -> tuple[float, float]:
    inverse = 1 / (direction if abs(direction) > _TINY else _TINY)
    middle, reach = -origin * inverse, half * abs(inverse)
    return middle - reach, middle + reach


@inlined
def _box(o: Vector, d: Vector, size: Vector) -> Hit:
    in_x, out_x = _slab(o[0], d[0], size[0])
    in_y, out_y = _slab(o[1], d[1], size[1])
    in_z, out_z = _slab(o[2], d[2], size[2])
    t = max(in_x, in_y, in_z)
    if t > min(out_x, out_y, out_z):
        return MISS, 0.0, 0.0, 1.0
    if t == in_z:
        return t, 0.0, 0.0, -d[2]
    return (t, -d[0], 0.0, 0.0) if t == in_x else (t, 0.0, -d[1], 0.0)


@inlined
def intersect(kind: int, o: Vector, d: Vector, size: Vector) -> Hit:
    if kind == BOX:
        return _box(o, d, size)
    if kind == PLANE:
        return _plane(o, d, size)
    if kind == SPHERE:
        return _ellipsoid(o, d, (size[0], size[0], size[0]))
    if kind == ELLIPSOID:
        return _ellipsoid(o, d, size)
    return _rod(o, d, size[0], size[1], kind == CAPSULE)

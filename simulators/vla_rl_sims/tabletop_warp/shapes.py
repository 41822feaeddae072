"""`rendering.shapes` in Warp, for the primitives of the tabletop: planes, boxes, cylinders and capsules.

All in the geom's frame. A ray is `o + t·d`; the result is the entry `t` (or `MISS`) and an outward normal
that need not have unit length.
"""

import warp as wp

from vla_rl_sims.rendering.shapes import BOX, CAPSULE, CYLINDER, MISS, PLANE

DRAWN = (BOX, CAPSULE, CYLINDER, PLANE)
_TINY = 1e-12
_UP = wp.vec3(0.0, 0.0, 1.0)


@wp.func
def _entry(o: wp.vec3, d: wp.vec3, radius: float) -> float:
    """Into a ball at the origin. Working from the ray's nearest point keeps float32 from cancelling."""
    square = wp.max(wp.dot(d, d), _TINY)
    nearest = -wp.dot(o, d) / square
    room = radius * radius - wp.length_sq(o + nearest * d)
    if room < 0.0:
        return MISS
    return nearest - wp.sqrt(room / square)


@wp.func
def _plane(o: wp.vec3, d: wp.vec3, size: wp.vec3) -> tuple[float, wp.vec3]:
    if d[2] > -_TINY:
        return MISS, _UP
    t = -o[2] / d[2]
    if wp.abs(o[0] + t * d[0]) > size[0] or wp.abs(o[1] + t * d[1]) > size[1]:
        return MISS, _UP
    return t, _UP


@wp.func
def _rod(o: wp.vec3, d: wp.vec3, radius: float, half: float, round_ends: bool) -> tuple[float, wp.vec3]:
    flat_o, flat_d = wp.vec3(o[0], o[1], 0.0), wp.vec3(d[0], d[1], 0.0)
    t = _entry(flat_o, flat_d, radius)
    if t == MISS:
        return MISS, _UP
    z = wp.where(wp.length(flat_o) <= radius, o[2], o[2] + t * d[2])  # where the ray first lies within the radius
    if wp.abs(z) <= half:
        return t, flat_o + t * flat_d
    end = wp.sign(z) * half
    if round_ends:
        t = _entry(o - end * _UP, d, radius)
        return t, o - end * _UP + t * d
    if d[2] * end > -_TINY * half:
        return MISS, _UP
    t = (end - o[2]) / d[2]
    return wp.where(wp.length(flat_o + t * flat_d) > radius, MISS, t), end * _UP


@wp.func
def _box(o: wp.vec3, d: wp.vec3, size: wp.vec3) -> tuple[float, wp.vec3]:
    entries, exits = wp.vec3(), wp.vec3()
    for axis in range(3):
        inverse = 1.0 / wp.where(wp.abs(d[axis]) > _TINY, d[axis], _TINY)
        entries[axis] = -o[axis] * inverse - size[axis] * wp.abs(inverse)
        exits[axis] = -o[axis] * inverse + size[axis] * wp.abs(inverse)
    if wp.max(entries) > wp.min(exits):
        return MISS, _UP
    face, normal = int(wp.argmax(entries)), wp.vec3()
    normal[face] = -d[face]
    return entries[face], normal


@wp.func
def intersect(kind: int, o: wp.vec3, d: wp.vec3, size: wp.vec3) -> tuple[float, wp.vec3]:
    if kind == BOX:
        return _box(o, d, size)
    if kind == PLANE:
        return _plane(o, d, size)
    return _rod(o, d, size[0], size[1], kind == CAPSULE)

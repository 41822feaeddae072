"""Coarser versions of a mesh, by half-edge collapses that keep its outline, texture and shading.

A vertex is a position with one normal and one texture coordinate. The vertices at one position share a `place`.
A collapse moves a place onto a neighbour, and is judged against the present triangles alone (Lindstrom and Turk,
"Fast and memory efficient polygonal simplification", 1998).
"""

import math
from typing import Any

import numpy as np

from vla_rl_sims.rendering.textured.compiled import inlined, kernel
from vla_rl_sims.rendering.textured.lanes import lanes, load, spread, store
from vla_rl_sims.rendering.textured.vectors import cross, dot, unit

_MAX_FAN = 48  # a place with more triangles stays, though others may move onto it
_SHADING = 0.2  # the weight of a normal's squared error, integrated over area, against a squared distance


@kernel
def collapse(
    points: np.ndarray, normals: np.ndarray, places: np.ndarray, faces: np.ndarray, uv_length: float, tolerance: float
) -> int:
    """One sweep over a `Mesh`'s arrays, in place. Returns how many faces are left, at the front of `faces`.

    `uv_length` is the typical length on the surface of one unit of texture coordinate, or 0 without a texture.
    """
    corners = faces.reshape(faces.size)
    first, following = np.empty(len(places), np.int32), np.empty(len(corners), np.int32)  # corners by place
    for place in range(len(first)):
        first[place] = -1
    for corner in range(len(corners)):
        place = places[corners[corner]]
        following[corner], first[place] = first[place], corner

    fan = np.empty((_MAX_FAN, 6), np.int32)  # corner; vertices here, next and last; places next and last
    frames = np.empty((_MAX_FAN, 3, 4), np.float32)  # normal and area; gradients of two barycentric coordinates
    rim = np.empty((2 * _MAX_FAN, 4), np.float32)  # directions of the edges that only one triangle has
    for place in range(len(first)):
        count, corner = 0, first[place]
        while corner >= 0 and count < _MAX_FAN:
            base = corner - corner % 3
            if corners[base] >= 0:
                a, b = corners[base + (corner + 1) % 3], corners[base + (corner + 2) % 3]
                fan[count, 0], fan[count, 1], fan[count, 2], fan[count, 3] = corner, corners[corner], a, b
                fan[count, 4], fan[count, 5] = places[a], places[b]
                count += 1
            corner = following[corner]
        if count == 0 or corner >= 0:
            continue
        here, open_edges = load(points, fan[0, 1]), 0
        for i in range(count):
            a, b = load(points, fan[i, 2]) - here, load(points, fan[i, 3]) - here
            normal = cross(a, b)
            square = dot(normal, normal)
            inverse = 1 / square if square > 1e-10 * dot(a, a) * dot(b, b) else 0.0
            store(frames, 3 * i, normal * math.sqrt(inverse) + lanes(0, 0, 0, math.sqrt(square) / 2))
            store(frames, 3 * i + 1, cross(b, normal) * inverse)
            store(frames, 3 * i + 2, cross(normal, a) * inverse)
            for side in range(2):
                if _find(fan, count, 1 - side, fan[i, 4 + side]) < 0:
                    store(rim, open_edges, unit(b if side else a))
                    open_edges += 1

        best, target = tolerance * tolerance, -1
        for candidate in range(2 * count if open_edges else count):
            vertex = fan[candidate, 2] if candidate < count else fan[candidate - count, 3]
            step = load(points, vertex) - here
            cost = _shape_error(fan, frames, count, places[vertex], step, tolerance)
            for edge in range(open_edges):
                aside = cross(step, load(rim, edge))
                cost = max(cost, dot(aside, aside))
            if cost < best:
                cost += _look_error(points, normals, fan, frames, count, places[vertex], step, uv_length)
                if cost < best:
                    best, target = cost, vertex
        if target >= 0:
            _move(points, normals, places, corners, fan, count, target)
            first[places[target]] = -1  # its list lacks the corners that it has gained

    left = 0
    for face in range(len(faces)):
        if faces[face, 0] >= 0:
            faces[left, 0], faces[left, 1], faces[left, 2] = faces[face, 0], faces[face, 1], faces[face, 2]
            left += 1
    return left


@inlined
def _find(fan: np.ndarray, count: int, side: int, place: int) -> int:
    found = -1
    for i in range(count):
        found = i if fan[i, 4 + side] == place else found
    return found


@inlined
def _shape_error(fan: np.ndarray, frames: np.ndarray, count: int, goal: int, step: Any, tolerance: float) -> float:
    """The greatest squared distance from a triangle's plane; infinite if a long step turns a triangle over."""
    error, long = 0.0, dot(step, step) > tolerance * tolerance
    for i in range(count):
        height = dot(step, load(frames, 3 * i))
        growth = 1 - dot(step, load(frames, 3 * i + 1) + load(frames, 3 * i + 2))
        turned = long & (growth < 0.02) & (fan[i, 4] != goal) & (fan[i, 5] != goal)
        error = max(error, math.inf if turned else height * height)
    return error


@inlined
def _uv(points: np.ndarray, normals: np.ndarray, vertex: int) -> Any:
    return lanes(load(points, vertex)[3], load(normals, vertex)[3], 0, 0)


@inlined
def _heirs(points: np.ndarray, normals: np.ndarray, fan: np.ndarray, shared: Any, vertex: int) -> Any:
    """The vertices whose normal and texture coordinate `vertex` takes on: itself, if a seam lies between."""
    for_normal = for_uv = vertex
    for side in range(2):
        if shared[side] >= 0:
            start, end = fan[shared[side], 1], fan[shared[side], 2 + side]
            gap = _uv(points, normals, start) - _uv(points, normals, vertex)
            if start == vertex:
                for_normal = for_uv = end
            elif for_uv == vertex and dot(gap, gap) == 0:
                for_uv = end
    return for_normal, for_uv


@inlined
def _look_error(
    points: np.ndarray,
    normals: np.ndarray,
    fan: np.ndarray,
    frames: np.ndarray,
    count: int,
    goal: int,
    step: Any,
    uv_length: float,
) -> float:
    """How much the shading changes and the texture slides, as a squared distance."""
    shared = _find(fan, count, 0, goal), _find(fan, count, 1, goal)
    there = load(points, fan[0, 1]) + step
    shading, slip, total, new_total = 0.0, 0.0, 1e-30, 1e-30
    before = after = spread(0)  # sums of normals by area, which differ if a bevel takes over a flat face
    for i in range(count):
        vertex, a, b = fan[i, 1], fan[i, 2], fan[i, 3]
        new_normal = cross(load(points, a) - there, load(points, b) - there)
        area, new_area = load(frames, 3 * i)[3], math.sqrt(dot(new_normal, new_normal)) / 2
        along_a, along_b = spread(dot(step, load(frames, 3 * i + 1))), spread(dot(step, load(frames, 3 * i + 2)))
        for_normal, for_uv = _heirs(points, normals, fan, shared, vertex)

        # The moved corner's attributes against what its triangle extrapolates to.
        own, at_a, at_b = load(normals, vertex), load(normals, a), load(normals, b)
        change = load(normals, for_normal) - own
        miss = change - (at_a - own) * along_a - (at_b - own) * along_b
        shading += area * min(dot(miss, miss), dot(change, change))
        before, after = before + (own + at_a + at_b) * area, after + (own + change + at_a + at_b) * new_area
        own = _uv(points, normals, vertex)
        miss = _uv(points, normals, for_uv) - own
        miss = miss - (_uv(points, normals, a) - own) * along_a - (_uv(points, normals, b) - own) * along_b
        slip += max(area, new_area) * min(dot(miss, miss) * uv_length * uv_length, dot(step, step))
        total, new_total = total + area, new_total + new_area
    shift = after / new_total - before / total
    return _SHADING * (shading + new_total * dot(shift, shift)) + slip / total


@inlined
def _move(
    points: np.ndarray,
    normals: np.ndarray,
    places: np.ndarray,
    corners: np.ndarray,
    fan: np.ndarray,
    count: int,
    target: int,
) -> None:
    goal, there = places[target], load(points, target)
    shared = _find(fan, count, 0, goal), _find(fan, count, 1, goal)
    for i in range(count):
        corner, vertex = fan[i, 0], fan[i, 1]
        for_normal, for_uv = _heirs(points, normals, fan, shared, vertex)
        if fan[i, 4] == goal or fan[i, 5] == goal:
            corners[corner - corner % 3] = -1
        elif for_normal != vertex:
            corners[corner] = for_normal
        else:
            store(points, vertex, lanes(there[0], there[1], there[2], points[for_uv, 3]))
            normals[vertex, 3], places[vertex] = normals[for_uv, 3], goal

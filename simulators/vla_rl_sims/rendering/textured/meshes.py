"""Indexed meshes, their levels of detail, and the flat arrays in which the kernels read them.

Coarser levels come from half-edge collapses that keep a mesh's outline, texture and shading. A vertex is a position
with one normal and one texture coordinate, and the vertices at one position share a `place`. A collapse moves a place
onto a neighbour, and is judged against the present triangles alone (Lindstrom and Turk, "Fast and memory efficient
polygonal simplification", 1998).
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from vla_rl_sims.rendering.textured.simd import broadcast, cross, dot, inlined, kernel, lanes, load, store, unit

_GENTLE = 0.37  # radians by which smoothing may turn a normal
_SMALL = 8  # and that angle times the facet's width, in units of the finest tolerance
_FEW_FACES = 24
_SWEEPS = 3
_MIX = np.uint64(0x9E3779B97F4A7C15)

_MAX_FAN = 48  # a place with more triangles stays, though others may move onto it
_SHADING = 0.2  # the weight of a normal's squared error, integrated over area, against a squared distance


class Mesh(NamedTuple):
    points: np.ndarray  # float32 [V, 4]: position, and the texture coordinate u
    normals: np.ndarray  # float32 [V, 4]: normal, and v
    faces: np.ndarray  # int32 [F, 3], anticlockwise from outside


class PackedMeshes(NamedTuple):
    """All levels of all meshes. Each level's faces count vertices from its own first."""

    points: np.ndarray
    normals: np.ndarray
    faces: np.ndarray
    levels: np.ndarray  # [L, 5]: first vertex, vertices, first face, faces, whether it is simplified
    errors: np.ndarray  # [L]: about how far a level is from its mesh
    spans: np.ndarray  # [S + 1]: shape s has the levels from spans[s] to before spans[s + 1], finest first
    boxes: np.ndarray  # float32 [S, 2, 4]: centre and half-size


def weld(positions: np.ndarray, normals: np.ndarray, uvs: np.ndarray | None = None) -> Mesh:
    """Build a mesh from the attributes `[F, 3, 3 or 2]` of each triangle's corners, merging equal vertices."""
    table = np.zeros((positions.size // 3, 8), np.float32)
    table[:, :3], table[:, 4:7] = positions.reshape(-1, 3), normals.reshape(-1, 3)
    if uvs is not None:
        table[:, 3::4] = uvs.reshape(-1, 2)
    kept, faces = _distinct(table)
    return Mesh(table[kept, :4], table[kept, 4:], faces.reshape(-1, 3))


def levels_of(mesh: Mesh) -> Iterator[tuple[float, Mesh]]:
    """Yield `mesh` and ever coarser versions of it, each as (error, mesh)."""
    yield 0.0, mesh
    if len(mesh.faces) <= _FEW_FACES:
        return
    a, b, c = (mesh.points.take(corner, axis=0) for corner in mesh.faces.T)
    edges, areas = _lengths(b - a), _lengths(np.cross((b - a)[:, :3], (c - a)[:, :3]))
    in_texture = np.hypot((b - a)[:, 3], np.subtract(*mesh.normals[:, 3][mesh.faces.T[:2]])).sum()
    uv_length, kept_faces = float(edges.sum() / in_texture) if in_texture else 0.0, len(mesh.faces)
    radius = float(np.linalg.norm([np.ptp(column) for column in mesh.points.T[:3]])) / 2
    finest = np.clip(np.median(edges) / 16, radius / 8192, radius / 512)
    (points, normals, faces), places = _smoothed(mesh, areas, finest)
    for tolerance in finest * 2.0 ** np.arange(np.log2(radius / 3 / finest)):
        for _ in range(_SWEEPS):
            before = len(faces)
            faces = faces[: collapse(points, normals, places, faces, uv_length, tolerance)]
            if len(faces) > 0.85 * before:
                break
        if 0 < len(faces) < 0.75 * kept_faces:
            used = np.zeros(len(points), bool)
            used[faces] = True
            kept_faces, renumbered = len(faces), np.cumsum(used, dtype=np.int32) - 1
            yield tolerance, Mesh(points[used], normals[used], renumbered[faces])
        if len(faces) <= _FEW_FACES:
            return


def pack(shapes: Sequence[Sequence[tuple[float, Mesh]]]) -> PackedMeshes:
    """Concatenate the levels of detail of all `shapes` for the kernels."""
    meshes = [mesh for levels in shapes for _, mesh in levels]
    counts = np.array([(len(mesh.points), len(mesh.faces)) for mesh in meshes], np.int64).reshape(-1, 2)
    firsts, errors = counts.cumsum(axis=0) - counts, np.array([error for levels in shapes for error, _ in levels])
    boxes = np.zeros((len(shapes), 2, 4), np.float32)
    for box, ((_, mesh), *_) in zip(boxes, shapes, strict=True):
        low, high = mesh.points[:, :3].min(axis=0), mesh.points[:, :3].max(axis=0)
        box[:, :3] = (high + low) / 2, (high - low) / 2
    return PackedMeshes(
        np.concatenate([np.empty((0, 4), np.float32), *(mesh.points for mesh in meshes)]),
        np.concatenate([np.empty((0, 4), np.float32), *(mesh.normals for mesh in meshes)]),
        np.concatenate([np.empty((0, 3), np.int32), *(mesh.faces for mesh in meshes)]),
        np.stack([firsts[:, 0], counts[:, 0], firsts[:, 1], counts[:, 1], errors > 0], axis=1),
        errors,
        np.cumsum([0, *map(len, shapes)]),
        boxes,
    )


def _distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index at which each distinct float32 row first occurs, and every row's number among those."""
    keys = np.zeros(len(rows), np.uint64)  # sorting 64-bit hashes is many times faster than sorting rows
    for column in rows.view(np.uint32).T:
        keys = (keys ^ (keys >> np.uint64(29)) ^ column) * _MIX
    order = np.argsort(keys)
    ranked = keys[order]
    starts = np.flatnonzero(np.concatenate([[True], ranked[1:] != ranked[:-1]]))
    earliest = np.empty(len(rows), np.int64)
    earliest[order] = np.repeat(np.minimum.reduceat(order, starts), np.diff(starts, append=len(rows)))
    is_first = earliest == np.arange(len(rows))
    return np.flatnonzero(is_first), (np.cumsum(is_first, dtype=np.int32) - 1)[earliest]


def _smoothed(mesh: Mesh, areas: np.ndarray, tolerance: float) -> tuple[Mesh, np.ndarray]:
    """Return a copy in which the small facets of a gentle curve share their vertices, and each vertex's place."""
    places = _distinct(mesh.points[:, :3])[1]
    weights = np.bincount(mesh.faces.ravel(), areas.repeat(3), len(places))
    mean = np.stack([np.bincount(places, weights * column) for column in mesh.normals.T[:3]], axis=1)
    mean = (mean / np.maximum(_lengths(mean), 1e-30)[:, None]).astype(np.float32).take(places, axis=0)
    bend = _lengths(mean - mesh.normals[:, :3])
    gentle = (bend < _GENTLE) & (bend * np.sqrt(weights) < _SMALL * tolerance)
    table = np.hstack([mesh.points, mesh.normals])
    np.copyto(table[:, 4:7], mean, where=gentle[:, None])
    kept, merged = _distinct(table)
    a, b, c = places[mesh.faces].T
    faces = merged[mesh.faces[(a != b) & (b != c) & (c != a)]]
    return Mesh(table[kept, :4], table[kept, 4:], faces), _distinct(table[kept, :3])[1]


def _lengths(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", vectors[:, :3], vectors[:, :3]))


@kernel
def collapse(
    points: np.ndarray, normals: np.ndarray, places: np.ndarray, faces: np.ndarray, uv_length: float, tolerance: float
) -> int:
    """Make one sweep of collapses over a `Mesh`'s arrays, in place. Returns how many `faces` are left, at the front.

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
                cost += _appearance_error(points, normals, fan, frames, count, places[vertex], step, uv_length)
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
    """Return the greatest squared distance from a triangle's plane, or infinity if a long step flips a triangle."""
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
def _attribute_sources(points: np.ndarray, normals: np.ndarray, fan: np.ndarray, shared: Any, vertex: int) -> Any:
    """Return the vertices whose normal and texture coordinate `vertex` takes on. Across a seam it keeps its own."""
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
def _appearance_error(
    points: np.ndarray,
    normals: np.ndarray,
    fan: np.ndarray,
    frames: np.ndarray,
    count: int,
    goal: int,
    step: Any,
    uv_length: float,
) -> float:
    """Return how much a collapse changes the shading and slides the texture, as a squared distance."""
    shared = _find(fan, count, 0, goal), _find(fan, count, 1, goal)
    there = load(points, fan[0, 1]) + step
    shading, slip, total, new_total = 0.0, 0.0, 1e-30, 1e-30
    before = after = broadcast(0)  # sums of normals by area, which differ if a bevel takes over a flat face
    for i in range(count):
        vertex, a, b = fan[i, 1], fan[i, 2], fan[i, 3]
        new_normal = cross(load(points, a) - there, load(points, b) - there)
        area, new_area = load(frames, 3 * i)[3], math.sqrt(dot(new_normal, new_normal)) / 2
        along_a, along_b = broadcast(dot(step, load(frames, 3 * i + 1))), broadcast(dot(step, load(frames, 3 * i + 2)))
        for_normal, for_uv = _attribute_sources(points, normals, fan, shared, vertex)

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
        for_normal, for_uv = _attribute_sources(points, normals, fan, shared, vertex)
        if fan[i, 4] == goal or fan[i, 5] == goal:
            corners[corner - corner % 3] = -1
        elif for_normal != vertex:
            corners[corner] = for_normal
        else:
            store(points, vertex, lanes(there[0], there[1], there[2], points[for_uv, 3]))
            normals[vertex, 3], places[vertex] = normals[for_uv, 3], goal

"""Indexed meshes, their levels of detail, and the flat arrays in which the kernels read them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from vla_rl_sims.rendering.textured.simplify import collapse

_GENTLE = 0.37  # radians by which smoothing may turn a normal
_SMALL = 8  # and that angle times the facet's width, in units of the finest tolerance
_FEW_FACES = 24
_SWEEPS = 3
_MIX = np.uint64(0x9E3779B97F4A7C15)


class Mesh(NamedTuple):
    points: np.ndarray  # float32 [V, 4]: position, and the texture coordinate u
    normals: np.ndarray  # float32 [V, 4]: normal, and v
    faces: np.ndarray  # int32 [F, 3], anticlockwise from outside


class Shapes(NamedTuple):
    """All levels of all meshes. Each level's faces count vertices from its own first."""

    points: np.ndarray
    normals: np.ndarray
    faces: np.ndarray
    levels: np.ndarray  # [L, 5]: first vertex, vertices, first face, faces, whether it is simplified
    errors: np.ndarray  # [L]: about how far a level is from its mesh
    spans: np.ndarray  # [S + 1]: shape s has the levels from spans[s] to before spans[s + 1], finest first
    boxes: np.ndarray  # float32 [S, 2, 4]: centre and half-size


def weld(positions: np.ndarray, normals: np.ndarray, uvs: np.ndarray | None = None) -> Mesh:
    """A mesh from the attributes of each triangle's corners, `[F, 3, 3 or 2]`."""
    table = np.zeros((positions.size // 3, 8), np.float32)
    table[:, :3], table[:, 4:7] = positions.reshape(-1, 3), normals.reshape(-1, 3)
    if uvs is not None:
        table[:, 3::4] = uvs.reshape(-1, 2)
    kept, faces = _distinct(table)
    return Mesh(table[kept, :4], table[kept, 4:], faces.reshape(-1, 3))


def levels_of(mesh: Mesh) -> Iterator[tuple[float, Mesh]]:
    """Ever coarser meshes, each with its error, from `mesh` itself."""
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


def pack(shapes: Sequence[Sequence[tuple[float, Mesh]]]) -> Shapes:
    meshes = [mesh for levels in shapes for _, mesh in levels]
    counts = np.array([(len(mesh.points), len(mesh.faces)) for mesh in meshes], np.int64).reshape(-1, 2)
    firsts, errors = counts.cumsum(axis=0) - counts, np.array([error for levels in shapes for error, _ in levels])
    boxes = np.zeros((len(shapes), 2, 4), np.float32)
    for box, ((_, mesh), *_) in zip(boxes, shapes, strict=True):
        low, high = mesh.points[:, :3].min(axis=0), mesh.points[:, :3].max(axis=0)
        box[:, :3] = (high + low) / 2, (high - low) / 2
    return Shapes(
        np.concatenate([np.empty((0, 4), np.float32), *(mesh.points for mesh in meshes)]),
        np.concatenate([np.empty((0, 4), np.float32), *(mesh.normals for mesh in meshes)]),
        np.concatenate([np.empty((0, 3), np.int32), *(mesh.faces for mesh in meshes)]),
        np.stack([firsts[:, 0], counts[:, 0], firsts[:, 1], counts[:, 1], errors > 0], axis=1),
        errors,
        np.cumsum([0, *map(len, shapes)]),
        boxes,
    )


def _distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each distinct float32 row first occurs, in order, and every row's number among those."""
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
    """A copy in which the small facets of a gentle curve share their vertices, and the place of each vertex."""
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

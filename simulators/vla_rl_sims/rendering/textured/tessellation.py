"""The triangles of each kind of geom. Lighting is per vertex, so they are cut as MuJoCo's OpenGL cuts them."""

import mujoco
import numpy as np

from vla_rl_sims.rendering.textured.meshes import Mesh, weld

_MAX_PLANE_CELLS = 200
_CREASE = 0.8  # the cosine beyond which a mesh without texture coordinates shows its face's normal

_Patch = tuple[np.ndarray, np.ndarray]  # positions and normals [M, N, 3]; the first axis x the second points out


def asset(model: mujoco.MjModel, mesh: int, textured: bool) -> Mesh:
    faces = slice(model.mesh_faceadr[mesh], model.mesh_faceadr[mesh] + model.mesh_facenum[mesh])
    positions = model.mesh_vert[model.mesh_vertadr[mesh] :].take(model.mesh_face[faces], axis=0)
    normals = model.mesh_normal[model.mesh_normaladr[mesh] :].take(model.mesh_facenormal[faces], axis=0)
    if (first := model.mesh_texcoordadr[mesh]) >= 0:
        uvs = model.mesh_texcoord[first:].take(model.mesh_facetexcoord[faces], axis=0) if textured else None
        return weld(positions, normals, uvs)
    flat = _face_normals(positions)
    return weld(positions, np.where((normals * flat).sum(axis=2, keepdims=True) < _CREASE, flat, normals))


def terrain(model: mujoco.MjModel, field: int) -> Mesh:
    """Return the top and sides of a height field."""
    rows, columns = model.hfield_nrow[field], model.hfield_ncol[field]
    half_x, half_y, peak, base = model.hfield_size[field]
    grid, _ = _sheet(np.linspace(-half_x, half_x, columns), np.linspace(-half_y, half_y, rows), 0)
    grid[..., 2] = peak * model.hfield_data[model.hfield_adr[field] :][: rows * columns].reshape(rows, columns).T
    walled = np.pad(grid, ((1, 1), (1, 1), (0, 0)), "edge")
    walled[[0, -1], :, 2] = walled[:, [0, -1], 2] = -base
    positions = _triangles(np.rot90(walled))  # along the other diagonal
    return weld(positions, _face_normals(positions).repeat(3, axis=1))


def plane(size: np.ndarray, far: float) -> Mesh:
    """Return a plane, in metres. An endless one has ever wider cells, out to `far`."""

    def lines(half: float) -> np.ndarray:
        if half <= 0:
            outward = far * np.concatenate([np.arange(1, 8) / 100, np.geomspace(0.08, 2, 6)])
            return np.concatenate([-outward[::-1], [0], outward])
        step = max(size[2], half / (_MAX_PLANE_CELLS - 2))
        pairs = int(half / step) // 2
        return np.unique(np.clip([-half, *(2 * step * np.arange(-pairs, pairs + 1)), half], -half, half))

    return _join(_sheet(lines(size[0]), lines(size[1]), 0))


def box(model: mujoco.MjModel) -> Mesh:
    """Return a box from -1 to 1. The sphere and the cylinder have the same extent."""
    lines = np.linspace(-1, 1, model.vis.quality.numquads + 1)
    top, bottom = _sheet(lines, lines, 1), _sheet(lines, lines[::-1], -1)
    sides = [(np.roll(grid, k, 2), np.roll(normals, k, 2)) for grid, normals in (top, bottom) for k in range(3)]
    return _join(*sides)


def capsule(model: mujoco.MjModel, half_length: float) -> Mesh:
    """Return a capsule of radius 1, which is a sphere if `half_length` is 0."""
    angles = np.linspace(0, np.pi / 2, max(model.vis.quality.numstacks // 2, 1) + 1)
    out, up = np.cos(angles).round(12), np.sin(angles)
    return _join(
        _lathe(model, out[::-1], -half_length - up[::-1], out[::-1], -up[::-1]),
        _lathe(model, out, half_length + up, out, up),
        *([_tube(model, half_length)] if half_length else []),
    )


def cylinder(model: mujoco.MjModel) -> Mesh:
    radii = np.linspace(0, 1, max(model.vis.quality.numstacks // 2, 1) + 1)
    return _join(_lathe(model, radii, -1, 0, -1), _tube(model, 1), _lathe(model, radii[::-1], 1, 0, 1))


def _tube(model: mujoco.MjModel, half_length: float) -> _Patch:
    return _lathe(model, 1, np.linspace(-half_length, half_length, model.vis.quality.numstacks + 1), 1, 0)


def _lathe(model: mujoco.MjModel, *profile: np.ndarray | float) -> _Patch:
    """Revolve a `profile` about z. It is the radius, the height, and the normal's outward and upward parts."""
    slices = model.vis.quality.numslices
    angles = 2 * np.pi / slices * (np.arange(slices + 1) % slices)[:, None]
    radius, height, out, up = np.broadcast_arrays(*profile)

    def turned(r: np.ndarray, z: np.ndarray) -> np.ndarray:
        return np.stack(np.broadcast_arrays(r * np.cos(angles), r * np.sin(angles), z), axis=2) + 0.0  # no -0.0

    return turned(radius, height), turned(out, up)


def _sheet(x: np.ndarray, y: np.ndarray, z: float) -> _Patch:
    grid = np.stack(np.broadcast_arrays(x[:, None], y, float(z)), axis=2)
    return grid, np.broadcast_to([0, 0, z or 1], grid.shape)


def _triangles(grid: np.ndarray) -> np.ndarray:
    a, b, c, d = grid[:-1, :-1], grid[1:, :-1], grid[1:, 1:], grid[:-1, 1:]
    return np.stack([a, b, d, b, c, d], axis=2).reshape(-1, 3, 3)


def _join(*patches: _Patch) -> Mesh:
    positions, normals = (np.concatenate([_triangles(grid) for grid in grids]) for grids in zip(*patches, strict=True))
    return weld(positions, normals)


def _face_normals(positions: np.ndarray) -> np.ndarray:
    normals = np.cross(positions[:, 1] - positions[:, 0], positions[:, 2] - positions[:, 0])[:, None]
    return normals / np.maximum(np.linalg.norm(normals, axis=2, keepdims=True), 1e-30)

"""The triangles and colours of a model's geoms."""

import mujoco
import numpy as np

_UNSET_RGBA = np.array([0.5, 0.5, 0.5, 1.0])  # a geom with any other colour overrides its material


def triangles_of(model: mujoco.MjModel, visible: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Triangles `[N, 3, 3]` of the visible meshes and height fields, and each geom's (start, stop) in them."""
    spans = np.zeros((model.ngeom, 2), np.int64)
    parts = [np.empty((0, 3, 3), np.float32)]
    total = 0
    for geom in visible:
        kind, asset = int(model.geom_type[geom]), model.geom_dataid[geom]
        if kind in (int(mujoco.mjtGeom.mjGEOM_MESH), int(mujoco.mjtGeom.mjGEOM_SDF)):
            faces = model.mesh_face[model.mesh_faceadr[asset] :][: model.mesh_facenum[asset]]
            parts.append(model.mesh_vert[model.mesh_vertadr[asset] + faces])
        elif kind == int(mujoco.mjtGeom.mjGEOM_HFIELD):
            parts.append(_terrain(model, asset))
        else:
            continue
        spans[geom] = total, total + len(parts[-1])
        total += len(parts[-1])
    return np.concatenate(parts, dtype=np.float32), spans


def colours_of(model: mujoco.MjModel) -> np.ndarray:
    """RGBA `[ngeom, 4]`. A texture counts as its mean colour."""
    colours = model.geom_rgba.astype(np.float64)
    for geom in np.flatnonzero(model.geom_matid >= 0):
        material = model.geom_matid[geom]
        if np.array_equal(colours[geom], _UNSET_RGBA):
            colours[geom] = model.mat_rgba[material]
        if (texture := model.mat_texid[material, int(mujoco.mjtTextureRole.mjTEXROLE_RGB)]) >= 0:
            colours[geom, :3] *= _mean_colour(model, texture)
    return colours


def background_of(model: mujoco.MjModel) -> np.ndarray:
    skies = np.flatnonzero(model.tex_type == int(mujoco.mjtTexture.mjTEXTURE_SKYBOX))
    return _mean_colour(model, skies[0]) if len(skies) else np.zeros(3)


def _mean_colour(model: mujoco.MjModel, texture: int) -> np.ndarray:
    channels = int(model.tex_nchannel[texture])
    size = int(model.tex_width[texture]) * int(model.tex_height[texture]) * channels
    mean = model.tex_data[model.tex_adr[texture] :][:size].reshape(-1, channels).mean(axis=0) / 255
    return mean[:3] if channels >= 3 else np.full(3, mean[0])


def _terrain(model: mujoco.MjModel, field: int) -> np.ndarray:
    rows, columns = model.hfield_nrow[field], model.hfield_ncol[field]
    half_x, half_y, peak, _ = model.hfield_size[field]
    x, y = np.meshgrid(np.linspace(-half_x, half_x, columns), np.linspace(-half_y, half_y, rows))
    z = peak * model.hfield_data[model.hfield_adr[field] :][: rows * columns].reshape(rows, columns)
    grid = np.stack([x, y, z], axis=-1)
    a, b, c, d = grid[:-1, :-1], grid[:-1, 1:], grid[1:, 1:], grid[1:, :-1]
    return np.concatenate([np.stack(corners, axis=2).reshape(-1, 3, 3) for corners in ((a, b, c), (a, c, d))])

"""MuJoCo's OpenGL picture, with meshes, textures and lighting, drawn on one CPU core."""

from vla_rl_sims.rendering.textured.renderer import TexturedRenderer
from vla_rl_sims.rendering.textured.scene import SharedAssets, Snapshot

__all__ = ["SharedAssets", "Snapshot", "TexturedRenderer"]

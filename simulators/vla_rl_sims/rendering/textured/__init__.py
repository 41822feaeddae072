"""MuJoCo's OpenGL picture, with meshes, textures and lighting, drawn on one CPU core."""

from vla_rl_sims.rendering.textured.renderer import TexturedRenderer
from vla_rl_sims.rendering.textured.snapshot import Snapshot

__all__ = ["Snapshot", "TexturedRenderer"]

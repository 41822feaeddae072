"""Pictures of any MuJoCo model, without OpenGL."""

from vla_rl_sims.rendering.raycaster import Renderer

__all__ = ["Renderer"]

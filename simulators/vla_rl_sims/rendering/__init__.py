"""Pictures of any MuJoCo model, without OpenGL."""

from vla_rl_sims.rendering.renderer import Renderer

__all__ = ["Renderer"]

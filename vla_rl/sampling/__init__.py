"""From a model's output to actions and their likelihood."""

from vla_rl.sampling.flow_sde import FlowSDEConfig

# Stored configs name these classes through this package, so the names stay wherever the code moves.
__all__ = ["FlowSDEConfig"]

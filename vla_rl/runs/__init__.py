"""The run folder, checkpoints and loggers."""

from vla_rl.runs.loggers import NoLogger, TensorBoard, Wandb

# Stored configs name these classes through this package, so the names stay wherever the code moves.
__all__ = ["NoLogger", "TensorBoard", "Wandb"]

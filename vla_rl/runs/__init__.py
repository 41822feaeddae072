"""The run folder, checkpoints and loggers."""

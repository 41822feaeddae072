"""The training loop, the runs around it, and their ranks."""

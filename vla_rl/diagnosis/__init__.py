"""The checks of `doctor`, `conform` and `export`. Those that `train` also runs are in `training/preflight.py`."""

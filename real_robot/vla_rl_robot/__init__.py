"""A Franka arm as a `Robot`. Only the `_target_` classes and `lockstep.Lockstep` are public.

An action goes from `env` through `execution` and `client` to the `bridge`, which is a process of its own. There it
passes `safety` and reaches a `driver`: `ros1`, `ros2`, `direct`, or the `virtual_franka`. All that the bridge imports
needs only NumPy, and runs on Python 3.8.
"""

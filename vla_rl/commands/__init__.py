"""One module for each command: its settings, and the function that `vla_rl` exports.

Each but `compare` also has `load(arguments, stored)`, which returns the settings and their plain values and runs
nothing. `stored` holds the values of a run that is being resumed.
"""

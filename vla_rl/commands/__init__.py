"""One module for each command: its settings, and the function that `vla_rl` exports."""

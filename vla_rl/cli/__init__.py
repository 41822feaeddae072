"""The `vla-rl` program: it parses arguments, calls a command's function and prints errors."""

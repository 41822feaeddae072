"""Simulators for vla-rl, chosen with `sim=`. Their Python names are private."""

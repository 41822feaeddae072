"""Policies for vla-rl, chosen with `policy=`. Their Python names are private."""

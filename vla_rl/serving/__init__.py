"""Policies over openpi's websocket protocol. `wire`, `messages` and `client` need no torch, and run on Python 3.8."""

"""Policies over openpi's websocket protocol. `wire`, `messages` and `client` need no torch."""

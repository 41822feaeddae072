"""Policies over openpi's websocket protocol. `wire`, `messages`, `openpi` and `client` need no torch."""

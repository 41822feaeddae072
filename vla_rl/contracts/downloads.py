"""What a command will fetch, so that it can say so first."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Download:
    """Files of one Hub repository that are not on this machine yet."""

    what: str  # such as "the checkpoint"
    name: str
    nbytes: int | None = None  # None: unknown
    gated: bool = False  # whether its licence must be accepted, and the user logged in

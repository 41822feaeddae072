"""Message and service classes by name: the installed ones, or else those built from their definitions."""

from __future__ import annotations

import hashlib
from functools import lru_cache
from importlib import import_module
from typing import Any

from actionlib_msgs.msg import GoalID, GoalStatus
from genpy.dynamic import generate_dynamic
from std_msgs.msg import Header

from vla_rl_robot.ros1.definitions import DEFINITIONS

_RULE = f"\n{'=' * 80}\n"  # between the definitions in a message's full text


def message_class(kind: str) -> Any:
    package, name = kind.split("/")
    try:
        return getattr(import_module(f"{package}.msg"), name)
    except (ImportError, AttributeError):
        return _built()[kind]


def service_class(kind: str) -> Any:
    package, name = kind.split("/")
    try:
        return getattr(import_module(f"{package}.srv"), name)
    except (ImportError, AttributeError):
        return built_service(kind)


def built_service(kind: str) -> Any:
    """Its checksum is over the fields of both halves, with each field's own checksum in place of its type."""
    request, response = f"{kind}Request", f"{kind}Response"
    fields = [line.split() for line in (*DEFINITIONS[request], *DEFINITIONS[response])]  # at most one in each
    text = "".join(f"{_built()[part.rstrip('[]')]._md5sum} {name}" for part, name in fields)
    halves = {"_request_class": _built()[request], "_response_class": _built()[response]}
    return type(kind, (), {"_type": kind, "_md5sum": hashlib.md5(text.encode()).hexdigest(), **halves})


@lru_cache(maxsize=None)
def _built() -> dict[str, Any]:
    texts = {kind: "\n".join(lines) for kind, lines in DEFINITIONS.items()}
    texts.update({each._type: each._full_text.split(_RULE)[0] for each in (Header, GoalID, GoalStatus)})
    (first, text), *others = texts.items()
    return generate_dynamic(first, _RULE.join([text, *(f"MSG: {kind}\n{text}" for kind, text in others)]))

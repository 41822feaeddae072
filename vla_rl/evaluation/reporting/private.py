"""A page is made to be passed on, so it keeps the user's folders, addresses and secrets out."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

HIDDEN = "…"

_SECRET_KEY = re.compile(r"(^|_)(url|host|hostname|address|entity|user|username|token|password|secret|api_key)$")
_ROS_KEY = re.compile(r"_(topic|action)$")  # their values only look like paths
_SCHEME = re.compile(r"[a-z][a-z0-9+]*://")
_REMOTE_URL = re.compile(rf"\b({_SCHEME.pattern})(?!127\.0\.0\.1\b)[^\s'\"<>)]*[^\s'\"<>).,;]")
_PATH = re.compile(r"(?<![^\s'\"(=\[,])~?(/[^\s'\"(),/]+){2,}/?")
_COMMON_NAMES = ("policy", "classifier", "pretrained_model")  # they say nothing without the folder above


def public_values(values: Any, key: str = "") -> Any:
    """Settings, or any other plain values, as a page may show them."""
    if isinstance(values, Mapping):
        return {name: public_values(each, str(name)) for name, each in values.items()}
    if isinstance(values, list | tuple):
        return [public_values(each, key) for each in values]
    if not isinstance(values, str) or key == "instruction" or _ROS_KEY.search(key):
        return values
    if scheme := _SCHEME.match(values):
        return scheme[0] + HIDDEN
    if _SECRET_KEY.search(key):
        return HIDDEN
    return _shortened(values) if values.startswith(("/", "~/")) else public_text(values)


def public_text(text: str, settings: Any = None) -> str:
    """With each path cut to its end, and no address. It may quote `settings`, whose paths may hold spaces."""
    for private, public in sorted(_replacements(settings), key=lambda pair: -len(pair[0])):
        text = re.sub(rf"(?<![\w.]){re.escape(private)}(?!\w)", public.replace("\\", r"\\"), text)
    text = _REMOTE_URL.sub(rf"\1{HIDDEN}", text.replace(f"{Path.home()}/", "~/"))
    return _PATH.sub(lambda found: _shortened(found[0]), text)


def _replacements(values: Any, key: str = "") -> list[tuple[str, str]]:
    if isinstance(values, Mapping):
        return [pair for name, each in values.items() for pair in _replacements(each, str(name))]
    if isinstance(values, list | tuple):
        return [pair for each in values for pair in _replacements(each, key)]
    public = public_values(values, key)
    return [(values, public)] if values and public != values else []


def _shortened(text: str) -> str:
    path = PurePosixPath(text)
    if path == Path.home() or path.parent.as_posix() in ("/home", "/Users"):
        return "~"
    named_above = path.name in _COMMON_NAMES and len(path.parts) > 2
    return f"{_shortened(str(path.parent))}/{path.name}" if named_above else f"{HIDDEN}/{path.name}"

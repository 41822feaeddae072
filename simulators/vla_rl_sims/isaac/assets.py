"""Where Isaac Lab finds its USD files, and whether they can be had."""

from __future__ import annotations

import os
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from vla_rl.contracts import InputError

DEADLINE_S = 10.0
_ROOT = "ISAACSIM_ASSET_ROOT"
_FIX = "Copy Isaac Sim's assets to a folder that holds Isaac/, and name it with sim.assets=DIR."


def use_asset_root(root: str | None) -> None:
    """Call this before importing Isaac Lab, which reads the root once."""
    if root is None:
        return
    if "://" not in root:
        root = str(Path(os.path.expanduser(root)).resolve())  # noqa: PTH111 - Path.expanduser raises for an unknown user
        if not Path(root).is_dir():
            raise InputError(f"sim.assets={root} is not a folder. {_FIX}")
    loaded = getattr(sys.modules.get("isaaclab.utils.assets"), "NUCLEUS_ASSET_ROOT_DIR", None)
    if loaded not in (None, root.rstrip("/")):
        raise InputError(
            f"sim.assets is {root}, but this process has loaded Isaac Lab with {loaded}. Set sim.workers=1."
        )
    os.environ[_ROOT] = root


def check_assets(scene: Any) -> None:
    """Refuse a scene whose files are missing. Other addresses than HTTP, such as Nucleus, are left to Isaac."""
    files = sorted(set(_files(scene)))
    if missing := [file for file in files if "://" not in file and not Path(file).is_file()]:
        raise InputError(f"This task needs files that are missing: {', '.join(missing)}. {_FIX}")
    faults = {url: f"no answer in {DEADLINE_S:g} s" for url in files if url.startswith("http") and not _cached(url)}
    # Threads, since no time-out covers looking up a host's name.
    asking = [threading.Thread(target=_ask, args=(url, faults), daemon=True) for url in faults]
    deadline = time.monotonic() + DEADLINE_S
    for thread in asking:
        thread.start()
    for thread in asking:
        thread.join(max(0.0, deadline - time.monotonic()))
    for url, fault in faults.items():
        if fault:
            raise InputError(f"This task needs {url}, which cannot be fetched: {fault}. {_FIX}")


def _files(cfg: Any) -> Iterator[str]:
    if isinstance(cfg, (list, tuple, dict)):
        for child in cfg.values() if isinstance(cfg, dict) else cfg:
            yield from _files(child)
    elif hasattr(cfg, "__dataclass_fields__") and not isinstance(cfg, type):
        for name, value in vars(cfg).items():
            if name in ("usd_path", "asset_path"):
                yield from (file for file in (value if isinstance(value, list) else [value]) if isinstance(file, str))
            elif "visualizer_cfg" not in name:  # markers are loaded only for debugging
                yield from _files(value)


def _cached(url: str) -> bool:
    """Isaac Lab keeps what it has fetched, and uses that when the server is silent."""
    parts = urlparse(url)
    return Path(tempfile.gettempdir(), parts.scheme, parts.netloc.replace(":", "_"), parts.path.lstrip("/")).is_file()


def _ask(url: str, faults: dict[str, str]) -> None:
    try:
        urllib.request.urlopen(urllib.request.Request(url, method="HEAD"), timeout=2 * DEADLINE_S).close()
        faults[url] = ""
    except urllib.error.HTTPError as error:  # a server may refuse us and still serve Isaac's own client
        faults[url] = "the server has no such file" if error.code == 404 else ""
    except (OSError, HTTPException, ValueError) as error:
        faults[url] = str(getattr(error, "reason", error))

"""Imports LIBERO with no prompt and no write to ~/.libero."""

import functools
import json
import tempfile
from pathlib import Path
from typing import Any

from vla_rl_sims.libero.install import libero_folder
from vla_rl_sims.osc.quiet_import import import_robosuite, quietly


@functools.cache
def import_quietly() -> Any:
    """The module `libero.libero.envs`."""
    import_robosuite(None)
    with quietly({"LIBERO_CONFIG_PATH": _settings_folder().name}):
        from libero.libero import envs
    return envs


@functools.cache
def _settings_folder() -> tempfile.TemporaryDirectory[str]:
    """Stands in for ~/.libero until the process ends. Without a settings file, LIBERO prompts on import."""
    folder = tempfile.TemporaryDirectory(prefix="vla-rl-libero-")
    root = libero_folder()
    paths = {"benchmark_root": root, "bddl_files": root / "bddl_files", "init_states": root / "init_files"}
    (Path(folder.name) / "config.yaml").write_text(json.dumps(paths, default=str))
    return folder

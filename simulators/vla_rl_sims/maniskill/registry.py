"""ManiSkill's registered tasks, and refusals in place of its prompts for downloads."""

from __future__ import annotations

import contextlib
import io
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn
from unittest import mock

from vla_rl.contracts import InputError, unknown
from vla_rl_sims.maniskill.instructions import INSTRUCTIONS
from vla_rl_sims.user_code import import_named

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # about Vulkan, which the trial has settled
    from mani_skill import ASSET_DIR, logger
    from mani_skill.agents.registration import REGISTERED_AGENTS
    from mani_skill.utils import assets, download_asset
    from mani_skill.utils.registration import REGISTERED_ENVS


def find_task(suite: str) -> Any:
    """ManiSkill's entry for `id` or `module:id`."""
    module, _, name = suite.rpartition(":")
    if module:
        import_named(module, suite)
    if name not in REGISTERED_ENVS:
        error = unknown("ManiSkill task", name, dict.fromkeys([*INSTRUCTIONS, *REGISTERED_ENVS]))
        raise InputError(f"{error} For a task of your own, write sim.suite=MODULE:ID.")
    needed = assets.expand_data_group_into_individual_data_source_ids(name)
    if not all(map(assets.is_data_source_downloaded, needed)):
        raise _not_downloaded(name)
    return REGISTERED_ENVS[name]


@contextlib.contextmanager
def explaining(task: str, arguments: dict[str, Any]) -> Iterator[None]:
    """Around the building of a task: turns what the settings can cause into refusals."""
    robot = arguments.get("robot_uids")
    if robot is not None and robot not in REGISTERED_AGENTS:
        raise unknown("sim.robot", robot, sorted(REGISTERED_AGENTS))

    def refuse(question: str) -> NoReturn:
        found = re.match(r"Robot (\S+)", question)
        raise _not_downloaded(found[1] if found else task)

    try:
        with (
            mock.patch.object(download_asset, "prompt_yes_no", refuse),
            mock.patch.object(logger, "disabled", True),  # advice to the authors of stock tasks, once for each slot
            contextlib.redirect_stdout(io.StringIO()),
        ):
            yield
    except FileNotFoundError as error:
        raise InputError(
            f"{task} lacks a file: {error}. `{_download_command()}` lists the assets that ManiSkill can download."
        ) from error
    except Exception as error:
        if modes := re.search(r"not in supported modes: (.*)", str(error)):
            raise unknown("sim.control_mode", arguments["control_mode"], re.findall(r"\w+", modes[1])) from error
        if "ErrorIncompatibleDriver" in str(error):  # though a trial has opened it in a new process
            raise InputError(
                "The Vulkan driver cannot load beside the graphics libraries that this process already uses, such as "
                "the OpenGL of LIBERO. Use sim=maniskill from another Python process."
            ) from error
        given = sorted(arguments.keys() - {"control_mode"})
        if isinstance(error, InputError) or not given:
            raise
        raise InputError(
            f"{task} could not be built with {', '.join(given)}: {type(error).__name__}: {error}. "
            "Check sim.kwargs and sim.robot."
        ) from error


def _not_downloaded(name: str) -> InputError:
    return InputError(f"The assets of {name} are not in {ASSET_DIR}. Run `{_download_command()} {name}`.")


def _download_command() -> str:
    return f"{sys.executable} -m mani_skill.utils.download_asset"

"""Sweeps (`-m`) and `--cfg job`: the arguments and settings of jobs that have not run yet."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import yaml

from vla_rl.config.arguments import as_argument, by_key, escaped
from vla_rl.config.key_index import check_keys
from vla_rl.config.recipes import read_stored
from vla_rl.contracts import InputError
from vla_rl.distributed.config import launched
from vla_rl.storage import user_path


def sweep_jobs(command: str, arguments: Sequence[str]) -> list[list[str]]:
    """Return each job's arguments. All jobs are checked before the first runs, and each gets a folder of its own."""
    from vla_rl.config.arguments import sweep

    if launched() > 1 or command == "serve":
        raise InputError("-m runs jobs one after another, which suits neither torchrun nor `serve`. Start each itself.")
    shared, varied = sweep(arguments)
    jobs = [[*shared, *each] for each in varied]
    for job in jobs:
        check_keys(command, job)

    from vla_rl.config.settings import folder_to_resume  # slow to import, so a mistyped key is refused first

    key = "data.path" if command == "collect" else "run.dir"
    section, name = key.split(".")
    folders = [folder_to_resume(job) or _values(command, job).get(section, {}).get(name) for job in jobs]
    if None not in folders and len(set(map(str, folders))) < len(jobs):
        folders = [user_path(folder) / str(number) for number, folder in enumerate(folders)]
    if None not in folders:
        jobs = [_with(job, as_argument(key, folder)) for job, folder in zip(jobs, folders, strict=True)]
    begun = [_stored(job) is not None for job in jobs]
    if any(begun):  # a resumed sweep starts the jobs that it never reached
        jobs = [job if has else _with(job, "run.resume=false") for job, has in zip(jobs, begun, strict=True)]
    for job in jobs:
        _values(command, job)
    return jobs


def as_recipes(command: str, jobs: Sequence[Sequence[str]]) -> str:
    """Return all the settings of each job as a YAML document, which is itself a valid recipe."""
    documents = [_escape_values(_values(command, job)) for job in jobs]
    return yaml.safe_dump_all(documents, sort_keys=False, allow_unicode=True)


def _escape_values(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escape_values(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_escape_values(each) for each in value]
    return escaped(value) if isinstance(value, str) else value


def _with(arguments: Sequence[str], argument: str) -> list[str]:
    return [f"{key}={text}" for key, text in by_key([*arguments, argument]).items()]


def _values(command: str, arguments: Sequence[str]) -> dict[str, Any]:
    values: dict[str, Any] = import_module(f"vla_rl.commands.{command}").load(arguments, _stored(arguments))[1]
    return values


def _stored(arguments: Sequence[str]) -> dict[str, Any] | None:
    """Return the settings of the run that the arguments resume, if it exists."""
    from vla_rl.config.settings import folder_to_resume

    if (folder := folder_to_resume(arguments)) is None or not (file := user_path(folder) / "config.yaml").is_file():
        return None
    return read_stored(file)

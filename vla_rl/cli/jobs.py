"""Hydra's flags around a command: `--cfg job` shows its settings, and `-m` runs it for each value of a sweep.

Each command's module has `load(arguments, stored)`, which gives its settings and their plain values.
"""

import gc
import shlex
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import yaml

import vla_rl
from vla_rl.config.arguments import as_argument, by_key, escaped
from vla_rl.config.key_index import check_keys
from vla_rl.config.recipes import read_stored
from vla_rl.contracts import InputError
from vla_rl.distributed.config import launched
from vla_rl.storage import user_path

_SWEEP = ("-m", "--multirun")
_SHOW = ("-c", "--cfg")
_RESOLVE = "--resolve"  # what is shown always is


def run_jobs(command: str, arguments: Sequence[str]) -> bool:
    """Whether every job went well. An error in one ends the sweep."""
    arguments, shows = _without_show(arguments)
    sweeps = any(each in _SWEEP for each in arguments)
    if (sweeps or shows) and command == "compare":
        raise InputError("`compare` takes neither -m nor --cfg. Name all the runs in runs=[A,B].")
    jobs = _sweep(command, [each for each in arguments if each not in _SWEEP]) if sweeps else [arguments]
    check_keys(command, jobs[0])
    if shows:
        documents = [_as_recipe(_values(command, job)) for job in jobs]
        print(yaml.safe_dump_all(documents, sort_keys=False, allow_unicode=True), end="")
        return True

    went_well = True
    for number, job in enumerate(jobs):
        if sweeps:
            print(f"Job {number + 1} of {len(jobs)}: vla-rl {command} {shlex.join(job)}", flush=True)
            gc.collect()  # the last job's model
        went_well &= getattr(getattr(vla_rl, command)(*job), "ok", True)
    return went_well


def _without_show(arguments: Sequence[str]) -> tuple[list[str], bool]:
    """The other arguments, and whether `--cfg job` was among them."""
    others, shows, waiting = [], False, iter(arguments)
    for argument in waiting:
        flag, equals, subject = argument.partition("=")
        if flag not in _SHOW:
            others.append(argument)
        elif (subject if equals else next(waiting, None)) == "job":
            shows = True
        else:
            raise InputError(f"{flag} shows only the job's settings. Write `--cfg job`.")
    return [each for each in others if each != _RESOLVE or not shows], shows


def _sweep(command: str, arguments: Sequence[str]) -> list[list[str]]:
    """Each job's arguments. All are checked before the first runs, and each gets a folder of its own."""
    from vla_rl.config.sweep import sweep

    if launched() > 1 or command == "serve":
        raise InputError("-m runs jobs one after another, which suits neither torchrun nor `serve`. Start each itself.")
    shared, varied = sweep(arguments)
    jobs = [[*shared, *each] for each in varied]
    for job in jobs:
        check_keys(command, job)

    from vla_rl.config.settings import folder_to_resume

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


def _as_recipe(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_recipe(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_as_recipe(each) for each in value]
    return escaped(value) if isinstance(value, str) else value


def _with(arguments: Sequence[str], argument: str) -> list[str]:
    return [f"{key}={text}" for key, text in by_key([*arguments, argument]).items()]


def _values(command: str, arguments: Sequence[str]) -> dict[str, Any]:
    values: dict[str, Any] = import_module(f"vla_rl.commands.{command}").load(arguments, _stored(arguments))[1]
    return values


def _stored(arguments: Sequence[str]) -> dict[str, Any] | None:
    """The settings of the run that the arguments resume, if it exists."""
    from vla_rl.config.settings import folder_to_resume

    if (folder := folder_to_resume(arguments)) is None or not (file := user_path(folder) / "config.yaml").is_file():
        return None
    return read_stored(file)

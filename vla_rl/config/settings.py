"""From `key=value` arguments to one command's typed settings, and back to YAML.

Later wins: the dataclasses' defaults, then the algo, sampler, sim, policy, robot and recipe files, then the arguments.
"""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, fields, is_dataclass
from typing import Any, TypeVar, get_type_hints

from hydra.utils import get_class

from vla_rl.config.groups import GROUPS, TARGET, compose_groups, find_recipe, options, overlay, read_recipe
from vla_rl.config.limits import check_limits
from vla_rl.config.sections import StandaloneEvalConfig, TrainRunConfig
from vla_rl.config.task_lists import deal_tasks, distinct_entries, with_task_list
from vla_rl.config.tuning import TUNED, carry_over, compose_policy
from vla_rl.config.values import Typed, build, convert
from vla_rl.contracts import InputError, SimConfig
from vla_rl.contracts.errors import unknown
from vla_rl.contracts.joint import JointConfig
from vla_rl.hub import forget_repositories
from vla_rl.storage import user_path

T = TypeVar("T")

SWEPT = ("suite", "shift")
"""The keys of `sim` that may be lists for `eval`."""

_ALL_SECTIONS = (
    *GROUPS,
    *("eval", "val", "run", "data", "expert", "sft", "labels", "classifier", "reward", "serve", "doctor"),
    *("seed", "device"),
)
_RESULT = "off_policy"
_REPLACEABLE = {"logger", "runtime"}  # when a run is resumed
_WIDEST: dict[str, Any] = {"run": TrainRunConfig, "eval": StandaloneEvalConfig}


def load_settings(cls: type[T], arguments: Sequence[str], stored: Mapping[str, Any] | None = None) -> T:
    """The dataclass `cls`, whose fields are a command's sections. `stored` stands in for the defaults."""
    return build_settings(cls, gather_values(cls, arguments, stored))


def gather_values(cls: type, arguments: Sequence[str], stored: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Every layer's values by section, not yet converted."""
    forget_repositories()  # a command resolves each Hub name once, and anew
    sections = get_type_hints(cls)
    chosen, typed = split_arguments(arguments, list(sections))
    choices, recipe = read_recipe(find_recipe(chosen.pop("recipe"))) if "recipe" in chosen else ({}, {})
    written_for, choices = choices, choices | chosen
    defaults, written = compose_policy(choices), dict(recipe)
    for group in chosen.keys() & recipe.keys():  # a choice on the command line displaces the recipe's class
        if isinstance(recipe[group], dict) and recipe[group].get(TARGET) not in (None, defaults[group][TARGET]):
            del recipe[group]
        elif isinstance(recipe[group], dict) and group in TUNED:
            recipe[group] = carry_over(recipe[group], compose_groups(written_for)[group], defaults[group])
    recipe = _for_command(recipe, sections)

    if stored is not None:
        for group in (choices.keys() & stored.keys()) - _REPLACEABLE:
            if defaults[group][TARGET] != stored[group][TARGET]:
                raise InputError(f"The run was not started with {group}={choices[group]}. Leave that out.")
        defaults = overlay(stored, {group: defaults[group] for group in _REPLACEABLE & choices.keys()})
    values = overlay(defaults, recipe, typed)
    if stored is not None and isinstance(values.get("policy"), dict) and "policy" in stored:
        values["policy"] |= _settled(stored["policy"], values["policy"])
    if stored is None and "policy" in sections and "policy" in written_for.keys() - chosen and _is_result(values):
        # It brings its own base and sampler, in place of those that the recipe started from.
        kept = recipe | {"policy": {"path": values["policy"]["path"]}, "sampler": {}}
        values = overlay(compose_policy(choices | {"policy": _RESULT}), kept, typed)
    elif stored is None and "policy" in sections and (kind := _kind_at(values["policy"], choices.get("policy"))):
        values = overlay(compose_policy(choices | {"policy": kind}), recipe, typed)

    if "robot" in sections:
        check_limits(defaults.get("robot"), written.get("robot"), values.get("robot"))
    return values


def build_settings(cls: type[T], values: Mapping[str, Any]) -> T:
    sections, joined = get_type_hints(cls), "sim" if hasattr(cls, "joins_suites") else None
    built = {
        name: _simulators(values.get(name)) if name == joined else _section(hint, values.get(name), name)
        for name, hint in sections.items()
        if is_section(hint)
    }
    return build(cls, {name: values[name] for name in sections if name in values} | built, "")


def listed(value: Any, key: str) -> list[Any] | None:
    """The entries, if `value` is a list."""
    if isinstance(value, Typed) and value.text.startswith("["):
        value = convert(value, Any, key)
    return value if isinstance(value, list) else None


def named_groups(arguments: Sequence[str]) -> set[str]:
    """The groups that the arguments or their recipe choose from. Any key of a robot counts, so that none is ignored."""
    keys = dict(argument.lstrip("+").partition("=")[::2] for argument in arguments)
    choices, values = read_recipe(find_recipe(keys["recipe"])) if "recipe" in keys else ({}, {})
    classes = {group for group, section in values.items() if isinstance(section, dict) and TARGET in section}
    named = {key.removesuffix(f".{TARGET}") for key in keys} | choices.keys() | classes
    return named & set(GROUPS) | {"robot" for key in keys if key.startswith("robot.")}


def _for_command(recipe: Mapping[str, Any], sections: Mapping[str, Any]) -> dict[str, Any]:
    """One recipe may serve several commands: each leaves out the keys that only the others have."""
    kept = dict(recipe)
    for name, values in recipe.items():
        if name not in _ALL_SECTIONS:
            raise unknown("key", name, _ALL_SECTIONS)
        if name in _WIDEST and name in sections and isinstance(values, dict):
            foreign = {f.name for f in fields(_WIDEST[name])} - {f.name for f in fields(sections[name])}
            kept[name] = {key: value for key, value in values.items() if key not in foreign}
    return kept


def split_arguments(arguments: Sequence[str], sections: Sequence[str]) -> tuple[dict[str, str], dict[str, Any]]:
    """The group choices, and the other values by section."""
    choices: dict[str, str] = {}
    typed: dict[str, Any] = {}
    for argument in arguments:
        key, equals, text = argument.lstrip("+").partition("=")
        section, _, name = key.partition(".")
        if not equals or key.startswith("-"):
            raise InputError(f"'{argument}' is not of the form key=value, such as seed=1. See --help.")
        if section not in (*sections, "recipe") or (section == "recipe" and name):
            raise unknown("key", section if name else key, [*sections, "recipe"])
        if key in (*GROUPS, "recipe"):
            choices[key] = text
        elif not name:
            typed[key] = Typed(text)
        elif isinstance(typed.setdefault(section, {}), dict):
            typed[section][name] = text if name == TARGET else Typed(text)
    return choices, typed


def is_section(hint: Any) -> bool:
    return is_dataclass(hint) or inspect.isabstract(hint)


def to_values(settings: Any) -> dict[str, Any]:
    """Plain values from which `load_settings` builds the same settings."""
    hints, values = get_type_hints(type(settings)), {}
    for field in fields(settings):
        value = getattr(settings, field.name)
        if isinstance(value, JointConfig):
            first, joint = value.sims[0], {"suite": [sim.suite for sim in value.sims], "tasks": value.tasks}
            value = {TARGET: _public_name(type(first))} | asdict(first) | joint
        elif is_section(hints[field.name]):
            target = {TARGET: _public_name(type(value))} if inspect.isabstract(hints[field.name]) else {}
            value = target | asdict(value)
        values[field.name] = value
    for section in ("policy", "reward"):
        if (path := values.get(section, {}).get("path")) and user_path(path).is_dir():
            values[section]["path"] = str(user_path(path).resolve())  # a run may resume from another folder
    return values


def _settled(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """What the run's first job settled, such as a Hub name's commit, holds if its command is typed again."""
    try:
        cls: Any = get_class(stored[TARGET])
    except (ImportError, ValueError):  # `_section` explains it
        return {}
    hints = get_type_hints(cls)
    return cls.resumed(stored, {key: convert(given[key], hints[key], f"policy.{key}") for key in given if key in hints})


def _simulators(values: Any) -> SimConfig:
    """The `sim` of a command that plays a list of suites in one environment."""
    if not isinstance(values, dict) or (suites := listed(values.get("suite"), "sim.suite")) is None:
        return _section(SimConfig, values, "sim")
    values = with_task_list(values, "sim")
    sims = [_section(SimConfig, values | {"suite": suite}, "sim") for suite in distinct_entries("suite", suites)]
    return JointConfig.of(deal_tasks(sims), sims[0].tasks) if len(sims) > 1 else sims[0]


def _section(hint: type, values: Any, name: str) -> Any:
    if not isinstance(values, dict | None):
        raise InputError(f"{name} is a group of keys, so it cannot be one value. Set {name}.KEY instead.")
    values, cls = dict(values or {}), hint
    if inspect.isabstract(hint):
        if (target := values.pop(TARGET, None)) is None:
            raise InputError(f"Choose a {name}: {name}={'|'.join(options(name))}.")
        try:
            cls = get_class(target)
        except (ImportError, ValueError) as error:
            raise InputError(f"{name}._target_={target} cannot be imported. Is it on PYTHONPATH?") from error
        if not issubclass(cls, hint) or not is_dataclass(cls):
            raise InputError(f"{name}._target_={target} must be a dataclass derived from {hint.__name__}.")
    if issubclass(cls, SimConfig):
        for key in SWEPT:
            if key in {field.name for field in fields(cls)} and listed(values.get(key), f"{name}.{key}") is not None:
                takers = "`vla-rl train` and `eval` take" if (name, key) == ("sim", "suite") else "`vla-rl eval` takes"
                raise InputError(f"{name}.{key} is a list, and only {takers} several. Name one, without brackets.")
        values = with_task_list(values, name)
    return build(cls, values, f"{name}.")


def _is_result(values: Mapping[str, Any]) -> bool:
    """Whether `policy.path` holds what an off-policy run left."""
    with suppress(InputError):  # whoever loads a bad path explains it best
        return _kind_at(values["policy"], None) == _RESULT
    return False


def _kind_at(policy: Any, chosen: str | None) -> str | None:
    """The built-in kind of policy at `policy.path`, unless the user has named a class or another family."""
    from vla_rl.policy.kinds import policy_kind

    if not isinstance(policy, dict) or not str(policy.get(TARGET)).startswith("vla_rl_policies."):
        return None
    if (path := convert(policy.get("path"), str | None, "policy.path")) is None:
        return None
    if chosen is not None:
        # A family's name leaves the head open: `mini` may be `mini_token`. Its loader explains a bad path best.
        heads = [name for name in options("policy") if name.startswith(f"{chosen}_") and not name.endswith("_tiny")]
        with suppress(InputError):
            return kind if heads and (kind := policy_kind(path)) in heads else None
        return None
    kind = policy_kind(path)
    if kind not in options("policy"):
        raise InputError(f"{path} holds a {kind} policy. This vla-rl loads: {', '.join(options('policy'))}.")
    return kind


def _public_name(cls: type) -> str:
    """The shortest import path of `cls`: the one that the group files use, and that outlives a refactoring."""
    parts = cls.__module__.split(".")
    for depth in range(1, len(parts)):
        package = ".".join(parts[:depth])
        if getattr(__import__(package, fromlist=["_"]), cls.__name__, None) is cls:
            return f"{package}.{cls.__name__}"
    return f"{cls.__module__}.{cls.__name__}"

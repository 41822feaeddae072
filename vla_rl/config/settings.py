"""From `key=value` arguments to one command's typed settings, and back to YAML.

Later wins: the dataclasses' defaults, then the algo, sampler, sim, policy, robot and recipe files, then the arguments.
"""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, asdict, fields, is_dataclass
from typing import Any, TypeVar, get_type_hints

from hydra.utils import get_object

from vla_rl.config.arguments import GROUPS, TARGET, by_key, split_arguments
from vla_rl.config.groups import TUNED, carry_over, compose_groups, compose_policy
from vla_rl.config.interpolation import interpolate
from vla_rl.config.layers import check_limits, overlay
from vla_rl.config.recipes import Recipe, load_recipe, options
from vla_rl.config.sections import StandaloneEvalConfig, TrainRunConfig
from vla_rl.config.task_lists import deal_tasks, distinct_entries, with_task_list
from vla_rl.config.unused import refuse_unused
from vla_rl.config.values import Typed, build, convert, unpack
from vla_rl.contracts import InputError, SimConfig, require, unknown
from vla_rl.envs.joint import JointConfig
from vla_rl.hub import forget_repositories
from vla_rl.storage import user_path

T = TypeVar("T")

SWEPT = ("suite", "shift")
"""The keys of `sim` that may be lists for `eval`."""

_ALL_SECTIONS = (
    *GROUPS,
    *("eval", "val", "run", "data", "expert", "sft", "labels", "classifier", "serve", "doctor"),
    *("calibrate", "seed", "device"),
)
_RESULT = "off_policy"
_REPLACEABLE = {"logger", "runtime"}  # when a run is resumed
_WIDEST: dict[str, Any] = {"run": TrainRunConfig, "eval": StandaloneEvalConfig}


def load_settings(cls: type[T], arguments: Sequence[str], stored: Mapping[str, Any] | None = None) -> T:
    """The dataclass `cls`, whose fields are a command's sections. `stored` stands in for the defaults."""
    settings = build_settings(cls, gather_values(cls, arguments, stored))
    if stored is None:
        refuse_unused(settings, arguments)
    return settings


def gather_values(cls: type, arguments: Sequence[str], stored: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Every layer's values by section, with interpolations resolved, but not yet converted."""
    forget_repositories()  # a command resolves each Hub name once, and anew
    sections = get_type_hints(cls)
    chosen, typed = split_arguments(arguments, list(sections))
    recipe = load_recipe(chosen.pop("recipe", None))
    choices = recipe.choices | chosen
    defaults = compose_policy(choices)
    written = _for_command(_under_choices(recipe, chosen, defaults), sections)

    def layered(below: Mapping[str, Any], written: Mapping[str, Any]) -> dict[str, Any]:
        above = overlay(written, typed)
        values = overlay(_for_classes(below, above, sections), above)
        used = {name: values[name] for name in values if name in sections or not _interpolates(values[name])}
        return values | interpolate(used, lambda: _class_defaults(cls, values))

    if stored is not None:
        stored = {name: _migrated(section) for name, section in stored.items()}
        if isinstance(stored.get("reward"), dict):  # format version 1 names no class there
            stored["reward"] = compose_groups({})["reward"] | stored["reward"]
        for group in (choices.keys() & stored.keys()) - _REPLACEABLE:
            if defaults[group][TARGET] != stored[group][TARGET]:
                raise InputError(f"The run was not started with {group}={choices[group]}. Leave that out.")
        defaults = {**stored, **{group: defaults[group] for group in _replaced(stored, defaults, choices)}}
    values = layered(defaults, written)
    if stored is not None and isinstance(values.get("policy"), dict) and "policy" in stored:
        values["policy"] |= _settled(stored["policy"], values["policy"])
    if stored is None and "policy" in sections:
        if "policy" in recipe.choices.keys() - chosen and _is_result(values):
            # It brings its own base and sampler, in place of those that the recipe started from.
            written |= {"policy": {"path": values["policy"]["path"]}, "sampler": {}}
            choices["policy"] = _RESULT
        elif kind := _kind_at(values["policy"], choices.get("policy")):
            choices["policy"] = kind
        defaults = compose_policy(choices)
        if sim := _trained_in(cls, values, choices, overlay(written, typed)):
            alike = [name for name in options("sim") if _class_of("sim", name) == sim[TARGET]]
            choices |= {"sim": alike[0]} if alike else {}
            defaults = compose_policy(choices) | {"sim": sim}
        values = layered(defaults, written)

    if "robot" in sections:
        check_limits(defaults.get("robot"), recipe.values.get("robot"), values.get("robot"))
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
    return convert(value, Any, key) if isinstance(unpack(value, key), list) else None


def named_groups(arguments: Sequence[str]) -> set[str]:
    """The groups that the arguments or their recipe choose from. Any key of a robot counts, so that none is ignored."""
    keys = by_key(arguments)
    recipe = load_recipe(keys.get("recipe"))
    classes = {group for group, section in recipe.values.items() if isinstance(section, dict) and TARGET in section}
    named = {key.removesuffix(f".{TARGET}") for key in keys} | recipe.choices.keys() | classes
    return named & set(GROUPS) | {"robot" for key in keys if key.startswith("robot.")}


def folder_to_resume(arguments: Sequence[str]) -> str | None:
    """`run.dir`, if the arguments alone say that it is to be resumed. None: only the whole settings can tell."""
    given = by_key(arguments)
    folder, resume = given.get("run.dir", "null"), given.get("run.resume", "false")
    if "${" in folder + resume or not convert(Typed(resume), bool, "run.resume"):
        return None
    wanted: str | None = convert(Typed(folder), str | None, "run.dir")
    return wanted


def _under_choices(recipe: Recipe, chosen: Mapping[str, str], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The recipe's values. A choice on the command line displaces its class, and what was tuned only for that."""
    values = dict(recipe.values)
    for group in chosen.keys() & values.keys():
        if not isinstance(values[group], dict):
            continue
        if values[group].get(TARGET) not in (None, defaults[group][TARGET]):
            del values[group]
        elif group in TUNED:
            values[group] = carry_over(values[group], compose_groups(recipe.choices)[group], defaults[group])
    return values


def _for_classes(below: Mapping[str, Any], above: Mapping[str, Any], sections: Mapping[str, Any]) -> dict[str, Any]:
    """The shipped values `below`, without those that a class which is named `above` has no use for."""
    kept = dict(below)
    for name in GROUPS:
        if name in sections and name in below and isinstance(above.get(name), dict) and TARGET in above[name]:
            _import_class(above[name][TARGET], sections[name], name)
            if above[name][TARGET] != below[name][TARGET]:
                kept[name] = carry_over(below[name], below[name], above[name])
    return kept


def _migrated(section: Any) -> Any:
    """A stored section, with the values that its class's `migrate` gives for keys that it was written without."""
    if isinstance(section, dict) and TARGET in section:
        with suppress(ImportError, ValueError):  # `_section` explains it
            if migrate := getattr(get_object(section[TARGET]), "migrate", None):
                return migrate(section) | section
    return section


def _replaced(stored: Mapping[str, Any], defaults: Mapping[str, Any], choices: Mapping[str, str]) -> list[str]:
    """The groups in which a resumed run takes another class."""
    named = _REPLACEABLE & choices.keys()
    return [group for group in named if stored.get(group, {}).get(TARGET) != defaults[group][TARGET]]


def _interpolates(section: Any) -> bool:
    return "$" in repr(section)


def _class_defaults(cls: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """What the dataclasses give for keys that no layer sets."""

    def defaults_of(each: Any) -> dict[str, Any]:
        return {field.name: field.default for field in fields(each) if field.default is not MISSING}

    found = defaults_of(cls)
    for name, hint in get_type_hints(cls).items():
        if name not in GROUPS:
            found |= {name: defaults_of(hint)} if is_dataclass(hint) else {}
        elif isinstance(values.get(name), dict) and TARGET in values[name]:
            found[name] = defaults_of(_import_class(values[name][TARGET], hint, name))
    return found


def _trained_in(cls: Any, values: Mapping[str, Any], choices: Mapping[str, str], given: Mapping[str, Any]) -> Any:
    """The `sim` section in which the policy was trained, for a command that defaults to it, if none is chosen."""
    sim, policy = given.get("sim", {}), values["policy"]
    if not hasattr(cls, "default_sim") or "sim" in choices or not isinstance(sim, dict) or TARGET in sim:
        return None
    path = convert(policy.get("path"), str | None, "policy.path") if isinstance(policy, dict) else None
    if path is None or "suite" not in sim:
        return path and cls.default_sim(path)
    with suppress(InputError):  # whoever names a suite takes over no more than the simulator
        return (found := cls.default_sim(path)) and {TARGET: found[TARGET]}
    return None


def _class_of(group: str, choice: str) -> str:
    return str(compose_groups({group: choice})[group][TARGET])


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
            target = {TARGET: _public_name(type(value))} if field.name in GROUPS else {}
            value = target | asdict(value)
        values[field.name] = value
    for section in ("policy", "reward"):
        if (path := values.get(section, {}).get("path")) and user_path(path).is_dir():
            values[section]["path"] = str(user_path(path).resolve())  # a run may resume from another folder
    return values


def _settled(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """What the run's first job settled, such as a Hub name's commit, holds if its command is typed again."""
    try:
        cls: Any = get_object(stored[TARGET])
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
    if name in GROUPS:
        if (target := values.pop(TARGET, None)) is None:
            raise InputError(f"Choose a {name}: {name}={'|'.join(options(name))}.")
        cls = _import_class(target, hint, name)
    if issubclass(cls, SimConfig):
        for key in SWEPT:
            if key in {field.name for field in fields(cls)} and listed(values.get(key), f"{name}.{key}") is not None:
                takers = "`vla-rl train` and `eval` take" if (name, key) == ("sim", "suite") else "`vla-rl eval` takes"
                raise InputError(f"{name}.{key} is a list, and only {takers} several. Name one, without brackets.")
        values = with_task_list(values, name)
    return build(cls, values, f"{name}.")


def _import_class(target: Any, base: type, name: str) -> type:
    is_name = isinstance(target, str) and "." in target and all(part.isidentifier() for part in target.split("."))
    require(is_name, f"{name}.{TARGET}", target, "the import path of a class, such as my_module.MyConfig")
    try:
        cls = get_object(target)
    except (ImportError, ValueError) as error:
        cause = error.__cause__ or error
        raise InputError(f"{name}.{TARGET}={target} cannot be imported ({cause}). Is it on PYTHONPATH?") from error
    if not isinstance(cls, type) or not issubclass(cls, base) or not is_dataclass(cls):
        raise InputError(f"{name}.{TARGET}={target} must be a dataclass derived from {base.__name__}.")
    return cls


def _is_result(values: Mapping[str, Any]) -> bool:
    """Whether `policy.path` holds what an off-policy run left."""
    with suppress(InputError):  # whoever loads a bad path explains it best
        return _kind_at(values["policy"], None) == _RESULT
    return False


def _kind_at(policy: Any, chosen: str | None) -> str | None:
    """The built-in kind of policy at `policy.path`, unless the user has named a class or another family."""
    from vla_rl.policy import policy_kind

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

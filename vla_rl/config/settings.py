"""Turn a command's `key=value` arguments into its typed settings, and those back into plain values.

A command's settings are a dataclass with one field for each section. `gather_values` merges the layers, of which the
later wins: the dataclasses' defaults, the files of the config groups, the recipe, and the arguments. `build_settings`
then converts and checks the values.

A command's class may declare:
    joins_suites: `sim.suite` may be a list, whose suites share one environment.
    default_sim(policy_path): the `sim` section to use where the user chooses none.
    unused_keys(): a reason for each key that would have no effect. A reason names the keys that decide it.

A section's class may declare `unused_keys()` too, and:
    migrate(stored): values for the keys that an older run's stored section lacks.
"""

import inspect
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, fields, is_dataclass
from itertools import product
from typing import Any, TypeVar, get_type_hints

from hydra.utils import get_class, get_object

from vla_rl.config.arguments import GROUPS, TARGET, by_key, split_arguments
from vla_rl.config.groups import (
    TUNED,
    carry_over,
    compose_groups,
    compose_policy,
    field_defaults,
    field_names,
    import_class,
    is_shipped,
    nearest_choice,
    public_name,
)
from vla_rl.config.interpolation import interpolate
from vla_rl.config.layers import check_limits, overlay
from vla_rl.config.recipes import Recipe, load_recipe, options
from vla_rl.config.sections import StandaloneEvalConfig, TrainRunConfig
from vla_rl.config.task_lists import SWEPT, deal_tasks, distinct_entries, listed, with_task_list
from vla_rl.config.text import RawValue
from vla_rl.config.values import build, convert
from vla_rl.contracts import InputError, SimConfig, unknown
from vla_rl.hub import forget_repositories
from vla_rl.storage import user_path

T = TypeVar("T")
Values = Mapping[str, Any]  # by section, and not yet converted
Sections = Mapping[str, Any]  # the type of each field of a command's settings

_ALL_SECTIONS = (
    *GROUPS,
    *("eval", "val", "run", "data", "expert", "sft", "labels", "classifier", "serve", "doctor"),
    *("calibrate", "seed", "device"),
)
_OFF_POLICY = "off_policy"  # the `policy=` choice that loads the result of an off-policy run
_REPLACEABLE = {"logger", "runtime"}  # the groups whose class may change when a run is resumed
_WIDEST: dict[str, Any] = {"run": TrainRunConfig, "eval": StandaloneEvalConfig}  # each has the keys of every command


def load_settings(cls: type[T], arguments: Sequence[str], stored: Values | None = None) -> T:
    """Return a command's settings, or raise an `InputError` that names the key at fault.

    Args:
        cls: the dataclass whose fields are the command's sections.
        arguments: `key=value` texts.
        stored: the values of a run that is resumed. They take the place of the defaults.
    """
    settings = build_settings(cls, gather_values(cls, arguments, stored))
    if stored is None:
        _refuse_unused(settings, arguments)
    return settings


def load_suites(
    cls: type[T], arguments: Sequence[str], stored: Values | None = None
) -> tuple[T, list[SimConfig], dict[str, Any]]:
    """Like `load_settings`, for a command that takes lists as in `sim.suite=[a,b] sim.shift=[null,vision]`.

    Returns the settings for the first suite, a `sim` for each suite under each shift, and the plain values of all.
    """
    values = gather_values(cls, arguments, stored)
    if not isinstance(values.get("sim"), dict):
        build_settings(cls, values)  # raises the error that explains it
    sim = with_task_list(values["sim"], "sim")
    lists = {
        key: distinct_entries(key, found) for key in SWEPT if (found := listed(sim.get(key), f"sim.{key}")) is not None
    }
    each: list[Any] = [
        build_settings(cls, values | {"sim": sim | dict(zip(lists, choice, strict=True))})
        for choice in product(*lists.values())
    ]
    if stored is None:
        _refuse_unused(each[0], arguments)
    sims = [settings.sim for settings in each]
    if len(lists.get("suite", ())) > 1:
        sims = deal_tasks(sims)
    plain = to_values(each[0])
    plain["sim"] |= {key: entries for key, entries in lists.items() if len(entries) > 1}
    return each[0], sims, plain


def to_values(settings: Any) -> dict[str, Any]:
    """Return plain values by section, from which `load_settings` builds the same settings."""
    hints, values = get_type_hints(type(settings)), {}
    for field in fields(settings):
        value = getattr(settings, field.name)
        if isinstance(value, SimConfig):
            value = {TARGET: public_name(type(value.by_suite()[0]))} | value.stored_values()
        elif field.name in GROUPS and _is_section(hints[field.name]):
            value = {TARGET: public_name(type(value))} | asdict(value)
        elif _is_section(hints[field.name]):
            value = asdict(value)
        values[field.name] = value
    for section in ("policy", "reward"):
        if (path := values.get(section, {}).get("path")) and user_path(path).is_dir():
            values[section]["path"] = str(user_path(path).resolve())  # a run may resume from another folder
    return values


def named_groups(arguments: Sequence[str]) -> set[str]:
    """Return the groups that the arguments or their recipe choose from. Any `robot.*` argument counts as a choice."""
    keys = by_key(arguments)
    recipe = load_recipe(keys.get("recipe"))
    named = {key.removesuffix(f".{TARGET}") for key in keys} | recipe.choices.keys()
    if any(key.startswith("robot.") for key in keys):
        named.add("robot")
    return {group for group in GROUPS if group in named or _names_class(recipe.values, group)}


def folder_to_resume(arguments: Sequence[str]) -> str | None:
    """Return `run.dir` if the arguments alone say that it is to be resumed. Otherwise only the full settings tell."""
    given = by_key(arguments)
    folder, resume = given.get("run.dir", "null"), given.get("run.resume", "false")
    if "${" in folder + resume or not convert(RawValue(resume), bool, "run.resume"):
        return None
    wanted: str | None = convert(RawValue(folder), str | None, "run.dir")
    return wanted


# Merging the layers


def gather_values(cls: type, arguments: Sequence[str], stored: Values | None = None) -> dict[str, Any]:
    """Return the merged values of all layers by section, with interpolations resolved, but not yet converted."""
    forget_repositories()  # each command resolves a Hub name anew
    sections = get_type_hints(cls)
    chosen, typed = split_arguments(arguments, list(sections))
    recipe = load_recipe(chosen.pop("recipe", None))
    choices = recipe.choices | chosen
    defaults = compose_policy(choices)
    written = _for_command(_under_choices(recipe, chosen, defaults, typed), sections)
    given = overlay(written, typed)

    if stored is not None:
        defaults = _resumed_defaults(stored, defaults, choices, given)
        values = _merge(cls, defaults, given)
        if isinstance(values.get("policy"), dict) and "policy" in stored:
            values["policy"] |= _resumed_policy(defaults["policy"], values["policy"])
    else:
        choices = _implied_sampler(given, sections) | choices
        values = _merge(cls, compose_policy(choices), given)
        if "policy" in sections:
            from_recipe = "policy" not in chosen and recipe.choices.get("policy", _OFF_POLICY) != _OFF_POLICY
            if from_recipe and _holds_off_policy_result(sections["policy"], values["policy"]):
                # It brings its own base policy and sampler, in place of those that the recipe started from.
                given = overlay(written | {"policy": {"path": values["policy"]["path"]}, "sampler": {}}, typed)
                choices["policy"] = _OFF_POLICY
            elif choice := _choice_for_path(sections["policy"], values["policy"], choices.get("policy")):
                choices["policy"] = choice
            defaults = _fresh_defaults(cls, values["policy"], choices, given)
            values = _merge(cls, defaults, given)

    if "robot" in sections:
        check_limits(defaults.get("robot"), recipe.values.get("robot"), values.get("robot"))
    return values


def _merge(cls: type, defaults: Values, given: Values) -> dict[str, Any]:
    """Lay what the user has `given` over the `defaults` that suit the user's classes, and resolve interpolations."""
    sections, kept = get_type_hints(cls), dict(defaults)
    for name in GROUPS:
        if name in sections and name in defaults and _names_class(given, name):
            named = import_class(given[name][TARGET], sections[name], name)
            if given[name][TARGET] != defaults[name][TARGET]:
                kept[name] = carry_over(defaults[name], get_class(defaults[name][TARGET]), named)
    values = overlay(kept, given)
    # An interpolation in another command's section may name a key that this command lacks.
    used = {name: section for name, section in values.items() if name in sections or "$" not in repr(section)}
    return values | interpolate(used, lambda: _class_defaults(cls, values))


def _class_defaults(cls: type, values: Values) -> dict[str, Any]:
    """Return the dataclasses' defaults by section, which an interpolation may name."""
    found = field_defaults(cls)
    for name, hint in get_type_hints(cls).items():
        if name not in GROUPS and is_dataclass(hint):
            found[name] = field_defaults(hint)
        elif name in GROUPS and _names_class(values, name):
            found[name] = field_defaults(import_class(values[name][TARGET], hint, name))
    return found


def _names_class(values: Values, group: str) -> bool:
    return isinstance(values.get(group), dict) and TARGET in values[group]


def _for_command(recipe: Values, sections: Sections) -> dict[str, Any]:
    """Return a recipe's values without the keys that only other commands have, since one recipe may serve several."""
    kept = dict(recipe)
    for name, values in recipe.items():
        if name not in _ALL_SECTIONS:
            raise unknown("key", name, _ALL_SECTIONS)
        if name in _WIDEST and name in sections and isinstance(values, dict):
            foreign = field_names(_WIDEST[name]) - field_names(sections[name])
            kept[name] = {key: value for key, value in values.items() if key not in foreign}
    return kept


def _under_choices(recipe: Recipe, chosen: Mapping[str, str], defaults: Values, typed: Values) -> dict[str, Any]:
    """Return the recipe's values that still apply where the command line has `chosen` another class."""
    values = dict(recipe.values)
    for group in chosen:
        if not isinstance(section := values.get(group), dict):
            continue
        target = defaults[group][TARGET]
        if section.get(TARGET) is None and group in TUNED:
            written_for = compose_groups(recipe.choices)[group][TARGET]
            values[group] = carry_over(section, get_class(written_for), get_class(target))
        elif section.get(TARGET) not in (None, target, typed.get(group, {}).get(TARGET)):
            values[group] = _without_own_class(group, section, get_class(target))
    return values


def _without_own_class(group: str, section: Values, new: type) -> dict[str, Any]:
    """Return the keys of a recipe's `section` that still apply once the class `new` has replaced the one it names."""
    old = None
    with suppress(InputError):  # a class that is being replaced need not be importable
        old = import_class(section[TARGET], object, group)
    # One simulator's suite, one policy's path or one robot's address means nothing to another.
    is_own_subclass = old is not None and issubclass(old, new) and not is_shipped(group, section[TARGET])
    if group == "robot" or not (group in (*TUNED, "reward") or is_own_subclass):
        return {}
    if old is None:
        return {key: value for key, value in section.items() if key in field_names(new)}
    kept = carry_over(section, old, new)
    del kept[TARGET]
    # A run's config.yaml lists every key. The old class's defaults must not replace the new one's.
    hints, new_defaults = get_type_hints(old), field_defaults(new)
    for key, default in field_defaults(old).items():
        with suppress(InputError):  # it may be an interpolation
            if key in kept and default != new_defaults.get(key) and convert(kept[key], hints[key], key) == default:
                del kept[key]
    return kept


def _implied_sampler(given: Values, sections: Sections) -> dict[str, str]:
    """Return the choice that `sampler._target_` derives from, so that a policy's tuning for that sampler applies."""
    if "sampler" not in sections or not _names_class(given, "sampler"):
        return {}
    choice = nearest_choice("sampler", import_class(given["sampler"][TARGET], sections["sampler"], "sampler"))
    return {"sampler": choice} if choice else {}


def _choice_for_path(base: Any, policy: Any, chosen: str | None) -> str | None:
    """Return the `policy=` choice that loads `policy.path`, unless the user has named a class or another family."""
    if not isinstance(policy, dict) or (path := convert(policy.get("path"), str | None, "policy.path")) is None:
        return None
    if not is_shipped("policy", str(policy.get(TARGET))):
        return None
    if "best_of" in policy:  # the critics that choose lie within an ordinary checkpoint
        return _OFF_POLICY
    if chosen is not None:
        # A family's name leaves the head open: `mini` may be `mini_token`.
        heads = [name for name in options("policy") if name.startswith(f"{chosen}_") and not name.endswith("_tiny")]
        with suppress(InputError):  # the family's loader explains a bad path best
            if heads and (head := base.choice_for_path(path)) in heads:
                return str(head)
        return None
    choice: str = base.choice_for_path(path)
    if choice not in options("policy"):
        raise InputError(f"{path} holds a {choice} policy. This vla-rl loads: {', '.join(options('policy'))}.")
    return choice


def _holds_off_policy_result(base: Any, policy: Any) -> bool:
    with suppress(InputError):  # whoever loads a bad path explains it best
        return _choice_for_path(base, policy, None) == _OFF_POLICY
    return False


def _fresh_defaults(cls: Any, policy: Any, choices: Mapping[str, str], given: Values) -> dict[str, Any]:
    """Return the groups' values, with the simulator that the policy was trained in if the command defaults to that."""
    if not (sim := _trained_in(cls, policy, choices, given.get("sim", {}))):
        return compose_policy(choices)
    alike = (name for name in options("sim") if compose_groups({"sim": name})["sim"][TARGET] == sim[TARGET])
    if choice := next(alike, None):
        choices = {**choices, "sim": choice}
    return compose_policy(choices) | {"sim": sim}


def _trained_in(cls: Any, policy: Any, choices: Mapping[str, str], sim: Any) -> Any:
    """Return the `sim` section in which the policy was trained, or None if the user has chosen a simulator."""
    if not hasattr(cls, "default_sim") or "sim" in choices or not isinstance(sim, dict) or TARGET in sim:
        return None
    if not isinstance(policy, dict) or not (path := convert(policy.get("path"), str | None, "policy.path")):
        return None
    if "suite" not in sim:
        return cls.default_sim(path)
    with suppress(InputError):  # a user who names a suite takes over the simulator alone, and none of its settings
        if found := cls.default_sim(path):
            return {TARGET: found[TARGET]}
    return None


def _resumed_defaults(stored: Values, defaults: Values, choices: Mapping[str, str], given: Values) -> dict[str, Any]:
    """Return a resumed run's stored values, brought up to date. Refuses a choice that the run was not started with."""
    resumed = {name: _migrated(section) for name, section in stored.items()}
    if isinstance(resumed.get("reward"), dict):  # an older run names no class there
        resumed["reward"] = compose_groups({})["reward"] | resumed["reward"]
    for group, choice in choices.items():
        named = given[group] if _names_class(given, group) else defaults[group]
        if resumed.get(group, {}).get(TARGET) in (defaults[group][TARGET], named[TARGET]):
            continue
        if group in _REPLACEABLE:
            resumed[group] = defaults[group]
        elif group in resumed:
            raise InputError(f"The run was not started with {group}={choice}. Leave that out.")
    return resumed


def _migrated(section: Any) -> Any:
    """Return a stored section, with the values that its class's `migrate` gives for the keys that it lacks."""
    if isinstance(section, dict) and TARGET in section:
        with suppress(ImportError, ValueError):  # `_build_section` explains it
            if migrate := getattr(get_object(section[TARGET]), "migrate", None):
                return migrate(section) | section
    return section


def _resumed_policy(stored: Values, given: Values) -> dict[str, Any]:
    """Return what the run's first job resolved, such as a Hub name's commit, and the same command must not undo."""
    try:
        cls: Any = get_object(stored[TARGET])
    except (ImportError, ValueError):  # `_build_section` explains it
        return {}
    hints = get_type_hints(cls)
    return cls.resumed(stored, {key: convert(given[key], hints[key], f"policy.{key}") for key in given if key in hints})


# Building the dataclasses


def build_settings(cls: type[T], values: Values) -> T:
    """Return the dataclass `cls`, with each section's `values` converted to the types of its fields, and checked."""
    sections = get_type_hints(cls)
    built = {name: values[name] for name in sections if name in values}
    for name, hint in sections.items():
        if name == "sim" and getattr(cls, "joins_suites", False):
            built[name] = _build_suites(values.get(name))
        elif _is_section(hint):
            built[name] = _build_section(hint, values.get(name), name)
    return build(cls, built, "")


def _is_section(hint: Any) -> bool:
    return is_dataclass(hint) or inspect.isabstract(hint)


def _build_suites(values: Any) -> SimConfig:
    """Build the `sim` of a command that plays a list of suites in one environment."""
    if not isinstance(values, dict) or (suites := listed(values.get("suite"), "sim.suite")) is None:
        return _build_section(SimConfig, values, "sim")
    values = with_task_list(values, "sim")
    sims = [_build_section(SimConfig, values | {"suite": suite}, "sim") for suite in distinct_entries("suite", suites)]
    return sims[0].join_suites(deal_tasks(sims), sims[0].tasks) if len(sims) > 1 else sims[0]


def _build_section(hint: type, values: Any, name: str) -> Any:
    if not isinstance(values, dict | None):
        raise InputError(f"{name} is a group of keys, so it cannot be one value. Set {name}.KEY instead.")
    values, cls = dict(values or {}), hint
    if name in GROUPS:
        if (target := values.pop(TARGET, None)) is None:
            raise InputError(f"Choose a {name}: {name}={'|'.join(options(name))}.")
        cls = import_class(target, hint, name)
    if issubclass(cls, SimConfig):
        for key in SWEPT:
            if key in field_names(cls) and listed(values.get(key), f"{name}.{key}") is not None:
                takers = "`vla-rl train` and `eval` take" if (name, key) == ("sim", "suite") else "`vla-rl eval` takes"
                raise InputError(f"{name}.{key} is a list, and only {takers} several. Name one, without brackets.")
        values = with_task_list(values, name)
    return build(cls, values, f"{name}.")


# Refusing settings that would be ignored


def _refuse_unused(settings: Any, arguments: Sequence[str]) -> None:
    """Refuse a key without effect that the user typed, or changed in a recipe of their own."""
    given = by_key(arguments)
    sections = {
        name: section.by_suite()[0] if isinstance(section, SimConfig) else section
        for name, section in vars(settings).items()
    }
    reasons = {f"{name}.{key}": why for name, section in sections.items() for key, why in _unused(section).items()}
    # An argument may switch off what a recipe tunes, or what went with an earlier value of the same key.
    typed = Counter(key for argument in arguments for key in by_key([argument]) if key != "recipe")
    retyped = [key for key, times in typed.items() if times > 1]
    set_keys = [key for key, text in given.items() if text != "null"]
    _refuse(set_keys, _not_decided_by(retyped, reasons) | _unused_by_command(settings))
    _refuse(list(_changed_by_recipe(sections, given.get("recipe"))), _not_decided_by(list(typed), reasons))


def _not_decided_by(keys: Sequence[str], reasons: Mapping[str, str]) -> dict[str, str]:
    return {unused: why for unused, why in reasons.items() if not any(key in why for key in keys)}


def _unused(settings: Any) -> dict[str, str]:
    return dict(settings.unused_keys()) if hasattr(settings, "unused_keys") else {}


def _unused_by_command(settings: Any) -> dict[str, str]:
    reasons, sections = _unused(settings), vars(settings)
    if "policy" in sections and settings.policy.why_no_sampler:
        reasons["sampler"] = settings.policy.why_no_sampler
    elif "sampler" in sections and "algo" not in sections:
        reasons |= {f"sampler.{key}": "only `train` explores" for key in settings.sampler.exploring_keys}
    return reasons


def _changed_by_recipe(sections: Values, recipe_name: str | None) -> Iterator[str]:
    """Yield the keys of the user's own recipe that differ from their defaults."""
    for name, values in load_recipe(recipe_name).own_values.items():
        if name in sections and isinstance(values, dict):
            for key in map(str, values):
                if getattr(sections[name], key, None) != getattr(type(sections[name]), key, None):
                    yield f"{name}.{key}"


def _refuse(keys: Sequence[str], reasons: Mapping[str, str]) -> None:
    for key in keys:
        for unused, why in reasons.items():
            if f"{key}.".startswith(f"{unused}."):
                raise InputError(f"{key} would have no effect, since {why}. Leave it out.")

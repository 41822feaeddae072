"""Which columns of a LeRobot dataset hold the action, each field of the state, and the outcome."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from vla_rl.contracts import Conventions, InputError
from vla_rl.data.lerobot.contents import Contents
from vla_rl.data.lerobot.layout import ACTION, STATE, SUCCESS, field_column
from vla_rl.data.stored import Columns, divided, named_columns, require_action_size, whole_column, width

_ACTIONS, _VECTORS = (ACTION, "actions"), (STATE, "state")  # LeRobot's names, and openpi's
_OUTCOMES = (SUCCESS, "success", "is_success", "is_episode_successful", "next.reward", "reward")
_LONG_NAMES = {"joint_pos": "joint_position", "gripper_pos": "gripper_position"}  # DROID's

# A preset names a checkpoint's cameras. Each entry is a published dataset's own names for them, and its `columns`.
_PUBLISHED: dict[str, list[tuple[dict[str, str], dict[str, tuple[str, ...]]]]] = {
    "libero": [
        ({"scene": "image", "wrist": "wrist_image"}, {}),
        ({"scene": "observation.images.image", "wrist": "observation.images.wrist_image"}, {}),
    ],
    "droid": [
        ({"scene": "exterior_image_1_left", "wrist": "wrist_image_left"}, {}),
        # In LeRobot's port, `action` holds joint positions.
        (
            {"scene": "observation.images.exterior_1_left", "wrist": "observation.images.wrist_left"},
            {"action": ("action.joint_velocity", "action.gripper_position")},
        ),
    ],
}


@dataclass(frozen=True)
class Chosen:
    action: Columns
    state: Mapping[str, Columns]
    success: Columns  # empty if there is none

    @property
    def keys(self) -> list[str]:
        """Of the action and the state."""
        parts = (self.action, *self.state.values())
        return list(dict.fromkeys(column.key for part in parts for column in part))


def as_published(preset: str | None, conventions: Conventions, contents: Contents) -> Conventions:
    """A preset's conventions, under the names that this dataset has."""
    if all(camera.key in contents.pictures for camera in conventions.cameras.values()):
        return conventions
    for keys, columns in _PUBLISHED.get(preset or "", []):
        if all(key in contents.pictures for key in keys.values()):
            cameras = {role: replace(camera, key=keys[role]) for role, camera in conventions.cameras.items()}
            return replace(conventions, cameras=cameras, columns=columns)
    return conventions


def recorded_columns(fields: Mapping[str, int], action_size: int) -> Chosen:
    """Those that vla-rl writes."""
    widths = {ACTION: action_size, SUCCESS: 1} | {field_column(name): size for name, size in fields.items()}
    state = {name: whole_column(field_column(name), widths) for name in fields}
    return Chosen(whole_column(ACTION, widths), state, whole_column(SUCCESS, widths))


def choose_columns(conventions: Conventions, widths: Mapping[str, int], sizes: Mapping[str, int], name: str) -> Chosen:
    """What the conventions name, and else the usual columns. `sizes` say how a state vector divides."""

    def first(*keys: str) -> Columns:
        return next((whole_column(key, widths) for key in keys if key in widths), [])

    def lacking(what: str, entry: str) -> InputError:
        return InputError(
            f"{name} has no column for {what}, only {', '.join(widths)}. Name one or several in data.conventions=FILE, "
            f"as in `columns: {{{entry}: [COLUMN, COLUMN]}}`."
        )

    named = named_columns(conventions, widths, name)
    if not (action := named.get("action") or first(*_ACTIONS)):
        raise lacking("the action", "action")
    require_action_size(conventions.action, width(action), name)

    rest = [field for field in conventions.state if field not in named]
    own = {field: first(*_own_names(field)) for field in rest}
    if rest and (vector := named.get("state") or first(*_VECTORS)):
        known = {field: width(columns) for field, columns in own.items() if columns}
        own = divided(vector, rest, known | dict(sizes), name)
    elif absent := [field for field in rest if not own[field]]:
        raise lacking(f"the state field {absent[0]}", absent[0])
    state = {field: named.get(field) or own[field] for field in conventions.state}
    return Chosen(action, state, named.get("success") or first(*(key for key in _OUTCOMES if widths.get(key) == 1)))


def _own_names(field: str) -> list[str]:
    prefixes = (field_column(""), f"{STATE}.", "observation.", "")
    return [prefix + name for name in (field, _LONG_NAMES.get(field, field)) for prefix in prefixes]

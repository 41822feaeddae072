"""Inspect a checkpoint, here or on the Hub: where it is, which files it has, and which `policy=` choice loads it."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from safetensors import SafetensorError, safe_open

from vla_rl.contracts import InputError
from vla_rl.hub import HUB_NAME, Repository, open_repository
from vla_rl.storage import damaged, read_json, user_path

MANIFEST = "vla_rl.json"
"""In every policy that we save: its `kind` (a `policy=` choice), `conventions` and how it acts."""

_ADVICE = "Give policy.path= a checkpoint folder, such as a run's policy/ folder."
_CONFIG, _WEIGHTS, _OPENVLA_CODE = "config.json", "model.safetensors", "modeling_prismatic.py"
_SHARDS = "model-*-of-*.safetensors"


@dataclass(frozen=True)
class Source:
    """A folder or a Hub repository that loading reads."""

    key: str  # the `policy.*` setting that can name it
    what: str  # shown to people, such as "the checkpoint"
    path: str
    files: tuple[str, ...] | None = None  # patterns; None: all
    advice: str = ""

    def repository(self) -> Repository | None:
        return find_repository(self.path, self.advice)


def whole_checkpoint(path: str | None) -> tuple[Source, ...]:
    """Return the `hub_sources` of a policy that reads all of `policy.path`, and nothing else."""
    return () if path is None else (Source("path", "the checkpoint", path),)


def find_repository(path: str, advice: str = "") -> Repository | None:
    """Return the Hub repository `path`, or None if `path` is a local folder. `advice` ends any error."""
    folder, advice = user_path(path), advice or _ADVICE
    if folder.is_dir():
        return None
    if folder.exists():
        raise InputError(f"'{path}' is a file, not a folder. {advice}")
    if not HUB_NAME.fullmatch(str(path)):
        raise InputError(f"The folder '{path}' does not exist. {advice}")
    return open_repository(str(path), advice)


def find_folder(path: str, files: Sequence[str] | None = None, advice: str = "") -> Path:
    """Return the local folder `path`, or download that Hub repository. `files` limits the download to patterns."""
    repository = find_repository(path, advice)
    return _local_folder(path) if repository is None else repository.fetch(files, advice)


def list_files(path: str) -> list[str]:
    """Return the relative paths of the files in a folder or a Hub repository, without downloading any."""
    if (repository := find_repository(path)) is not None:
        return list(repository.sizes)
    folder = _local_folder(path)
    return [file.relative_to(folder).as_posix() for depth in range(1, 5) for file in folder.glob("/".join("*" * depth))]


def tensor_types(path: str, file: str) -> dict[str, str]:
    """Return the dtype, such as "BF16", of each tensor in the safetensors `file` of `path`, from its header."""
    repository = find_repository(path)
    stored = (_local_folder(path) if repository is None else repository.folder) / file
    if repository is not None and not stored.is_file():
        return repository.tensor_types(file)
    try:
        with safe_open(stored, "pt") as tensors:
            names = tensors.keys()
            return {name: tensors.get_slice(name).get_dtype() for name in names}
    except (OSError, SafetensorError) as error:
        raise damaged(stored, error) from error


def policy_kind(path: str) -> str:
    """Return the `policy=` choice for `path`: from our manifest, or else from the layout of its own library."""
    folder = find_folder(path, files=[MANIFEST, _CONFIG, _OPENVLA_CODE])
    if (folder / MANIFEST).exists():
        return str(read_json(folder / MANIFEST, "kind")["kind"])
    config = read_json(folder / _CONFIG) if (folder / _CONFIG).exists() else {}
    if "type" in config:  # LeRobot's
        return str(config["type"])
    files = list_files(path)
    if config.get("model_type") == "openvla" or (not config and _has_file(files, "lora_adapter/*")):
        return _openvla_kind(folder, files)
    could_be_openpi = _WEIGHTS in files and (
        "paligemma_variant" in config or not config or _has_file(files, "*norm_stats.json")
    )
    if could_be_openpi and (kind := _openpi_kind(list(tensor_types(path, _WEIGHTS)))):
        return kind
    if _WEIGHTS not in files and _has_file(files, _SHARDS):
        raise _sharded(path)
    if _has_file(files, "params/*") or _has_file(files, "manifest.ocdbt"):
        raise InputError(
            f"{path} is a JAX checkpoint. Convert it in an openpi checkout with `uv run "
            "examples/convert_jax_model_to_pytorch.py --checkpoint_dir FOLDER --config_name NAME --output_path OUT`, "
            "where FOLDER holds params/ and has 'pi05' in its path if and only if the model is π0.5. "
            "Then copy FOLDER/assets into OUT, and give policy.path=OUT."
        )
    if config:
        raise damaged(folder / _CONFIG, "it lacks type, and is neither OpenVLA's nor openpi's")
    nearby = [folder / name for name in ("policy", "checkpoints/last") if (folder / name).is_dir()]
    inner = f" Did you mean {nearby[0]}?" if nearby else ""
    raise InputError(f"{path} is not a checkpoint: it has neither {MANIFEST} nor {_CONFIG}.{inner}")


def require_kind(path: str, *kinds: str) -> str:
    """Return the `policy_kind` of `path`, and refuse one that is not among `kinds`."""
    if (found := policy_kind(path)) not in kinds:
        raise InputError(f"{path} holds a {found} policy, not {kinds[0]}. Leave out policy=: the path alone is enough.")
    return found


def require_weights(path: str, advice: str) -> None:
    """Refuse a checkpoint whose weights are not in one model.safetensors, as LeRobot and openpi write them."""
    files = list_files(path)
    if _WEIGHTS in files:
        return
    if _has_file(files, _SHARDS):
        raise _sharded(path)
    raise InputError(f"{path} has no {_WEIGHTS}. {advice}")


def _local_folder(path: str) -> Path:
    """LeRobot's trainer puts the policy one level down in each of its checkpoints, beside the optimiser's state."""
    folder = user_path(path)
    inner = folder / "pretrained_model"
    is_checkpoint = any((folder / name).exists() for name in (MANIFEST, _CONFIG))
    return inner if inner.is_dir() and not is_checkpoint else folder


def _sharded(path: str) -> InputError:
    return InputError(
        f"{path} has its weights in several files, and only OpenVLA's are read so. Join them into one {_WEIGHTS} "
        "with `load_file` and `save_file` of safetensors.torch."
    )


def _openvla_kind(folder: Path, files: list[str]) -> str:
    """OFT keeps OpenVLA's config. Its extra files, or the model code that lies beside it, give it away."""
    if _has_file(files, "action_head*"):
        return "openvla_oft_l1"
    code = (folder / _OPENVLA_CODE).read_bytes() if (folder / _OPENVLA_CODE).is_file() else b""
    return "openvla_oft" if b"NUM_ACTIONS_CHUNK" in code or _has_file(files, "proprio_projector*") else "openvla"


def _openpi_kind(names: list[str]) -> str | None:
    """openpi's config does not say which model it is. Only π0 has a layer for the state."""
    if not any("paligemma_with_expert." in name for name in names):
        return None
    return "pi0" if any(name.endswith("state_proj.weight") for name in names) else "pi05"


def _has_file(files: list[str], pattern: str) -> bool:
    return any(fnmatch(file, pattern) for file in files)

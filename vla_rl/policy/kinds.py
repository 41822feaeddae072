"""Telling from a checkpoint's files which `policy=` choice loads it."""

from fnmatch import fnmatch
from pathlib import Path

from vla_rl.contracts import InputError
from vla_rl.policy.folder import MANIFEST, find_folder, list_files, tensor_types
from vla_rl.storage import damaged, read_json

_CONFIG, _WEIGHTS, _OPENVLA_CODE = "config.json", "model.safetensors", "modeling_prismatic.py"
_SHARDS = "model-*-of-*.safetensors"


def policy_kind(path: str) -> str:
    """The kind of the folder or Hub repository `path`: from our manifest, else from its home library's layout."""
    folder = find_folder(path, files=[MANIFEST, _CONFIG, _OPENVLA_CODE])
    if (folder / MANIFEST).exists():
        return str(read_json(folder / MANIFEST, "kind")["kind"])
    config = read_json(folder / _CONFIG) if (folder / _CONFIG).exists() else {}
    if "type" in config:  # LeRobot's
        return str(config["type"])
    files = list_files(path)
    if config.get("model_type") == "openvla" or (not config and _any(files, "lora_adapter/*")):
        return _openvla_kind(folder, files)
    could_be_openpi = _WEIGHTS in files and (
        "paligemma_variant" in config or not config or _any(files, "*norm_stats.json")
    )
    if could_be_openpi and (kind := _openpi_kind(list(tensor_types(path, _WEIGHTS)))):
        return kind
    if _WEIGHTS not in files and _any(files, _SHARDS):
        raise _sharded(path)
    if _any(files, "params/*") or _any(files, "manifest.ocdbt"):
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
    """The kind of `path`, which must be among `kinds`."""
    if (found := policy_kind(path)) not in kinds:
        raise InputError(f"{path} holds a {found} policy, not {kinds[0]}. Leave out policy=: the path alone is enough.")
    return found


def require_weights(path: str, advice: str) -> None:
    """Refuse a checkpoint whose weights are not in one model.safetensors, as LeRobot and openpi write them."""
    files = list_files(path)
    if _WEIGHTS in files:
        return
    if _any(files, _SHARDS):
        raise _sharded(path)
    raise InputError(f"{path} has no {_WEIGHTS}. {advice}")


def _sharded(path: str) -> InputError:
    return InputError(
        f"{path} has its weights in several files, and only OpenVLA's are read so. Join them into one {_WEIGHTS} "
        "with `load_file` and `save_file` of safetensors.torch."
    )


def _openvla_kind(folder: Path, files: list[str]) -> str:
    """OFT keeps OpenVLA's config. Its extra files, or the model code that lies beside it, give it away."""
    if _any(files, "action_head*"):
        return "openvla_oft_l1"
    code = (folder / _OPENVLA_CODE).read_bytes() if (folder / _OPENVLA_CODE).is_file() else b""
    return "openvla_oft" if b"NUM_ACTIONS_CHUNK" in code or _any(files, "proprio_projector*") else "openvla"


def _openpi_kind(names: list[str]) -> str | None:
    """openpi's config does not say which model it is. Only π0 has a layer for the state."""
    if not any("paligemma_with_expert." in name for name in names):
        return None
    return "pi0" if any(name.endswith("state_proj.weight") for name in names) else "pi05"


def _any(files: list[str], pattern: str) -> bool:
    return any(fnmatch(file, pattern) for file in files)

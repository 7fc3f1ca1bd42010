"""Finding a checkpoint's files, and reading its tensors."""

import pickle
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ctxrl.backends import hub
from ctxrl.core.errors import UsageError
from ctxrl.core.files import read_json
from ctxrl.core.nets.tensors import Tensors

CHECKPOINT_FILES = ("*.json", "*.safetensors", "*.model", "*full_weights.pt", "params/_METADATA")
SHARD = re.compile(r"-\d+-of-(\d+)")
RLINF_WEIGHTS = (
    "actor/model_state_dict/full_weights.pt",
    "model_state_dict/full_weights.pt",
    "full_weights.pt",
)


def find_checkpoint(source: str) -> tuple[Path, list[Path]]:
    """The checkpoint's folder, and the files of its weights. An adapter's folder may have none."""
    if source.startswith("gs://"):
        raise _jax_format("DOWNLOADED_FOLDER")
    path = hub.locate(source, CHECKPOINT_FILES, "the checkpoint", _is_downloaded)
    if path.is_file():
        return path.parent, [path]
    for folder in (path, path / "pretrained_model"):  # LeRobot's training keeps the model one level down.
        if (files := _weights_in(folder)) or holds_adapter(folder):
            return folder, files
    if (path / "params").is_dir() or (path / "_METADATA").exists():
        raise _jax_format(str(path if (path / "params").is_dir() else path.parent))
    if (path / "manifest.json").exists():
        raise UsageError(f"{path} is a ctxrl artifact; name it without pi05:")
    raise UsageError(f"{path} holds no weights: neither model.safetensors nor {RLINF_WEIGHTS[0]}")


def holds_adapter(folder: Path) -> bool:
    return any(folder.glob("adapter_model.*"))


def _weights_in(folder: Path) -> list[Path]:
    """One whole set. A stray model_old.safetensors counts only where there is nothing else."""
    sets: dict[str, list[Path]] = {}
    for file in sorted(folder.glob("model*.safetensors")):
        sets.setdefault(SHARD.sub(r"-of-\1", file.name), []).append(file)
    usual = [files for name, files in sets.items() if re.fullmatch(r"model(-of-\d+)?\.safetensors", name)]
    usual += [[folder / name] for name in RLINF_WEIGHTS if (folder / name).is_file()]
    if len(found := usual or list(sets.values())) > 1:
        first, second = (files[0].relative_to(folder) for files in found[:2])
        raise UsageError(f"{folder} holds both {first} and {second}; remove one, or name the file to load")
    return found[0] if found else []


def _is_downloaded(folder: Path) -> bool:
    """Small files come first, so a download that was cut short lacks weights."""
    files = [*folder.rglob("model*.safetensors"), *folder.rglob(RLINF_WEIGHTS[-1])]
    return bool(files or holds_adapter(folder)) and all(
        int(shard[1]) <= len(files) for file in files if (shard := SHARD.search(file.name))
    )


def read_map(path: Path) -> dict[str, Any]:
    content = read_json(path) if path.exists() else {}
    if not isinstance(content, dict):
        raise UsageError(f"{path} does not hold a JSON object")
    return content


def read_tensors(path: Path) -> Tensors:
    """Mapped, not read: a tensor costs memory only while it is used."""
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise UsageError(f"{path} holds objects other than tensors, and is not unpickled") from error
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        with path.open("rb") as file:
            pointer = file.read(23) == b"version https://git-lfs"
        reason = "it is a Git LFS pointer; run 'git lfs pull'" if pointer else str(error).partition("\n")[0]
        raise UsageError(f"cannot read {path}: {reason}") from error
    if not isinstance(tensors, dict) or not all(isinstance(item, torch.Tensor) for item in tensors.values()):
        raise UsageError(f"{path} is not a dictionary of tensors")
    return tensors


def _jax_format(folder: str) -> UsageError:
    return UsageError(
        "this checkpoint is in openpi's JAX format. Convert it in a checkout of openpi, with the config that "
        f"trained it: uv run examples/convert_jax_model_to_pytorch.py --checkpoint_dir {folder} "
        f"--config_name pi05_libero --output_path {folder}_pytorch && cp -r {folder}/assets {folder}_pytorch/"
    )

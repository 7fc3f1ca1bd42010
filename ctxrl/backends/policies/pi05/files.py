"""Finding a checkpoint's files, and reading its tensors."""

import os
import pickle
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch

from ctxrl.core.errors import UsageError
from ctxrl.core.tensors import Tensors

CHECKPOINT_FILES = ("*.json", "*.safetensors", "*.model", "*full_weights.pt", "params/_METADATA")
RLINF_WEIGHTS = (
    "actor/model_state_dict/full_weights.pt",
    "model_state_dict/full_weights.pt",
    "full_weights.pt",
)


def locate(source: str, patterns: Sequence[str], what: str) -> Path:
    """A path that exists. From a Hub repository, only files that match `patterns` are downloaded."""
    if "://" in source:
        raise UsageError(f"cannot fetch {what} from {source}; download it, and give its path")
    if Path(source).is_absolute():
        if not Path(source).exists():
            raise UsageError(f"cannot read {what}: {source} does not exist")
        return Path(source)
    import huggingface_hub

    huggingface_hub.logging.set_verbosity_error()
    if not os.isatty(2):
        huggingface_hub.utils.disable_progress_bars()
    repository, _, revision = source.partition("@")
    try:
        folder = huggingface_hub.snapshot_download(
            repository, revision=revision or None, allow_patterns=list(patterns)
        )
    except Exception as error:  # The Hub and its HTTP client each have their own types.
        reason = str(error).strip().partition("\n")[0][:200]
        raise UsageError(f"cannot get {what} {source}, as a path or from the Hub: {reason}") from error
    return Path(str(folder))


def find_checkpoint(source: str) -> tuple[Path, list[Path]]:
    """The checkpoint's folder, and the files of its weights."""
    if source.startswith("gs://"):
        raise _jax_format("DOWNLOADED_FOLDER")
    path = locate(source, CHECKPOINT_FILES, "the checkpoint")
    if path.is_file():
        return path.parent, [path]
    for folder in (path, path / "pretrained_model"):  # LeRobot's training keeps the model one level down.
        trained = [folder / name for name in RLINF_WEIGHTS if (folder / name).is_file()]
        if files := trained[:1] or sorted(folder.glob("model*.safetensors")):
            return folder, files
    if (path / "params").is_dir() or (path / "_METADATA").exists():
        raise _jax_format(str(path if (path / "params").is_dir() else path.parent))
    if (path / "manifest.json").exists():
        raise UsageError(f"{path} is a ctxrl artifact; name it without pi05:")
    raise UsageError(f"{path} holds no weights: neither model.safetensors nor {RLINF_WEIGHTS[0]}")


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

"""Weights and optimiser state on disk, as safetensors."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from ctxrl.core.errors import UsageError
from ctxrl.core.files import atomic

Tensors = dict[str, torch.Tensor]


def save_tensors(path: Path, tensors: Mapping[str, torch.Tensor], notes: Any) -> None:
    """`notes` is anything that JSON can hold."""
    with atomic(path) as temporary:
        plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        temporary.write_bytes(safetensors.torch.save(plain, metadata={"ctxrl": json.dumps(notes)}))


def load_tensors(path: Path) -> tuple[Tensors, Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, json.loads(file.metadata()["ctxrl"])
    except (OSError, safetensors.SafetensorError, KeyError, TypeError) as error:
        raise UsageError(f"cannot read the checkpoint {path}: {error}") from error


def restore(module: torch.nn.Module, tensors: Mapping[str, torch.Tensor], source: Path) -> None:
    """Load every weight and statistic, or stop and name those that do not fit."""
    try:
        module.load_state_dict(tensors)
    except RuntimeError as error:
        raise UsageError(f"the checkpoint {source} does not fit: {' '.join(str(error).split())}") from error


def fingerprint(module: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in module.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()[:12]


class Snapshot:
    """Optimisers with their parameters, and any other tensors, in one file to resume from."""

    def __init__(
        self, path: Path, optimizers: Mapping[str, torch.optim.Optimizer], others: Mapping[str, torch.Tensor]
    ) -> None:
        self._path, self._optimizers = path, optimizers
        self._live = dict(others)
        for name, optimizer in optimizers.items():
            parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
            self._live |= {f"{name}.{number}": parameter for number, parameter in enumerate(parameters)}

    def save(self, notes: Any) -> None:
        moments = {
            f"{name}/{number}/{key}": value
            for name, optimizer in self._optimizers.items()
            for number, state in optimizer.state_dict()["state"].items()
            for key, value in state.items()
        }
        save_tensors(self._path, self._live | moments, notes)

    def load(self) -> Any | None:
        """Restore everything in place and return the notes, if a snapshot exists."""
        if not self._path.exists():
            return None
        tensors, notes = load_tensors(self._path)
        for name, tensor in self._live.items():
            if name not in tensors or tensors[name].shape != tensor.shape:
                raise UsageError(
                    f"{self._path} does not fit these settings ({name}); if it is old, see the changelog"
                )
            tensor.detach().copy_(tensors.pop(name))
        states: dict[str, dict[int, Tensors]] = {name: {} for name in self._optimizers}
        for label, value in tensors.items():
            name, number, key = label.split("/")
            states[name].setdefault(int(number), {})[key] = value
        for name, optimizer in self._optimizers.items():
            optimizer.load_state_dict(optimizer.state_dict() | {"state": states[name]})
        return notes

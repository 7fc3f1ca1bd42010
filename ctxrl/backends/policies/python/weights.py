"""A user's weights as one tensor here, so that cloning, snapshots and rewinding work as for any policy."""

import hashlib
import mmap
from pathlib import Path
from typing import Any

import torch

from ctxrl.backends.policies.python.link import Link
from ctxrl.core.errors import UsageError
from ctxrl.core.nets.tensors import load_tensors, save_tensors

SAMPLED = 4096


class SharedWeights:
    """They and their gradients lie in memory that both processes map."""

    def __init__(self, link: Link) -> None:
        self._link = link
        link.call("share_weights", descriptor=link.shared_memory)
        values, self._gradients = torch.frombuffer(
            mmap.mmap(link.shared_memory, 0), dtype=torch.float32
        ).chunk(2)
        self.flat = torch.nn.Parameter(values)
        self._first = self._handed_over = self._sample()

    def digest(self) -> str:
        """Empty while they are those that the policy came with."""
        return "" if (sample := self._sample()) == self._first else sample

    def hand_over(self) -> None:
        if (sample := self._sample()) != self._handed_over:
            self._link.call("take_weights")
            self._handed_over = sample

    def loss(self, **batch: Any) -> torch.Tensor:
        self.hand_over()
        value = self._link.call("cloning_loss", **batch)
        linear = self.flat @ self._gradients.clone()  # It has those gradients.
        return linear - linear.detach() + value

    def save(self, path: Path) -> None:
        save_tensors(path, {"weights": self.flat}, None)

    def load(self, path: Path) -> None:
        saved = load_tensors(path)[0]["weights"]
        if saved.shape != self.flat.shape:
            raise UsageError(
                f"{path} holds {len(saved):,} weights, but {self._link.name} has {len(self.flat):,}"
            )
        self.flat.detach().copy_(saved)

    def _sample(self) -> str:
        """Training moves nearly every weight, and millions take long to hash."""
        values = self.flat.detach()
        return hashlib.sha256(values[:: len(values) // SAMPLED + 1].numpy().tobytes()).hexdigest()[:12]

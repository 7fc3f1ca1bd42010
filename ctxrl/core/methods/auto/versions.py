"""The policies that `auto` may hand on: as it played its latest round, and as it played its best."""

from typing import Any

import torch

from ctxrl.core.finetune.adapted import Adapted
from ctxrl.core.finetune.learner import Learner
from ctxrl.core.methods.auto.self_imitation import SelfImitation

NAMES = ("latest", "peak")


class Versions:
    """A version is the learner's small network, and the number of the cloning that lay under it."""

    def __init__(self, learner: Learner[Any], imitation: SelfImitation) -> None:
        policy = learner.policy(exploring=False)
        assert isinstance(policy, Adapted)
        self._imitation, self._weights = imitation, dict(policy.network.named_parameters())
        self.tensors = {f"{name}.cloning": torch.tensor(-1) for name in NAMES}  # For the run's snapshot.
        for name in NAMES:
            self.tensors |= {f"{name}.{key}": each.detach().clone() for key, each in self._weights.items()}

    def keep(self, name: str) -> None:
        self.tensors[f"{name}.cloning"].fill_(self._imitation.generation)
        for key, weight in self._weights.items():
            self.tensors[f"{name}.{key}"].copy_(weight.detach())

    def restore(self, name: str) -> None:
        self._imitation.rewind(int(self.tensors[f"{name}.cloning"]))
        for key, weight in self._weights.items():
            weight.detach().copy_(self.tensors[f"{name}.{key}"])

    def clonings(self) -> list[int]:
        return [int(self.tensors[f"{name}.cloning"]) for name in NAMES]

"""What finetuning asks of a learner, and what it gives one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from ctxrl.core.episode import Episode
from ctxrl.core.protocols import Policy, Task, View
from ctxrl.core.rewards.outcome import Reward
from ctxrl.core.settings import FinetuneSettings
from ctxrl.core.vision import Encoder


class Learner(Protocol):
    optimizers: dict[str, torch.optim.Optimizer]
    statistics: dict[str, torch.Tensor]  # What a snapshot needs besides the optimisers' parameters.

    def prompt(self, task: Task, rng: np.random.Generator) -> str: ...

    def policy(self, exploring: bool) -> Policy: ...

    def remember(self, episode: Episode, own: bool, pending: bool = True) -> None:
        """`own` means that this learner played it, and `pending` that it has not been learned from yet."""

    def base_changed(self) -> None:
        """Cloning has given the base policy new weights."""

    def learn(self, generator: torch.Generator) -> dict[str, Any]:
        """Returns what is worth logging with the round."""


@dataclass(frozen=True)
class Start:
    """Where a learner begins."""

    base: Policy
    reward: Reward
    samples: Sequence[Episode]  # They give the normalisation.
    tasks: Sequence[Task]
    pools: Mapping[str, Sequence[str]]
    view: View
    encoder: Encoder | None
    settings: FinetuneSettings
    device: torch.device

"""What finetuning asks of a learner."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from ctxrl.core.episode import Episode
from ctxrl.core.finetune.adapted import Adapted
from ctxrl.core.finetune.context import Context
from ctxrl.core.finetune.reward import Reward
from ctxrl.core.protocols import Policy, Task


class Learner[Settings](ABC):
    policy_type: ClassVar[type[Adapted[Any]] | None] = (
        None  # What it saves, if it adds a network to the base.
    )

    def __init__(self, context: Context[Settings], reward: Reward) -> None:
        self.context, self.settings, self.reward = context, context.settings, reward
        # A snapshot holds the optimisers with their parameters, and the statistics.
        self.optimizers: dict[str, torch.optim.Optimizer] = {}
        self.statistics: dict[str, torch.Tensor] = {}

    @classmethod  # noqa: B027
    def check(cls, policy: Policy, prior: Sequence[Episode]) -> None:
        """Before any episode is played, raise UsageError if it cannot learn from these."""

    def prompt(self, task: Task, rng: np.random.Generator) -> str:
        return task.instruction

    @abstractmethod
    def policy(self, exploring: bool) -> Policy: ...

    def remember(self, episode: Episode, own: bool, pending: bool = True) -> None:
        """`own` means that this learner played it, and `pending` that it has not been learned from yet."""
        self.reward.add_episode(episode, own)

    def base_changed(self) -> None:  # noqa: B027
        """Cloning has given the base policy new weights."""

    def learn(self, generator: torch.Generator) -> dict[str, Any]:
        """Called after each round. Returns what is worth logging with it."""
        return {}

"""The outcome-only reward, on which every other builds."""

from typing import Any, Self

import torch

from ctxrl.core.episode import Episode
from ctxrl.core.finetune.context import Context


class Reward:
    """A bonus on top of the outcome, which is −1 for each decision and 0 for the one that succeeds.

    No bonus exceeds 1, or stalling would pay more than finishing. This one is always zero.
    """

    def __init__(self) -> None:
        self.optimizers: dict[str, torch.optim.Optimizer] = {}
        self.statistics: dict[str, torch.Tensor] = {}  # What a snapshot needs besides their parameters.

    @classmethod
    def create(cls, context: Context[Any]) -> Self:
        return cls()

    @property
    def updates(self) -> int:
        """How often it has learned."""
        return 0

    def add_episode(self, episode: Episode, own: bool = False) -> torch.Tensor:
        """Take in a finished episode. Returns what `bonus` needs, a row for each observation.

        `own` means that the learner played it, and not the base policy or a demonstrator.
        """
        return torch.empty(len(episode.obs_steps), 0)

    def learn(self, new_episodes: int, generator: torch.Generator) -> None:
        pass

    def bonus(self, rows: torch.Tensor) -> torch.Tensor:
        """Called whenever rows are sampled, so that no bonus is ever stale."""
        return torch.zeros(len(rows))

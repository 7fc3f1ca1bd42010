"""The reward protocol, and the outcome-only reward that adds nothing to it."""

from typing import Protocol

import torch

from ctxrl.core.episode import Episode


class Reward(Protocol):
    """A bonus on top of the outcome, which is −1 for each decision and 0 for the one that succeeds."""

    optimizers: dict[str, torch.optim.Optimizer]
    statistics: dict[str, torch.Tensor]  # What a snapshot needs besides the optimisers' parameters.

    def file(self, episode: Episode) -> torch.Tensor:
        """Take in a finished episode. Returns what `bonus` needs, a row for each observation."""

    def learn(self, new_episodes: int, generator: torch.Generator) -> None: ...

    def bonus(self, rows: torch.Tensor) -> torch.Tensor:
        """Called whenever rows are sampled, so that no bonus is ever stale."""


class OutcomeReward:
    def __init__(self) -> None:
        self.optimizers: dict[str, torch.optim.Optimizer] = {}
        self.statistics: dict[str, torch.Tensor] = {}

    def file(self, episode: Episode) -> torch.Tensor:
        return torch.empty(len(episode.obs_steps), 0)

    def learn(self, new_episodes: int, generator: torch.Generator) -> None:
        pass

    def bonus(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.zeros(len(rows))

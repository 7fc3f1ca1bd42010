"""Observations as the normalised vectors that small networks read."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import nn

from ctxrl.core.episode import Episode
from ctxrl.core.errors import UsageError
from ctxrl.core.protocols import Arrays, is_image

SMALLEST_SPREAD = 0.03  # An object that never moved must not have its jitter magnified.
LIMIT = 5.0  # Nor may it swamp the network when it does move.


def state_sizes(obs: Arrays) -> dict[str, int]:
    """The width of each low-dimensional key in a batch."""
    return {key: obs[key].shape[1] for key in sorted(obs) if not is_image(key)}


def state_vectors(obs: Arrays, sizes: dict[str, int]) -> np.ndarray:
    """[batch, sum of sizes]"""
    found = state_sizes(obs)
    if any(found.get(key) != size for key, size in sizes.items()):
        raise UsageError(f"the network was trained on observations {sizes}, but these are {found}")
    return np.concatenate([obs[key] for key in sizes], axis=1, dtype=np.float32)


class Normaliser(nn.Module):
    """Z-scores. The statistics are buffers, so they travel with the weights."""

    mean: torch.Tensor
    spread: torch.Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("spread", torch.ones(size))

    def fit(self, rows: np.ndarray) -> None:
        self.mean.copy_(torch.as_tensor(rows.mean(axis=0, dtype=np.float64)))
        self.spread.copy_(torch.as_tensor(rows.std(axis=0, dtype=np.float64)).clamp(min=SMALLEST_SPREAD))

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return ((values - self.mean) / self.spread).clamp(-LIMIT, LIMIT)

    def invert(self, scores: torch.Tensor) -> torch.Tensor:
        return scores * self.spread + self.mean


class Situation(nn.Module):
    """The normalised state, and which of several instructions is being followed."""

    def __init__(self, sizes: dict[str, int], instructions: Sequence[str]) -> None:
        super().__init__()
        self.sizes, self.instructions = sizes, list(instructions)
        self.normaliser = Normaliser(sum(sizes.values()))
        self._choices = self.instructions if len(self.instructions) > 1 else []
        self.size = sum(sizes.values()) + len(self._choices)

    @classmethod
    def fitted(cls, episodes: Sequence[Episode], instructions: Sequence[str] = ()) -> Self:
        known = {*instructions, *(episode.summary.original_prompt for episode in episodes)}
        situation = cls(state_sizes(episodes[0].obs), sorted(known))
        states = [state_vectors(episode.obs, situation.sizes) for episode in episodes]
        situation.normaliser.fit(np.concatenate(states))
        return situation

    def of(self, episode: Episode) -> torch.Tensor:
        return self(episode.obs, [episode.summary.original_prompt] * len(episode.obs_steps))

    def forward(self, obs: Arrays, instructions: Sequence[str]) -> torch.Tensor:
        state = self.normaliser(torch.from_numpy(state_vectors(obs, self.sizes)))
        which = np.array(instructions, str)[:, None] == np.array(self._choices, str)
        return torch.cat([state, torch.from_numpy(which).float()], dim=1)

    def describe(self) -> dict[str, object]:
        """The constructor's arguments."""
        return {"sizes": self.sizes, "instructions": self.instructions}


def mlp(*sizes: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes[:-1]):
        layers += [nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(sizes[-2], sizes[-1]))

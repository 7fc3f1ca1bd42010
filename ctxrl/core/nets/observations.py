"""Observations as the normalised vectors that small networks read."""

import functools
import logging
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from ctxrl.core.episode import Episode
from ctxrl.core.errors import UsageError, unknown
from ctxrl.core.nets.vision import Encoders, encoded, is_proprioception
from ctxrl.core.protocols import Arrays, Encoder, is_image

log = logging.getLogger(__name__)

NO_PROPRIOCEPTION = "none"
SMALLEST_SPREAD = 0.03  # An object that never moved must not have its jitter magnified.
LIMIT = 5.0  # Nor may it swamp the network when it does move.
COMPONENTS = 32  # Of each camera's features.
MOST_FITTED_FRAMES = 4096


def state_sizes(episode: Episode, encoder: Encoder | None) -> dict[str, int]:
    """The width of each key that a new network reads: the whole state, or cameras and proprioception."""
    sizes = _widths(episode.obs, encoder)
    if not encoder:
        return sizes
    declared = episode.summary.proprioception_keys
    if missing := sorted({*declared} - {*sizes, NO_PROPRIOCEPTION}):
        raise unknown("--proprioception key", missing[0], sizes)
    kept = {key: size for key, size in sizes.items() if is_image(key) or is_proprioception(key, declared)}
    if not declared and (left_out := tuple(key for key in sizes if key not in kept)):
        _say_left_out(left_out)
    return kept


@functools.cache
def _say_left_out(keys: tuple[str, ...]) -> None:
    log.info("reading the cameras, and not %s; --proprioception names what the robot senses", ", ".join(keys))


def _widths(obs: Arrays, encoder: Encoder | None) -> dict[str, int]:
    first = encoded({key: obs[key][:1] for key in sorted(obs)}, encoder)
    if not first:
        raise UsageError(
            "these observations hold nothing but frames; give --obs pixels and an --image-encoder"
        )
    return {key: values.shape[1] for key, values in first.items()}


def state_parts(obs: Arrays, sizes: dict[str, int], encoder: Encoder | None) -> Arrays:
    """[batch, size] under each key of `sizes`, in its order."""
    parts = encoded({key: obs[key] for key in sizes if key in obs}, encoder)
    if {key: values.shape[1] for key, values in parts.items()} != sizes:
        found = _widths(obs, encoder)
        raise UsageError(f"the network was trained on observations {sizes}, but these are {found}")
    return parts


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


class Components(nn.Module):
    """Principal components. An encoder's thousands of features would drown the robot's few, and be slow."""

    axes: torch.Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("axes", torch.zeros(size, COMPONENTS))

    def fit(self, rows: np.ndarray) -> None:
        some = torch.from_numpy(rows[:: 1 + len(rows) // MOST_FITTED_FRAMES]).float()
        axes = torch.pca_lowrank(some, min(2 * COMPONENTS, *some.shape))[2][:, :COMPONENTS]
        self.axes[:, : axes.shape[1]] = axes

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return features @ self.axes


class ObservationEncoder(nn.Module):
    """The normalised observation, and which of several instructions is being followed."""

    def __init__(self, sizes: dict[str, int], instructions: Sequence[str], encoder: Encoder | None) -> None:
        super().__init__()
        self.sizes, self.instructions, self.encoder = sizes, list(instructions), encoder
        self._cameras = [key for key in sizes if is_image(key)]
        self.components = nn.ModuleList(Components(sizes[key]) for key in self._cameras)
        self.normaliser = Normaliser(sum(COMPONENTS if is_image(key) else sizes[key] for key in sizes))
        self._choices = self.instructions if len(self.instructions) > 1 else []
        self.size = len(self.normaliser.mean) + len(self._choices)

    @classmethod
    def fitted(cls, episodes: Sequence[Episode], encoder: Encoder | None) -> Self:
        instructions = sorted({episode.summary.original_prompt for episode in episodes})
        obs_encoder = cls(state_sizes(episodes[-1], encoder), instructions, encoder)
        parts = [state_parts(episode.obs, obs_encoder.sizes, encoder) for episode in episodes]
        for key, components in zip(obs_encoder._cameras, obs_encoder.components, strict=True):
            components.fit(np.concatenate([part[key] for part in parts]))  # type: ignore[operator]
        obs_encoder.normaliser.fit(torch.cat([obs_encoder._reduced(part) for part in parts]).numpy())
        return obs_encoder

    @classmethod
    def described(cls, notes: dict[str, Any], encoders: Encoders) -> Self:
        name = notes.get("encoder")
        return cls(notes["sizes"], notes["instructions"], encoders(name) if name else None)

    def describe(self) -> dict[str, Any]:
        name = self.encoder.name if self.encoder else None
        return {"sizes": self.sizes, "instructions": self.instructions, "encoder": name}

    def of(self, episode: Episode) -> torch.Tensor:
        return self(episode.obs, [episode.summary.original_prompt] * len(episode.obs_steps))

    def forward(self, obs: Arrays, instructions: Sequence[str]) -> torch.Tensor:
        state = self.normaliser(self._reduced(state_parts(obs, self.sizes, self.encoder)))
        which = np.array(instructions, str)[:, None] == np.array(self._choices, str)
        return torch.cat([state, torch.from_numpy(which).float()], dim=1)

    def _reduced(self, parts: Arrays) -> torch.Tensor:
        tensors = {key: torch.tensor(values, dtype=torch.float32) for key, values in parts.items()}
        for key, components in zip(self._cameras, self.components, strict=True):
            tensors[key] = components(tensors[key])
        return torch.cat(list(tensors.values()), dim=1)


def mlp(*sizes: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes[:-1]):
        layers += [nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(sizes[-2], sizes[-1]))

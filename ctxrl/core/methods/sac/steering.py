"""Steering a frozen flow or diffusion policy through its starting noise.

Noise [rows, columns] is its mean row plus what is left over. An actor chooses the mean row, and the rest
stays Gaussian. The actor starts as the mean row's own distribution, so untrained steering is the base policy.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from ctxrl.core.episode import Episode
from ctxrl.core.finetune.adapted import Adapted
from ctxrl.core.methods.sac.updates import Actor, Adapter
from ctxrl.core.nets.flow import draw_noise
from ctxrl.core.nets.observations import SMALLEST_SPREAD, ObservationEncoder
from ctxrl.core.protocols import Arrays, NoisePolicy

PROBED_OBSERVATIONS, PROBES_OF_EACH = 16, 8


class Steering(Adapter):
    family = "steering"

    def __init__(
        self, obs_encoder: ObservationEncoder, noise_shape: Sequence[int], bound: float, **shape: int
    ) -> None:
        super().__init__(obs_encoder, noise_shape=noise_shape, bound=bound, **shape)
        self.noise_shape, self.bound, self.state_size = tuple(noise_shape), bound, obs_encoder.size
        rows, columns = noise_shape
        self._spread = 1 / math.sqrt(rows)  # Of the mean of that many standard normals.
        self.actor = Actor(
            obs_encoder.size, columns, first_log_deviation=math.log(self._spread / bound), **shape
        )

    def forward(self, features: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        """The actor's action. Its randomness is the mean row of the Gaussian `noise` that it replaces."""
        return self.actor(features, noise.mean(dim=1) / self._spread)[0]

    def steered(self, noise: np.ndarray, action: np.ndarray) -> np.ndarray:
        return noise - noise.mean(axis=1, keepdims=True) + self.bound * action[:, None]

    def action_of(self, noise: np.ndarray) -> np.ndarray:
        """The action that `steered` noise came from."""
        return noise.mean(axis=1) / self.bound


class SteeredPolicy(Adapted[Steering]):
    base: NoisePolicy
    network_type = Steering

    @property
    def noise_shape(self) -> tuple[int, ...]:
        return self.network.noise_shape

    def act(self, obs: Arrays, prompts: Sequence[str], rngs: Sequence[np.random.Generator]) -> Arrays:
        return self._decide(obs, prompts, draw_noise(rngs, self.noise_shape))

    def decode(self, obs: Arrays, prompts: Sequence[str], noise: np.ndarray) -> np.ndarray:
        return self._decide(obs, prompts, noise)["actions"]

    def _decide(self, obs: Arrays, prompts: Sequence[str], noise: np.ndarray) -> Arrays:
        steering = self.consult(self.network, obs, prompts, noise)
        actions = self.base.decode(obs, prompts, self.network.steered(noise, steering))
        return {"actions": actions, "noise": noise, "steering": steering}


def noise_response(policy: NoisePolicy, episodes: Sequence[Episode], rng: np.random.Generator) -> float:
    """How far new noise moves a chunk's mean action, as a share of how far the actions range."""
    moves = []
    for number in rng.integers(len(episodes), size=PROBED_OBSERVATIONS):
        episode = episodes[number]
        rows = np.full(PROBES_OF_EACH, rng.integers(len(episode.obs_steps)))
        noise = rng.standard_normal((PROBES_OF_EACH, *policy.noise_shape), np.float32)
        obs = {key: values[rows] for key, values in episode.obs.items()}
        chunks = policy.decode(obs, [episode.summary.original_prompt] * PROBES_OF_EACH, noise)
        moves.append(chunks.mean(axis=1).std(axis=0, ddof=1))
    spread = np.concatenate([episode.actions for episode in episodes]).std(axis=0)
    return float((np.mean(moves, axis=0) / spread.clip(min=SMALLEST_SPREAD)).mean())

"""Flow matching. Time runs from 1 (noise) to 0 (actions), and the velocity is noise − actions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
import torch

from ctxrl.core.nets.tensors import Tensors
from ctxrl.core.protocols import Arrays, Policy

Velocity = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # Of x [batch, ...] and time [batch].

TRANSITION = ("sde_step", "sde_from", "sde_to")


@runtime_checkable
class StochasticPolicy(Policy, Protocol):
    """A flow policy whose decisions have a likelihood, and which has a value head."""

    update_rows: int  # Decisions that fit in memory at once, with their gradients.
    cloning_rate: float

    def explore(
        self, obs: Arrays, prompts: Sequence[str], rngs: Sequence[np.random.Generator], noise_level: float
    ) -> Arrays:
        """Like `act`, with one denoising step stochastic. Adds `TRANSITION`, `log_prob` and `value`."""

    def log_probs(
        self, obs: Arrays, prompt_sets: Sequence[Sequence[str]], decisions: Arrays, noise_level: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """With gradients: the stored transitions' log-probabilities under each list of prompts
        [sets, batch], and the value under the first [batch]."""

    def trainable_parameters(self) -> list[torch.nn.Parameter]:
        """Those that shape the actions."""

    def value_parameters(self) -> list[torch.nn.Parameter]: ...


def times(step: torch.Tensor, steps: int) -> torch.Tensor:
    """The time at which each numbered step starts."""
    return (steps - step).float() / steps


def integrate(velocity: Velocity, noise: torch.Tensor, steps: int) -> torch.Tensor:
    """Euler steps x′ = x − Δ·v."""
    x = noise
    for step in range(steps):
        x = x - velocity(x, times(torch.full((len(x),), step, device=x.device), steps)) / steps
    return x


def draw_noise(rngs: Sequence[np.random.Generator], shape: tuple[int, ...]) -> np.ndarray:
    return np.stack([rng.standard_normal(shape, np.float32) for rng in rngs])


@dataclass(frozen=True)
class Sde:
    """The sampler for PPO: Euler steps, of which one in each row is a Gaussian step with the same marginals.

    No branch depends on a tensor's values, so a CUDA graph can replay it.
    """

    steps: int
    noise_level: float
    scored: tuple[int, int]  # The rows and columns of a chunk that reach the robot.

    def draw(self, rngs: Sequence[np.random.Generator], shape: tuple[int, ...]) -> Arrays:
        """All the randomness of `sample`, under its arguments' names. `noise` is the one `act` would draw."""
        return {
            "noise": draw_noise(rngs, shape),
            "step": np.array([rng.integers(self.steps) for rng in rngs]),
            "kick": draw_noise(rngs, shape),
        }

    def sample(
        self, velocity: Velocity, noise: torch.Tensor, step: torch.Tensor, kick: torch.Tensor
    ) -> tuple[torch.Tensor, Tensors]:
        """The final x [batch, horizon, action], and the stochastic `TRANSITION` with its `log_prob`."""
        x, start, its_velocity = noise, noise, noise
        for number in range(self.steps):
            now = torch.full_like(step, number)
            v = velocity(x, times(now, self.steps))
            mean, deviation = self.gaussian(x, v, now)
            chosen = (step == now)[:, None, None]
            start, its_velocity = torch.where(chosen, x, start), torch.where(chosen, v, its_velocity)
            x = torch.where(chosen, mean + deviation * kick, x - v / self.steps)
        mean, deviation = self.gaussian(start, its_velocity, step)
        end = mean + deviation * kick
        log_prob = self._log_density(end, mean, deviation)
        return x, {"sde_step": step, "sde_from": start, "sde_to": end, "log_prob": log_prob}

    def log_prob(self, velocity: Velocity, transition: Tensors) -> torch.Tensor:
        """[batch], from one pass of the network."""
        step, start, end = (transition[key] for key in TRANSITION)
        return self._log_density(end, *self.gaussian(start, velocity(start, times(step, self.steps)), step))

    def gaussian(
        self, x: torch.Tensor, v: torch.Tensor, step: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The mean and deviation of x′."""
        t, delta = times(step, self.steps)[:, None, None], 1 / self.steps
        sigma = self.noise_level * (t / (1 - t).clamp(min=delta)).sqrt()  # a·√(t/(1−t)), guarded at t = 1
        mean = x - delta * (v + sigma**2 / (2 * t) * (x + (1 - t) * v))
        return mean, sigma * math.sqrt(delta)

    def _log_density(self, end: torch.Tensor, mean: torch.Tensor, deviation: torch.Tensor) -> torch.Tensor:
        each = -0.5 * ((end - mean) / deviation).square() - deviation.log() - 0.5 * math.log(2 * math.pi)
        return each[:, : self.scored[0], : self.scored[1]].sum(dim=(1, 2))


def matching_loss(velocity: Velocity, actions: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """`actions` is [batch, horizon, action]. The generator is on the CPU, so every device draws alike."""
    noise = torch.randn(actions.shape, generator=generator).to(actions.device)
    # Beta(1.5, 1), as in Pi0: the noisy end is where the observation has to be read.
    time = torch.rand(len(actions), generator=generator).pow(1 / 1.5).to(actions.device)
    x = torch.lerp(actions, noise, time[:, None, None])
    return (velocity(x, time) - (noise - actions)).square().mean()

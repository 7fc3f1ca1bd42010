"""Flow matching. Time runs from 1 (noise) to 0 (actions), and the velocity is noise − actions."""

from collections.abc import Callable

import torch

Velocity = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # Of x [batch, ...] and time [batch].


def integrate(velocity: Velocity, noise: torch.Tensor, steps: int) -> torch.Tensor:
    """Euler steps x′ = x − Δ·v."""
    x = noise
    for step in range(steps):
        x = x - velocity(x, torch.full((len(x),), 1 - step / steps, device=x.device)) / steps
    return x


def matching_loss(velocity: Velocity, actions: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """`actions` is [batch, horizon, action]. The generator is on the CPU, so every device draws alike."""
    noise = torch.randn(actions.shape, generator=generator).to(actions.device)
    # Beta(1.5, 1), as in Pi0: the noisy end is where the observation has to be read.
    time = torch.rand(len(actions), generator=generator).pow(1 / 1.5).to(actions.device)
    x = torch.lerp(actions, noise, time[:, None, None])
    return (velocity(x, time) - (noise - actions)).square().mean()

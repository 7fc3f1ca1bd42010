"""Soft actor-critic over actions in [−1, 1], with an ensemble of critics."""

import copy
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from ctxrl.core.features import mlp

WIDTH = 128
CRITICS = 2
CRITIC_RATE = 1e-3
ACTOR_RATE = 3e-4
TARGET_RATE = 0.01
FIRST_LOG_DEVIATION = -1.0
FIRST_TEMPERATURE = 0.05
RESTRAINT = 0.5  # Weight of ‖action‖². Without it the actor chases a young critic's noise to its bounds.


@dataclass(frozen=True)
class Transitions:
    state: torch.Tensor
    action: torch.Tensor
    reward: torch.Tensor
    next_state: torch.Tensor
    continues: torch.Tensor  # 0 after a success. A time limit is no fact about the state, so it bootstraps.


class Actor(nn.Module):
    """A tanh-squashed Gaussian whose mean starts at zero."""

    def __init__(self, state_size: int, action_size: int) -> None:
        super().__init__()
        self.action_size = action_size
        self.body = mlp(state_size, WIDTH, WIDTH, 2 * action_size)
        for parameter in self.body[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, state: torch.Tensor, noise: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The action for standard normal `noise`, and its log-density."""
        mean, log_deviation = self.body(state).chunk(2, dim=-1)
        log_deviation = (log_deviation + FIRST_LOG_DEVIATION).clamp(-5, 1)
        raw = mean + log_deviation.exp() * noise
        gaussian = -0.5 * noise.square() - log_deviation - 0.5 * math.log(2 * math.pi)
        squashing = 2 * (math.log(2) - raw - F.softplus(-2 * raw))  # log(1 − tanh²), without cancellation
        return raw.tanh(), (gaussian - squashing).sum(dim=-1)


class Critics(nn.Module):
    """LayerNorm MLPs, evaluated together as batched products."""

    def __init__(self, input_size: int) -> None:
        super().__init__()
        shapes = [(input_size, WIDTH), (WIDTH, WIDTH), (WIDTH, 1)]
        self.weights = nn.ParameterList(
            torch.empty(CRITICS, *shape).uniform_(-1, 1) / math.sqrt(shape[0]) for shape in shapes
        )
        self.biases = nn.ParameterList(torch.zeros(CRITICS, 1, outputs) for _, outputs in shapes)

    def forward(self, state: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
        """[critics, batch]"""
        x = torch.cat([state, action], dim=-1).expand(CRITICS, -1, -1)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = torch.baddbmm(bias, F.layer_norm(x, (WIDTH,)).relu() if layer else x, weight)
        return x.squeeze(-1)


class Sac:
    def __init__(self, actor: Actor, state_size: int, discount: float) -> None:
        self.actor, self._discount = actor, discount
        self.critics = Critics(state_size + actor.action_size)
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self._log_temperature = nn.Parameter(torch.tensor(math.log(FIRST_TEMPERATURE)))
        self._actor_parameters = [*actor.parameters(), self._log_temperature]
        self.optimizers: dict[str, torch.optim.Optimizer] = {
            "critics": torch.optim.Adam(self.critics.parameters(), CRITIC_RATE, fused=True),
            "actor": torch.optim.Adam(self._actor_parameters, ACTOR_RATE, fused=True),
        }

    def update_critics(self, batch: Transitions, generator: torch.Generator) -> None:
        target = self.target(batch, generator)
        self.optimizers["critics"].zero_grad()
        (self.critics(batch.state, batch.action) - target).square().mean().backward()
        self.optimizers["critics"].step()
        for slow, fast in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
            slow.lerp_(fast.detach(), TARGET_RATE)

    @torch.no_grad()
    def target(self, batch: Transitions, generator: torch.Generator) -> torch.Tensor:
        """r + γ·min Q′. Entropy is left out: it would be one more reward for not finishing."""
        next_action, _ = self.actor(batch.next_state, torch.randn(batch.action.shape, generator=generator))
        next_value = self.targets(batch.next_state, next_action).amin(dim=0)
        return batch.reward + self._discount * batch.continues * next_value

    def update_actor(self, batch: Transitions, generator: torch.Generator) -> None:
        action, log_density = self.actor(batch.state, torch.randn(batch.action.shape, generator=generator))
        value = self.critics(batch.state, action).mean(dim=0)
        actor_loss = (self._log_temperature.detach().exp() * log_density - value).mean()
        actor_loss += RESTRAINT * action.square().sum(dim=-1).mean()
        entropy_surplus = self.actor.action_size / 2 - log_density.detach().mean()
        self.optimizers["actor"].zero_grad()
        (actor_loss + self._log_temperature * entropy_surplus).backward(inputs=self._actor_parameters)
        self.optimizers["actor"].step()

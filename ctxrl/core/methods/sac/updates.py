"""Soft actor-critic over actions in [−1, 1], with an ensemble of critics."""

import copy
import math
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from ctxrl.core.methods.sac.settings import SacSettings
from ctxrl.core.nets.compiling import Trainer
from ctxrl.core.nets.observations import mlp
from ctxrl.core.nets.saved import Saved

FIRST_TEMPERATURE = 0.05


class Transitions(NamedTuple):
    state: torch.Tensor
    action: torch.Tensor
    reward: torch.Tensor
    next_state: torch.Tensor
    continues: torch.Tensor  # 0 after a success. A time limit is no fact about the state, so it bootstraps.


class Actor(nn.Module):
    """A tanh-squashed Gaussian whose mean starts at zero."""

    def __init__(
        self,
        state_size: int,
        action_size: int,
        width: int = 128,
        depth: int = 2,
        first_log_deviation: float = -1,
    ) -> None:
        super().__init__()
        self.action_size, self._first_log_deviation = action_size, first_log_deviation
        self.body = mlp(state_size, *[width] * depth, 2 * action_size)
        for parameter in self.body[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, state: torch.Tensor, noise: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The action for standard normal `noise`, and its log-density."""
        mean, log_deviation = self.body(state).chunk(2, dim=-1)
        log_deviation = (log_deviation + self._first_log_deviation).clamp(-5, 1)
        raw = mean + log_deviation.exp() * noise
        gaussian = -0.5 * noise.square() - log_deviation - 0.5 * math.log(2 * math.pi)
        squashing = 2 * (math.log(2) - raw - F.softplus(-2 * raw))  # log(1 − tanh²), without cancellation
        return raw.tanh(), (gaussian - squashing).sum(dim=-1)


class Adapter(Saved):
    """A network that SAC trains, on top of a base policy."""

    actor: Actor
    state_size: int


class Critics(nn.Module):
    """LayerNorm MLPs, evaluated together as batched products."""

    def __init__(self, input_size: int, settings: SacSettings) -> None:
        super().__init__()
        count, shapes = (
            settings.critics,
            list(pairwise([input_size, *[settings.sac_width] * settings.sac_depth, 1])),
        )
        self.weights = nn.ParameterList(
            torch.empty(count, *shape).uniform_(-1, 1) / math.sqrt(shape[0]) for shape in shapes
        )
        self.biases = nn.ParameterList(torch.zeros(count, 1, outputs) for _, outputs in shapes)

    def forward(
        self, state: torch.Tensor, action: torch.Tensor, members: torch.Tensor | slice = slice(None)
    ) -> torch.Tensor:
        """[members, batch]"""
        (weight, bias), *layers = (
            (weight[members], bias[members]) for weight, bias in zip(self.weights, self.biases, strict=True)
        )
        # Apart, so that a gradient for the action need not pay for the state's far wider share.
        split = state.shape[-1]
        x = torch.baddbmm(bias, state.expand(len(bias), -1, -1), weight[:, :split])
        x = torch.baddbmm(x, action.expand(len(bias), -1, -1), weight[:, split:])
        for weight, bias in layers:
            x = torch.baddbmm(bias, F.layer_norm(x, x.shape[-1:]).relu(), weight)
        return x.squeeze(-1)


class QLearning:
    """Critics of (state, action), and the slow copies that their targets come from."""

    def __init__(self, input_size: int, settings: SacSettings, device: torch.device, compiled: bool) -> None:
        self._settings = settings
        self.critics = Critics(input_size, settings).to(device)
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.trainer = Trainer(
            self._loss, self.critics.parameters(), settings.critic_rate, compiled, self._follow
        )

    def update(self, batch: Transitions, next_action: torch.Tensor, generator: torch.Generator) -> None:
        pair = torch.randperm(self._settings.critics, generator=generator)[:2]
        self.trainer.step(*batch, next_action, pair)

    def target(self, batch: Transitions, next_action: torch.Tensor, pair: torch.Tensor) -> torch.Tensor:
        """r + γ·min Q′, over two of the critics. Entropy is left out: it would reward not finishing."""
        next_value = self.targets(batch.next_state, next_action, pair).amin(dim=0)
        return batch.reward + self._settings.discount * batch.continues * next_value

    def _loss(self, *tensors: torch.Tensor) -> torch.Tensor:
        batch = Transitions(*tensors[:-2])
        return (self.critics(batch.state, batch.action) - self.target(batch, *tensors[-2:])).square().mean()

    @torch.no_grad()
    def _follow(self) -> None:
        slow, fast = list(self.targets.parameters()), list(self.critics.parameters())
        torch._foreach_lerp_(slow, fast, self._settings.target_rate)  # type: ignore[arg-type]


class Sac:
    def __init__(
        self, actor: Actor, state_size: int, settings: SacSettings, device: torch.device, compiled: bool
    ) -> None:
        """Trains its own copy of `actor`, on `device`."""
        self.actor, self._restraint, self._device = (
            copy.deepcopy(actor).to(device),
            settings.restraint or 0,
            device,
        )
        self.q = QLearning(state_size + actor.action_size, settings, device, compiled)
        self._log_temperature = nn.Parameter(torch.tensor(math.log(FIRST_TEMPERATURE), device=device))
        parameters = [*self.actor.parameters(), self._log_temperature]
        self._trainer = Trainer(self._actor_loss, parameters, settings.actor_rate, compiled)
        self.optimizers = {"critics": self.q.trainer.optimizer, "actor": self._trainer.optimizer}

    def parameters(self) -> list[torch.nn.Parameter]:
        networks = (self.actor, self.q.critics, self.q.targets)
        return [self._log_temperature, *(each for network in networks for each in network.parameters())]

    @torch.no_grad()
    def sample(self, state: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        return self.actor(state, self._noise(state, generator))[0]

    def update_critics(self, batch: Transitions, generator: torch.Generator) -> None:
        self.q.update(batch, self.sample(batch.next_state, generator), generator)

    def update_actor(self, state: torch.Tensor, generator: torch.Generator) -> None:
        self._trainer.step(state, self._noise(state, generator))

    def _actor_loss(self, state: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        action, log_density = self.actor(state, noise)
        frozen = {name: weight.detach() for name, weight in self.q.critics.named_parameters()}
        value = torch.func.functional_call(self.q.critics, frozen, (state, action)).mean(dim=0)
        loss = (self._log_temperature.detach().exp() * log_density - value).mean()
        # Without restraint the actor chases a young critic's noise to its bounds.
        loss = loss + self._restraint * action.square().sum(dim=-1).mean()
        entropy_surplus = self.actor.action_size / 2 - log_density.detach().mean()
        return loss + self._log_temperature * entropy_surplus

    def _noise(self, state: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        return torch.randn(len(state), self.actor.action_size, generator=generator).to(self._device)

"""A transformer over a chunk of noisy actions, conditioned through adaLN-Zero."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from ctxrl.backends.policies.dit.eyes import FEATURES, Eye
from ctxrl.core.nets.observations import Normaliser

TIME_FREQUENCIES = 8


@dataclass(frozen=True)
class Shape:
    width: int
    depth: int
    heads: int
    context_width: int
    horizon: int = 8
    actions_per_token: int = 2
    denoising_steps: int = 4


PRESETS = {
    "small": Shape(width=64, depth=2, heads=4, context_width=256),
    "base": Shape(width=256, depth=4, heads=8, context_width=512, actions_per_token=1, denoising_steps=8),
    "paper": Shape(width=512, depth=12, heads=8, context_width=2048, actions_per_token=1, denoising_steps=8),
}


def _zeroed(layer: nn.Linear) -> nn.Linear:
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _modulate(tokens: torch.Tensor, shift: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return torch.addcmul(shift, F.layer_norm(tokens, tokens.shape[-1:]), 1 + scale)


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, self.heads = shape.width, shape.heads
        self.modulation = _zeroed(nn.Linear(2 * width, 6 * width))
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed_forward = nn.Sequential(nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width))

    def forward(self, tokens: torch.Tensor, condition: torch.Tensor) -> torch.Tensor:
        """tokens [batch, tokens, width], condition [batch, 1, 2·width]"""
        shift, scale, gate, feed_shift, feed_scale, feed_gate = self.modulation(condition).chunk(6, dim=-1)
        qkv = self.qkv(_modulate(tokens, shift, scale)).unflatten(-1, (3, self.heads, -1))
        attended = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2)
        tokens = torch.addcmul(tokens, gate, self.mix(attended))
        return torch.addcmul(tokens, feed_gate, self.feed_forward(_modulate(tokens, feed_shift, feed_scale)))


class DiffusionTransformer(nn.Module):
    frequencies: torch.Tensor

    def __init__(
        self, shape: Shape, state_size: int, action_size: int, text_size: int, cameras: int = 0
    ) -> None:
        """`cameras` are those that it learns to see. Any other features are part of the state."""
        super().__init__()
        width, context, token_size = shape.width, shape.context_width, shape.actions_per_token * action_size
        self.state_normaliser, self.action_normaliser = Normaliser(state_size), Normaliser(action_size)
        self.eyes = nn.ModuleList(Eye() for _ in range(cameras))
        self.state_in = nn.Linear(state_size + cameras * FEATURES, context)
        # Denoising teaches new eyes slowly, so they are also trained to guess the chunk outright.
        self.guess = nn.Linear(2 * width, shape.horizon * action_size) if cameras else None
        self.text_in = nn.Linear(text_size, 2 * context)
        self.context_out = nn.Sequential(
            nn.SiLU(), nn.Linear(context, context), nn.SiLU(), nn.Linear(context, 2 * width)
        )
        self.register_buffer(
            "frequencies", math.pi / 2 * torch.arange(1, TIME_FREQUENCIES + 1), persistent=False
        )
        self.time_in = nn.Linear(2 * TIME_FREQUENCIES, 2 * width)
        self.actions_in = nn.Linear(token_size, width)
        self.positions = nn.Parameter(0.2 * torch.randn(shape.horizon // shape.actions_per_token, width))
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.depth))
        self.final_modulation = _zeroed(nn.Linear(2 * width, 2 * width))
        self.velocity_out = _zeroed(nn.Linear(width, token_size))

    def context(
        self, state: torch.Tensor, text: torch.Tensor, rows: torch.Tensor | slice = slice(None)
    ) -> torch.Tensor:
        """Computed once for all denoising steps. `text[rows]` scales and shifts the state's features."""
        return self.context_out(_modulate(self.state_in(state), *self.text_in(text)[rows].chunk(2, dim=-1)))

    def velocity(self, context: torch.Tensor, x: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
        """context [batch, 2·width], x [batch, horizon, action], time [batch]"""
        angles = time[:, None] * self.frequencies
        condition = F.silu(context + self.time_in(torch.cat([angles.sin(), angles.cos()], dim=-1)))[:, None]
        tokens = self.actions_in(x.reshape(len(x), len(self.positions), -1)) + self.positions
        for block in self.blocks:
            tokens = block(tokens, condition)
        shift, scale = self.final_modulation(condition).chunk(2, dim=-1)
        return self.velocity_out(_modulate(tokens, shift, scale)).reshape(x.shape)

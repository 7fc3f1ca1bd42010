"""A frozen base policy plus a learned offset, held for the whole of each chunk of actions."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import nn

from ctxrl.core.features import Normaliser, Situation
from ctxrl.core.files import write_json
from ctxrl.core.learners.sac import Actor
from ctxrl.core.protocols import Arrays, CloneablePolicy, CloningBatch, Policy, check_prompt
from ctxrl.core.tensors import fingerprint, load_tensors, restore, save_tensors

WEIGHTS = "residual.safetensors"


class Residual(nn.Module):
    def __init__(self, situation: Situation, action_size: int, scale: float) -> None:
        super().__init__()
        self.situation, self.scale = situation, scale
        self.action_normaliser = Normaliser(action_size)
        self.state_size = situation.size + action_size
        self.actor = Actor(self.state_size, action_size)

    @property
    def reach(self) -> np.ndarray:
        """The offset that an actor output of 1 stands for, in each action dimension."""
        return self.scale * self.action_normaliser.spread.numpy()

    def state(self, situation: torch.Tensor, base_action: np.ndarray) -> torch.Tensor:
        """What the actor and critics see. `base_action` is the mean of the base policy's chunk."""
        return torch.cat([situation, self.action_normaliser(torch.from_numpy(base_action).float())], dim=1)

    @torch.no_grad()
    def forward(
        self, obs: Arrays, prompts: Sequence[str], base_action: np.ndarray, noise: np.ndarray
    ) -> np.ndarray:
        state = self.state(self.situation(obs, prompts), base_action)
        return self.actor(state, torch.from_numpy(noise).float())[0].numpy() * self.reach


class ResidualPolicy:
    def __init__(self, base: Policy, residual: Residual, exploring: bool = False) -> None:
        self.base, self.residual, self._exploring = base, residual, exploring
        self.view, self.action_convention = base.view, base.action_convention
        self.instructions = base.instructions
        self.batch_size: int | None = base.batch_size

    @property
    def identity(self) -> str:
        return f"{self.base.identity}+residual-{fingerprint(self.residual)}"

    def act(self, obs: Arrays, prompts: Sequence[str], rngs: Sequence[np.random.Generator]) -> Arrays:
        decided = self.base.act(obs, prompts, rngs)
        base_action = decided["actions"].mean(axis=1)
        noise = self._exploring * np.stack([rng.standard_normal(base_action.shape[1]) for rng in rngs])
        # Under a base that takes any batch, rows go one by one, so that rounding cannot depend on the batch.
        groups = [slice(None)] if self.batch_size else [slice(row, row + 1) for row in range(len(prompts))]
        offset = np.concatenate(
            [
                self.residual(
                    {key: obs[key][rows] for key in obs}, prompts[rows], base_action[rows], noise[rows]
                )
                for rows in groups
            ]
        )
        actions = np.clip(decided["actions"] + offset[:, None], -1, 1)
        return decided | {"actions": actions, "base_action": base_action, "residual": offset}

    def check_prompt(self, prompt: str) -> None:
        check_prompt(self.base, prompt)

    def save(self, directory: Path) -> None:
        self.base.save(directory / "base")
        residual = self.residual
        notes = {
            "situation": residual.situation.describe(),
            "action_size": residual.actor.action_size,
            "scale": residual.scale,
        }
        save_tensors(directory / WEIGHTS, residual.state_dict(), notes)
        write_json(directory / "policy.json", {"family": "residual"})


class CloneableResidualPolicy(ResidualPolicy):
    """Cloning trains the base so that, with the frozen residual added, it gives the demonstrated actions."""

    base: CloneablePolicy

    def __init__(self, base: CloneablePolicy, residual: Residual) -> None:
        super().__init__(base, residual)
        self.horizon, self.cloning_batch, self.cloning_rate = (
            base.horizon,
            base.cloning_batch,
            base.cloning_rate,
        )
        self.obs_keys: Sequence[str] = sorted({*base.obs_keys, *residual.situation.sizes})

    def cloning_loss(self, batch: CloningBatch, generator: torch.Generator) -> torch.Tensor:
        wanted = batch.actions.mean(axis=1)
        offset = np.zeros_like(wanted)
        for _ in range(2):  # The residual depends on the base action, so approach it as a fixed point.
            offset = self.residual(batch.obs, batch.prompts, wanted - offset, np.zeros_like(wanted))
        return self.base.cloning_loss(
            dataclasses.replace(batch, actions=batch.actions - offset[:, None]), generator
        )

    def trainable_parameters(self) -> list[nn.Parameter]:
        return self.base.trainable_parameters()

    def learn_instructions(self, prompts: Sequence[str]) -> None:
        self.base.learn_instructions(prompts)
        self.instructions = self.base.instructions


def load_residual(directory: Path, base: Policy) -> ResidualPolicy:
    tensors, notes = load_tensors(directory / WEIGHTS)
    residual = Residual(Situation(**notes["situation"]), notes["action_size"], notes["scale"])
    restore(residual, tensors, directory / WEIGHTS)
    if isinstance(base, CloneablePolicy):
        return CloneableResidualPolicy(base, residual)
    return ResidualPolicy(base, residual)

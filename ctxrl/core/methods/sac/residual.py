"""Residual RL: SAC over an offset that is added to the whole of each chunk of a base policy's actions."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch

from ctxrl.core.episode import Episode
from ctxrl.core.finetune.adapted import Adapted
from ctxrl.core.finetune.context import Context
from ctxrl.core.finetune.reward import Reward
from ctxrl.core.methods.sac.off_policy import Decisions, OffPolicy, rows_every
from ctxrl.core.methods.sac.settings import ResidualSettings
from ctxrl.core.methods.sac.updates import Actor, Adapter
from ctxrl.core.nets.flow import draw_noise
from ctxrl.core.nets.observations import Normaliser, ObservationEncoder
from ctxrl.core.protocols import Arrays, CloningBatch, Task

LARGEST_REUSED_OFFSET = 3.0  # In units of the actor's reach.


class Residual(Adapter):
    family = "residual"

    def __init__(
        self,
        obs_encoder: ObservationEncoder,
        action_size: int,
        scale: float,
        action_range: Sequence[Sequence[float]] = Task.action_range,
        **shape: int,
    ) -> None:
        super().__init__(
            obs_encoder, action_size=action_size, scale=scale, action_range=action_range, **shape
        )
        self.action_range = np.array(action_range, np.float32)
        self.scale, self.state_size = scale, obs_encoder.size + action_size
        self.action_normaliser = Normaliser(action_size)
        self.actor = Actor(self.state_size, action_size, **shape)

    @property
    def reach(self) -> torch.Tensor:
        """The offset that an actor output of 1 stands for, in each action dimension."""
        return self.scale * self.action_normaliser.spread

    def state(self, features: torch.Tensor, base_action: torch.Tensor) -> torch.Tensor:
        """What the actor and critics see. `base_action` is the mean of the base policy's chunk."""
        return torch.cat([features, self.action_normaliser(base_action)], dim=1)

    def forward(self, features: torch.Tensor, base_action: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        return self.actor(self.state(features, base_action), noise)[0] * self.reach


class ResidualPolicy(Adapted[Residual]):
    network_type = Residual

    def act(self, obs: Arrays, prompts: Sequence[str], rngs: Sequence[np.random.Generator]) -> Arrays:
        decided = self.base.act(obs, prompts, rngs)
        base_action = decided["actions"].mean(axis=1)
        noise = self.exploring * draw_noise(rngs, base_action.shape[1:])
        offset = self.consult(self.network, obs, prompts, base_action, noise)
        actions = np.clip(decided["actions"] + offset[:, None], *self.network.action_range)
        return decided | {"actions": actions, "base_action": base_action, "residual": offset}

    def cloning_loss(self, batch: CloningBatch, generator: torch.Generator) -> torch.Tensor:
        """Trains the base so that, with the residual added, it gives the demonstrated actions."""
        wanted = batch.actions.mean(axis=1)
        offset = np.zeros_like(wanted)
        for _ in range(2):  # The residual depends on the base action, so approach it as a fixed point.
            offset = self.consult(self.network, batch.obs, batch.prompts, wanted - offset, 0 * wanted)
        actions = batch.actions - offset[:, None]
        return super().cloning_loss(dataclasses.replace(batch, actions=actions), generator)


class ResidualSac(OffPolicy[ResidualSettings]):
    adapter: Residual
    policy_type = ResidualPolicy
    defaults: ClassVar = {"restraint": 1.5, "state_noise": 0.2}

    def __init__(self, context: Context[ResidualSettings], reward: Reward) -> None:
        obs_encoder, settings = ObservationEncoder.fitted(context.episodes, context.encoder), context.settings
        task = context.tasks[0]
        residual = Residual(
            obs_encoder, task.action_size, settings.residual_scale, task.action_range, **settings.actor_shape
        )
        residual.action_normaliser.fit(np.concatenate([episode.actions for episode in context.episodes]))
        super().__init__(context, reward, residual)

    def adapted(self, exploring: bool) -> ResidualPolicy:
        return ResidualPolicy(self.context.base, self.adapter, self.context.view, exploring)

    def decisions(self, episode: Episode, own: bool) -> Decisions:
        if own:
            rows = episode.decision_rows()
            base_action, offset = episode.decisions["base_action"], episode.decisions["residual"]
        else:
            rows, base_action, offset = self._as_if_own(episode)
        features = self.adapter.obs_encoder.of(episode)[rows]
        action = torch.from_numpy(offset).float() / self.adapter.reach
        return rows, {
            "state": self.adapter.state(features, torch.from_numpy(base_action).float()),
            "action": action.clamp(-LARGEST_REUSED_OFFSET, LARGEST_REUSED_OFFSET),
        }

    def _as_if_own(self, episode: Episode) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Read another policy's episode as the offsets that would have led this base through it."""
        horizon = self._base_chunks(episode, np.array([0])).shape[1]
        rows = rows_every(episode, horizon)
        chunks = self._base_chunks(episode, rows)
        return rows, chunks.mean(axis=1), (episode.chunks(horizon)[rows] - chunks).mean(axis=1)

    def _base_chunks(self, episode: Episode, rows: np.ndarray) -> np.ndarray:
        return self.context.base.act(
            {key: values[rows] for key, values in episode.obs.items()},
            [episode.summary.original_prompt] * len(rows),
            [np.random.default_rng([episode.summary.seed, row]) for row in rows],
        )["actions"]

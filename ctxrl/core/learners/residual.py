"""Residual RL: SAC over an offset that is added to the whole of each chunk of a base policy's actions."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch

from ctxrl.core.episode import Episode
from ctxrl.core.features import Normaliser, Situation
from ctxrl.core.flow import draw_noise
from ctxrl.core.learners.adapted import Adapted, Adapter
from ctxrl.core.learners.off_policy import Decisions, OffPolicy, rows_every
from ctxrl.core.learners.protocol import Start
from ctxrl.core.learners.sac import Actor
from ctxrl.core.protocols import Arrays, CloningBatch, Task

LARGEST_REUSED_OFFSET = 3.0  # In units of the actor's reach.


class Residual(Adapter):
    family = "residual"

    def __init__(
        self,
        situation: Situation,
        action_size: int,
        scale: float,
        action_range: Sequence[Sequence[float]] = Task.action_range,
        **shape: int,
    ) -> None:
        super().__init__(situation, action_size=action_size, scale=scale, action_range=action_range, **shape)
        self.action_range = np.array(action_range, np.float32)
        self.scale, self.state_size = scale, situation.size + action_size
        self.action_normaliser = Normaliser(action_size)
        self.actor = Actor(self.state_size, action_size, **shape)

    @property
    def reach(self) -> torch.Tensor:
        """The offset that an actor output of 1 stands for, in each action dimension."""
        return self.scale * self.action_normaliser.spread

    def state(self, situation: torch.Tensor, base_action: torch.Tensor) -> torch.Tensor:
        """What the actor and critics see. `base_action` is the mean of the base policy's chunk."""
        return torch.cat([situation, self.action_normaliser(base_action)], dim=1)

    def forward(
        self, situation: torch.Tensor, base_action: torch.Tensor, noise: torch.Tensor
    ) -> torch.Tensor:
        return self.actor(self.state(situation, base_action), noise)[0] * self.reach


class ResidualPolicy(Adapted[Residual]):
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


class ResidualSac(OffPolicy):
    adapter: Residual
    defaults: ClassVar = {"restraint": 1.5, "state_noise": 0.2}

    def __init__(self, start: Start) -> None:
        situation, settings = Situation.fitted(start.samples, start.encoder), start.settings
        task = start.tasks[0]
        residual = Residual(
            situation, task.action_size, settings.residual_scale, task.action_range, **settings.actor_shape
        )
        residual.action_normaliser.fit(np.concatenate([episode.actions for episode in start.samples]))
        super().__init__(start, residual)

    def adapted(self, exploring: bool) -> ResidualPolicy:
        return ResidualPolicy(self.start.base, self.adapter, self.start.view, exploring)

    def decisions(self, episode: Episode, own: bool) -> Decisions:
        if own:
            rows = episode.decision_rows()
            base_action, offset = episode.decisions["base_action"], episode.decisions["residual"]
        else:
            rows, base_action, offset = self._as_if_own(episode)
        situation = self.adapter.situation.of(episode)[rows]
        action = torch.from_numpy(offset).float() / self.adapter.reach
        return rows, {
            "state": self.adapter.state(situation, torch.from_numpy(base_action).float()),
            "action": action.clamp(-LARGEST_REUSED_OFFSET, LARGEST_REUSED_OFFSET),
        }

    def _as_if_own(self, episode: Episode) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Read another policy's episode as the offsets that would have led this base through it."""
        horizon = self._base_chunks(episode, np.array([0])).shape[1]
        rows = rows_every(episode, horizon)
        chunks = self._base_chunks(episode, rows)
        return rows, chunks.mean(axis=1), (episode.chunks(horizon)[rows] - chunks).mean(axis=1)

    def _base_chunks(self, episode: Episode, rows: np.ndarray) -> np.ndarray:
        return self.start.base.act(
            {key: values[rows] for key, values in episode.obs.items()},
            [episode.summary.original_prompt] * len(rows),
            [np.random.default_rng([episode.summary.seed, row]) for row in rows],
        )["actions"]

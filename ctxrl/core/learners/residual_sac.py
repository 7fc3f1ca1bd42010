"""Residual RL: SAC over the offsets that are added to a base policy's chunks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ctxrl.core.episode import Episode, derive_seed
from ctxrl.core.features import Situation
from ctxrl.core.learners.residual import Residual, ResidualPolicy
from ctxrl.core.learners.sac import Sac, Transitions
from ctxrl.core.protocols import Policy, Task
from ctxrl.core.rewards.outcome import Reward
from ctxrl.core.rows import Rows
from ctxrl.core.settings import FinetuneSettings
from ctxrl.core.threads import one_thread

BATCH = 256
CRITIC_UPDATES_PER_ACTOR_UPDATE = 2
LARGEST_REUSED_OFFSET = 3.0  # In units of the actor's reach.


class ResidualSac:
    def __init__(
        self, base: Policy, reward: Reward, samples: Sequence[Episode], settings: FinetuneSettings, seed: int
    ) -> None:
        """`samples` give the normalisation."""
        self._base, self._reward, self._settings = base, reward, settings
        torch.manual_seed(derive_seed(seed, "residual"))
        self._residual = Residual(
            Situation.fitted(samples), samples[0].actions.shape[1], settings.residual_scale
        )
        self._residual.action_normaliser.fit(np.concatenate([episode.actions for episode in samples]))
        self._sac = Sac(self._residual.actor, self._residual.state_size, settings.discount)
        self._replay, self._pending_decisions = Rows(), 0
        self.optimizers = self._sac.optimizers
        self.statistics = {
            **dict(self._residual.named_buffers("residual")),
            **dict(self._sac.targets.named_parameters("targets")),
        }

    def policy(self, exploring: bool) -> Policy:
        return ResidualPolicy(self._base, self._residual, exploring)

    def prompt(self, task: Task, rng: np.random.Generator) -> str:
        return task.instruction

    def remember(self, episode: Episode, own: bool, pending: bool = True) -> None:
        reward_rows = self._reward.file(episode)
        if own:
            rows = np.searchsorted(episode.obs_steps, episode.decisions["steps"])
            base_action, offset = episode.decisions["base_action"], episode.decisions["residual"]
        else:
            rows, base_action, offset = self._as_if_own(episode)
        state = self._residual.state(self._residual.situation.of(episode)[rows], base_action)
        action = np.clip(offset / self._residual.reach, -LARGEST_REUSED_OFFSET, LARGEST_REUSED_OFFSET)
        continues = torch.ones(len(rows))
        continues[-1] = 0
        # The last decision of a failure has no next observation to bootstrap from.
        kept = slice(None) if episode.summary.success else slice(-1)
        self._replay.extend(
            state=state[kept],
            action=torch.from_numpy(action).float()[kept],
            next_state=state.roll(-1, dims=0)[kept],
            continues=continues[kept],
            reward_rows=reward_rows[rows][kept],
        )
        self._pending_decisions += pending * len(rows)

    def _as_if_own(self, episode: Episode) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Read another policy's episode as the offsets that would have led this base through it."""
        steps = episode.obs_steps
        horizon = self._base_chunks(episode, np.array([0])).shape[1]
        rows = np.unique(np.searchsorted(steps, np.arange(0, steps[-1] + 1, horizon)))
        chunks = self._base_chunks(episode, rows)
        return rows, chunks.mean(axis=1), (episode.chunks(horizon)[rows] - chunks).mean(axis=1)

    def _base_chunks(self, episode: Episode, rows: np.ndarray) -> np.ndarray:
        return self._base.act(
            {key: values[rows] for key, values in episode.obs.items()},
            [episode.summary.original_prompt] * len(rows),
            [np.random.default_rng([episode.summary.seed, row]) for row in rows],
        )["actions"]

    @one_thread()
    def learn(self, generator: torch.Generator) -> dict[str, Any]:
        updates = round(self._settings.updates_per_decision * self._pending_decisions) if self._replay else 0
        self._pending_decisions = 0
        for update in range(updates):
            sampled = self._replay.sample(BATCH, generator)
            # r = r_out + bonus, with r_out = −1 until success: a bonus of at most 1 never pays for stalling.
            reward = self._reward.bonus(sampled.pop("reward_rows")) - sampled["continues"]
            batch = Transitions(reward=reward, **sampled)
            self._sac.update_critics(batch, generator)
            if update % CRITIC_UPDATES_PER_ACTOR_UPDATE == 0:
                self._sac.update_actor(batch, generator)
        return {}

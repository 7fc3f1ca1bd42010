"""SVM's ablation without RL: draw N chunks, and execute the one that the discriminator likes best."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ctxrl.core.episode import Episode
from ctxrl.core.features import Situation
from ctxrl.core.learners.adapted import Adapted
from ctxrl.core.learners.protocol import Start
from ctxrl.core.protocols import Arrays, Task
from ctxrl.core.rewards.svm import Discriminator, SvmReward
from ctxrl.core.saved import Saved


class Ranker(Saved):
    family = "ranker"

    def __init__(self, situation: Situation, count: int, **discriminator: Any) -> None:
        super().__init__(situation, count=count, **discriminator)
        self.count, self.head = count, Discriminator(situation, **discriminator).head

    def forward(self, situation: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        """The number of the best of `actions` [batch, count, action]."""
        situations = situation[:, None].expand(-1, self.count, -1)
        return self.head(torch.cat([situations, actions], dim=-1)).squeeze(-1).argmax(dim=1)


class BestOfNPolicy(Adapted[Ranker]):
    def act(self, obs: Arrays, prompts: Sequence[str], rngs: Sequence[np.random.Generator]) -> Arrays:
        draws = [self.base.act(obs, prompts, rngs)["actions"] for _ in range(self.network.count)]
        chunks = np.stack(draws, axis=1)
        best = self.consult(self.network, obs, prompts, chunks[:, :, 0])
        return {"actions": chunks[np.arange(len(chunks)), best]}


class BestOfN:
    """Only the discriminator learns."""

    def __init__(self, start: Start) -> None:
        assert isinstance(start.reward, SvmReward)
        self._start, discriminator = start, start.reward.discriminator
        self._ranker = Ranker(discriminator.situation, start.settings.best_of, **discriminator.arguments)
        self._ranker.head = discriminator.head
        self.optimizers: dict[str, torch.optim.Optimizer] = {}
        self.statistics: dict[str, torch.Tensor] = {}

    def prompt(self, task: Task, rng: np.random.Generator) -> str:
        return task.instruction

    def policy(self, exploring: bool) -> BestOfNPolicy:
        return BestOfNPolicy(self._start.base, self._ranker, self._start.view)

    def remember(self, episode: Episode, own: bool, pending: bool = True) -> None:
        self._start.reward.file(episode, own)

    def base_changed(self) -> None:
        pass

    def learn(self, generator: torch.Generator) -> dict[str, Any]:
        return {}

"""SVM's ablation without RL: draw N chunks, and execute the one that the discriminator likes best."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ctxrl.core.episode import Episode
from ctxrl.core.errors import UsageError
from ctxrl.core.finetune.adapted import Adapted
from ctxrl.core.finetune.context import Context
from ctxrl.core.finetune.learner import Learner
from ctxrl.core.finetune.reward import Reward
from ctxrl.core.methods.svm.reward import Discriminator, SvmReward
from ctxrl.core.methods.svm.settings import BestOfNSettings
from ctxrl.core.nets.observations import ObservationEncoder
from ctxrl.core.nets.saved import Saved
from ctxrl.core.protocols import Arrays, Policy, has_memory


class Ranker(Saved):
    family = "ranker"

    def __init__(self, obs_encoder: ObservationEncoder, count: int, **discriminator: Any) -> None:
        super().__init__(obs_encoder, count=count, **discriminator)
        self.count, self.head = count, Discriminator(obs_encoder, **discriminator).head

    def forward(self, features: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        """The number of the best of `actions` [batch, count, action]."""
        repeated = features[:, None].expand(-1, self.count, -1)
        return self.head(torch.cat([repeated, actions], dim=-1)).squeeze(-1).argmax(dim=1)


class BestOfNPolicy(Adapted[Ranker]):
    network_type = Ranker

    def act(self, obs: Arrays, prompts: Sequence[str], rngs: Sequence[np.random.Generator]) -> Arrays:
        draws = [self.base.act(obs, prompts, rngs)["actions"] for _ in range(self.network.count)]
        chunks = np.stack(draws, axis=1)
        best = self.consult(self.network, obs, prompts, chunks[:, :, 0])
        return {"actions": chunks[np.arange(len(chunks)), best]}


class BestOfN(Learner[BestOfNSettings]):
    """Only the discriminator learns."""

    policy_type = BestOfNPolicy

    def __init__(self, context: Context[BestOfNSettings], reward: Reward) -> None:
        super().__init__(context, reward)
        assert isinstance(reward, SvmReward)
        discriminator = reward.discriminator
        self._ranker = Ranker(discriminator.obs_encoder, self.settings.best_of, **discriminator.arguments)
        self._ranker.head = discriminator.head

    @classmethod
    def check(cls, policy: Policy, prior: Sequence[Episode]) -> None:
        if has_memory(policy):
            raise UsageError(
                "best-of-n asks several times at each step, which would confuse a policy with memory"
            )

    def policy(self, exploring: bool) -> BestOfNPolicy:
        return BestOfNPolicy(self.context.base, self._ranker, self.context.view)

"""The learned rewards that SVM's paper compares itself with. docs/svm.md says what is our reading."""

import math
from collections import defaultdict
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F

from ctxrl.core.episode import Episode
from ctxrl.core.finetune.context import Context
from ctxrl.core.finetune.reward import Reward
from ctxrl.core.methods.baselines.settings import BonusSettings, RndSettings
from ctxrl.core.methods.svm.reward import BATCH, Discriminator, SvmReward
from ctxrl.core.methods.svm.settings import SvmSettings
from ctxrl.core.nets.observations import ObservationEncoder, mlp
from ctxrl.core.utils.rows import Rows
from ctxrl.core.utils.threads import one_thread

RND_FEATURES, RND_DEVIATIONS, RND_MOMENTUM = 32, 5.0, 0.05
SORS_SEGMENT = 16
SASR_FEATURES, SASR_BANDWIDTH, SASR_RETENTION = 1000, 0.2, 0.1


class GailReward(SvmReward):
    """−log(1−f), where f tells the first successes from everything that the learner does."""

    def __init__(self, discriminator: Discriminator, settings: SvmSettings) -> None:
        super().__init__(discriminator, settings.model_copy(update={"svm_form": "softplus"}))

    def is_positive(self, episode: Episode, own: bool) -> bool:
        return episode.summary.success and not own


class SorsReward(SvmReward):
    """A bounded reward whose sum ranks successes above failures: −log sigmoid(R(better) − R(worse))."""

    settings: Any  # SorsSettings.

    def loss(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        # Sums over equally many steps, or the failures' length alone would rank them.
        worse, better = (logits[labels == label].tanh() for label in (0, 1))
        pairs = max(1, min(len(worse), len(better)) // SORS_SEGMENT)
        worse, better = (F.adaptive_avg_pool1d(steps[None], pairs)[0] for steps in (worse, better))
        return -F.logsigmoid(SORS_SEGMENT * (better - worse)).mean()

    def shape(self, logits: torch.Tensor) -> torch.Tensor:
        return self.settings.bonus_weight * logits.tanh()


class RndReward(Reward):
    """Novelty: a predictor's error on a frozen random network, in units of its running deviation."""

    def __init__(self, obs_encoder: ObservationEncoder, settings: RndSettings) -> None:
        self._obs_encoder, self._settings, self._visited = obs_encoder, settings, Rows()
        sizes = (obs_encoder.size, *[settings.disc_width] * settings.disc_depth, RND_FEATURES)
        self._target, self._predictor = mlp(*sizes).requires_grad_(False), mlp(*sizes)
        self._optimizer = torch.optim.Adam(self._predictor.parameters(), settings.disc_rate, fused=True)
        self._deviation, self._updates = torch.ones(()), torch.zeros((), dtype=torch.long)
        self.optimizers = {"predictor": self._optimizer}
        self.statistics = {"rnd.deviation": self._deviation, "rnd.updates": self._updates}

    @classmethod
    def create(cls, context: Context[Any]) -> Self:
        return cls(ObservationEncoder.fitted(context.episodes, context.encoder), context.settings)

    @property
    def updates(self) -> int:
        return int(self._updates)

    def add_episode(self, episode: Episode, own: bool = False) -> torch.Tensor:
        states = self._obs_encoder.of(episode)
        self._visited.extend(states=states)
        return states

    @one_thread()
    def learn(self, new_episodes: int, generator: torch.Generator) -> None:
        for _ in range(self._settings.reward_updates * new_episodes):
            errors = self._errors(self._visited.sample(BATCH, generator)["states"])
            self._optimizer.zero_grad()
            errors.mean().backward()
            self._optimizer.step()
            self._updates += 1
            self._deviation.lerp_(errors.detach().std() + 1e-8, max(RND_MOMENTUM, 1 / self.updates))

    @torch.no_grad()
    def bonus(self, rows: torch.Tensor) -> torch.Tensor:
        novelty = self._errors(rows) / self._deviation
        return self._settings.bonus_weight * (novelty / RND_DEVIATIONS).clamp(max=1)

    def _errors(self, states: torch.Tensor) -> torch.Tensor:
        return (self._predictor(states) - self._target(states)).square().sum(dim=1)


class SasrReward(Reward):
    """A draw from Beta(N_S(s) + 1, N_F(s) + 1), with kernel-density counts of successes and failures."""

    def __init__(self, obs_encoder: ObservationEncoder, settings: BonusSettings) -> None:
        self._obs_encoder, self._weight = obs_encoder, settings.bonus_weight
        # Random Fourier features of a Gaussian kernel on the root-mean-square distance.
        self._frequencies = torch.randn(obs_encoder.size, SASR_FEATURES) / (
            SASR_BANDWIDTH * math.sqrt(obs_encoder.size)
        )
        self._phases = 2 * math.pi * torch.rand(SASR_FEATURES)
        self._sums: dict[str, torch.Tensor] = defaultdict(lambda: torch.zeros(2, SASR_FEATURES))
        self._episodes, self._rng = 0, np.random.default_rng(0)
        super().__init__()

    @classmethod
    def create(cls, context: Context[Any]) -> Self:
        return cls(ObservationEncoder.fitted(context.episodes, context.encoder), context.settings)

    @property
    def updates(self) -> int:
        return self._episodes

    def add_episode(self, episode: Episode, own: bool = False) -> torch.Tensor:
        states, task = self._obs_encoder.of(episode), episode.summary.task
        self._sums[task][int(episode.summary.success)] += SASR_RETENTION * self._features(states).sum(dim=0)
        self._episodes += 1
        return F.pad(states, (1, 0), value=list(self._sums).index(task))

    def learn(self, new_episodes: int, generator: torch.Generator) -> None:
        self._rng = np.random.default_rng(int(torch.randint(2**31, (), generator=generator)))

    def counts(self, rows: torch.Tensor) -> torch.Tensor:
        """[rows, 2]: N_F and N_S."""
        sums = torch.stack(list(self._sums.values()))
        every = torch.cat([self._features(part) @ sums.flatten(0, 1).T for part in rows[:, 1:].split(4096)])
        return every.unflatten(1, (-1, 2))[torch.arange(len(rows)), rows[:, 0].long()].clamp(min=0)

    def bonus(self, rows: torch.Tensor) -> torch.Tensor:
        failures, successes = self.counts(rows).numpy().T
        return self._weight * torch.from_numpy(self._rng.beta(successes + 1, failures + 1)).float()

    def _features(self, states: torch.Tensor) -> torch.Tensor:
        return math.sqrt(2 / SASR_FEATURES) * torch.cos(states @ self._frequencies + self._phases)

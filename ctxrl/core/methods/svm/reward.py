"""Success Visitation Matching (Tsao, Wagenmaker and Levine, arXiv 2606.23640).

A discriminator tells the steps of successful episodes from those of failed ones. With balanced classes
its logit g estimates log(w⁺/w⁻), the ratio of their visitation densities, and r = r_out + λ·clip(g, ±β).
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Self, cast

import torch
import torch.nn.functional as F

from ctxrl.core.episode import Episode
from ctxrl.core.finetune.context import Context
from ctxrl.core.finetune.reward import Reward
from ctxrl.core.methods.svm.settings import DiscriminatorSettings, SvmSettings
from ctxrl.core.nets.observations import ObservationEncoder, mlp
from ctxrl.core.nets.saved import Saved
from ctxrl.core.protocols import Encoder
from ctxrl.core.utils.rows import Rows
from ctxrl.core.utils.threads import one_thread

BATCH = 256
STEPS_PER_UNIT_OF_TIME = 50

# Of the logit g, where f = sigmoid(g).
FORMS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "logit": lambda g: g,  # log(f/(1−f))
    "log": F.logsigmoid,  # log f
    "softplus": F.softplus,  # −log(1−f)
    "odds": torch.exp,  # f/(1−f)
    "probability": torch.sigmoid,  # f
}


def shaped(logits: torch.Tensor, settings: SvmSettings) -> torch.Tensor:
    return settings.svm_weight * FORMS[settings.svm_form](logits).clamp(-settings.svm_clip, settings.svm_clip)


class Discriminator(Saved):
    family = "discriminator"
    updates: torch.Tensor

    def __init__(
        self,
        obs_encoder: ObservationEncoder,
        action_size: int,
        width: int = 128,
        depth: int = 2,
        timestep: bool = False,
    ) -> None:
        super().__init__(obs_encoder, action_size=action_size, width=width, depth=depth, timestep=timestep)
        self.timestep = timestep
        self.head = mlp(obs_encoder.size + action_size + timestep, *[width] * depth, 1)
        self.register_buffer("updates", torch.zeros((), dtype=torch.long))

    @classmethod
    def untrained(
        cls, episodes: Sequence[Episode], encoder: Encoder | None, settings: DiscriminatorSettings
    ) -> Self:
        obs_encoder, action_size = ObservationEncoder.fitted(episodes, encoder), episodes[0].actions.shape[1]
        return cls(obs_encoder, action_size, settings.disc_width, settings.disc_depth, settings.timestep)

    def inputs(self, episode: Episode) -> torch.Tensor:
        """Each observation with the action executed after it, so that one network serves every learner."""
        parts = [self.obs_encoder.of(episode), torch.from_numpy(episode.actions[episode.obs_steps]).float()]
        if self.timestep:
            parts.append(torch.from_numpy(episode.obs_steps)[:, None] / STEPS_PER_UNIT_OF_TIME)
        return torch.cat(parts, dim=1)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.head(inputs).squeeze(-1)


class SvmReward(Reward):
    def __init__(self, discriminator: Discriminator, settings: SvmSettings) -> None:
        self.discriminator, self.settings = discriminator, settings
        self._optimizer = torch.optim.AdamW(discriminator.parameters(), settings.disc_rate, fused=True)
        self.optimizers = {"discriminator": self._optimizer}
        self.statistics = dict(discriminator.named_buffers("discriminator"))
        # D⁻ and D⁺ of each task: kept apart, so that neither a class nor a task can outnumber another.
        self._visits: dict[str, tuple[Rows, Rows]] = defaultdict(lambda: (Rows(), Rows()))

    @classmethod
    def create(cls, context: Context[Any]) -> Self:
        trained = cast(Discriminator | None, context.prior.discriminator)
        return cls(
            trained or Discriminator.untrained(context.episodes, context.encoder, context.settings),
            context.settings,
        )

    @property
    def updates(self) -> int:
        return int(self.discriminator.updates)

    def is_positive(self, episode: Episode, own: bool) -> bool:
        return episode.summary.success

    def add_episode(self, episode: Episode, own: bool = False) -> torch.Tensor:
        inputs = self.discriminator.inputs(episode)
        self._visits[episode.summary.task][self.is_positive(episode, own)].extend(inputs=inputs)
        task_number = list(self._visits).index(episode.summary.task)
        return F.pad(inputs, (1, 0), value=task_number)

    def learn(self, new_episodes: int, generator: torch.Generator) -> None:
        self.fit(self.settings.reward_updates * new_episodes, generator)

    @one_thread()
    def fit(self, updates: int, generator: torch.Generator) -> None:
        classes = [rows for pair in self._visits.values() if all(pair) for rows in pair]
        if not classes:
            return
        weights = torch.tensor([1 if self.settings.balance else len(rows) for rows in classes])
        shares = (BATCH * weights // weights.sum()).clamp(min=1)
        labels = (torch.arange(len(classes)) % 2).float().repeat_interleave(shares)
        for _ in range(updates):
            drawn = zip(classes, shares.tolist(), strict=True)
            inputs = torch.cat([rows.sample(share, generator)["inputs"] for rows, share in drawn])
            # A layout identifies its episode, and so its label. Noise blurs that shortcut.
            inputs += self.settings.disc_noise * torch.randn(inputs.shape, generator=generator)
            self._optimizer.zero_grad()
            self.loss(self.discriminator(inputs), labels).backward()
            self._optimizer.step()
            self.discriminator.updates += 1

    def loss(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.binary_cross_entropy_with_logits(logits, labels)

    def shape(self, logits: torch.Tensor) -> torch.Tensor:
        return shaped(logits, self.settings)

    @torch.no_grad()
    def bonus(self, rows: torch.Tensor) -> torch.Tensor:
        # A task with one class has no density ratio, so its bonus stays at zero.
        has_both = torch.tensor([all(classes) for classes in self._visits.values()])[rows[:, 0].long()]
        return has_both * self.shape(self.discriminator(rows[:, 1:]))

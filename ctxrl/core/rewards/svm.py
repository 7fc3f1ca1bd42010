"""Success Visitation Matching (Tsao, Wagenmaker and Levine, arXiv 2606.23640).

A discriminator tells the steps of successful episodes from those of failed ones. With balanced classes
its logit g estimates log(w⁺/w⁻), the ratio of their visitation densities, and r = r_out + λ·clip(g, ±β).
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import torch
import torch.nn.functional as F
from torch import nn

from ctxrl.core.episode import Episode, derive_seed
from ctxrl.core.features import Situation, mlp
from ctxrl.core.rows import Rows
from ctxrl.core.tensors import load_tensors, restore, save_tensors
from ctxrl.core.threads import one_thread

WEIGHTS = "discriminator.safetensors"
WIDTH = 128
BATCH = 256
RATE = 1e-3
INPUT_NOISE = 0.3  # A layout identifies its episode, and so its label. Noise blurs that shortcut.
UPDATES_PER_EPISODE = 4


class Discriminator(nn.Module):
    def __init__(self, situation: Situation, action_size: int) -> None:
        super().__init__()
        self.situation, self.action_size = situation, action_size
        self.head = mlp(situation.size + action_size, WIDTH, WIDTH, 1)
        self.register_buffer("updates", torch.zeros((), dtype=torch.long))

    updates: torch.Tensor

    @classmethod
    def untrained(cls, episodes: Sequence[Episode], seed: int) -> Self:
        torch.manual_seed(derive_seed(seed, "discriminator"))
        return cls(Situation.fitted(episodes), episodes[0].actions.shape[1])

    @classmethod
    def load(cls, directory: Path) -> Self:
        tensors, notes = load_tensors(directory / WEIGHTS)
        discriminator = cls(Situation(**notes["situation"]), notes["action_size"])
        restore(discriminator, tensors, directory / WEIGHTS)
        return discriminator

    def save(self, directory: Path) -> None:
        notes = {"situation": self.situation.describe(), "action_size": self.action_size}
        save_tensors(directory / WEIGHTS, self.state_dict(), notes)

    def inputs(self, episode: Episode) -> torch.Tensor:
        """Each observation with the action executed after it, so that one network serves every learner."""
        actions = torch.from_numpy(episode.actions[episode.obs_steps]).float()
        return torch.cat([self.situation.of(episode), actions], dim=1)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.head(inputs).squeeze(-1)


class SvmReward:
    def __init__(self, discriminator: Discriminator, weight: float = 1.0, clip: float = 1.0) -> None:
        self.discriminator, self._weight, self._clip = discriminator, weight, clip
        self._optimizer = torch.optim.AdamW(discriminator.parameters(), RATE, fused=True)
        self.optimizers: dict[str, torch.optim.Optimizer] = {"discriminator": self._optimizer}
        self.statistics = dict(discriminator.named_buffers("discriminator"))
        # D⁻ and D⁺ of each task: kept apart, so that neither a class nor a task can outnumber another.
        self._visits: dict[str, tuple[Rows, Rows]] = defaultdict(lambda: (Rows(), Rows()))

    def file(self, episode: Episode) -> torch.Tensor:
        inputs = self.discriminator.inputs(episode)
        self._visits[episode.summary.task][episode.summary.success].extend(inputs=inputs)
        task_number = list(self._visits).index(episode.summary.task)
        return F.pad(inputs, (1, 0), value=task_number)

    def learn(self, new_episodes: int, generator: torch.Generator) -> None:
        self.fit(UPDATES_PER_EPISODE * new_episodes, generator)

    @one_thread()
    def fit(self, updates: int, generator: torch.Generator) -> None:
        tasks = [classes for classes in self._visits.values() if all(classes)]
        if not tasks:
            return
        share = max(1, BATCH // (2 * len(tasks)))
        labels = torch.tensor([0.0, 1.0]).repeat_interleave(share).repeat(len(tasks))
        for _ in range(updates):
            inputs = torch.cat(
                [rows.sample(share, generator)["inputs"] for classes in tasks for rows in classes]
            )
            logits = self.discriminator(inputs + INPUT_NOISE * torch.randn(inputs.shape, generator=generator))
            self._optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(logits, labels).backward()
            self._optimizer.step()
            self.discriminator.updates += 1

    @torch.no_grad()
    def bonus(self, rows: torch.Tensor) -> torch.Tensor:
        # A task with one class has no density ratio, so its bonus stays at zero.
        has_both = torch.tensor([all(classes) for classes in self._visits.values()])[rows[:, 0].long()]
        return has_both * self._weight * self.discriminator(rows[:, 1:]).clamp(-self._clip, self._clip)

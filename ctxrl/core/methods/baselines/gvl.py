"""Generative Value Learning (arXiv 2411.04549): a VLM's estimate of progress, as a bonus."""

from collections.abc import Callable
from typing import Self

import numpy as np
import torch

from ctxrl.core.episode import Episode
from ctxrl.core.finetune.context import Context
from ctxrl.core.finetune.reward import Reward
from ctxrl.core.methods.baselines.settings import BonusSettings
from ctxrl.core.protocols import ProgressJudge

FRAMES = 8


class GvlReward(Reward):
    def __init__(
        self, judge: ProgressJudge, frames_at: Callable[[Episode, np.ndarray], np.ndarray], weight: float
    ) -> None:
        """`frames_at` gives an episode's frames at some of its observations."""
        super().__init__()
        self._judge, self._frames_at, self._weight, self._judged = judge, frames_at, weight, 0

    @classmethod
    def create(cls, context: Context[BonusSettings]) -> Self:
        assert context.judge and context.frames_at
        return cls(context.judge, context.frames_at, context.settings.bonus_weight)

    @property
    def updates(self) -> int:
        return self._judged

    def add_episode(self, episode: Episode, own: bool = False) -> torch.Tensor:
        steps = episode.obs_steps
        rows = np.linspace(0, len(steps) - 1, FRAMES).round().astype(int)
        # Shown in order, frames get rising scores whatever they show.
        order = 1 + np.random.default_rng(episode.summary.seed).permutation(FRAMES - 1)
        progress = np.zeros(FRAMES)
        progress[order] = self._judge.progress(
            episode.summary.original_prompt, self._frames_at(episode, rows[[0, *order]])
        )
        self._judged += 1
        return torch.from_numpy(np.interp(steps, steps[rows], progress)).float()[:, None]

    def bonus(self, rows: torch.Tensor) -> torch.Tensor:
        return self._weight * rows[:, 0]

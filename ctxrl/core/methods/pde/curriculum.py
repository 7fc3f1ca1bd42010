"""How Prompt-Driven Exploration (arXiv 2607.08837) moves a pool's skill onto the original prompt."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from ctxrl.core.episode import Summary
from ctxrl.core.methods.pde.settings import CurriculumSettings
from ctxrl.core.protocols import Task

# The weights of log π(a|p) and log π(a|p₀). `mixed` is equation 8.
BACKPROP_WEIGHTS = {"mixed": (0.5, 0.5), "pool": (1.0, 0.0), "original": (0.0, 1.0)}


class Curriculum:
    """Which prompt each episode gets. Pools are frozen, and list their best prompt first."""

    def __init__(
        self, tasks: Sequence[Task], pools: Mapping[str, Sequence[str]], settings: CurriculumSettings
    ) -> None:
        self._names, self._settings = [task.name for task in tasks], settings
        size = {"curriculum": settings.pool_size, "best": 1, "original": 0}[settings.explore_with]
        self._pools = {name: list(pools.get(name, ()))[:size] for name in self._names}
        self.averages = torch.zeros(len(tasks), dtype=torch.float64)  # s̄ of each task

    def alpha(self, task: str) -> float:
        """The chance of the original prompt."""
        if not self._pools[task]:
            return 1.0
        if self._settings.explore_with == "best":
            return 0.0
        average = self.averages[self._names.index(task)].item()
        return min(max(average / self._settings.consolidation, self._settings.alpha_min), 1.0)  # (7)

    def prompt(self, task: Task, rng: np.random.Generator) -> str:
        if rng.random() < self.alpha(task.name):  # (5)
            return task.instruction
        pool = self._pools[task.name]
        return pool[rng.integers(len(pool))]

    def update(self, summaries: Sequence[Summary]) -> None:
        original = [summary for summary in summaries if summary.prompt == summary.original_prompt]
        for number, name in enumerate(self._names):
            if outcomes := [summary.success for summary in original if summary.task == name]:
                weight, rate = self._settings.ema_weight, sum(outcomes) / len(outcomes)
                self.averages[number] = weight * rate + (1 - weight) * self.averages[number]  # (6)


def mixed_log_prob(sent: torch.Tensor, original: torch.Tensor, backprop: str) -> torch.Tensor:
    sent_weight, original_weight = BACKPROP_WEIGHTS[backprop]
    return sent_weight * sent + original_weight * original  # (8)

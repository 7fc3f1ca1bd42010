"""A finetuning run's episodes: which come next, how many the budget allows, and the curve that they make."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from ctxrl.core.episode import Plan, Summary
from ctxrl.core.errors import CtxrlError
from ctxrl.core.evaluation import score
from ctxrl.core.finetune.settings import RECENT_EPISODES, LoopSettings
from ctxrl.core.protocols import Policy, Task
from ctxrl.core.rollout.engine import Rollouts

BASE_TASKS = "base_tasks"  # In a point of the curve, if the base policy played the round.

Point = dict[str, Any]
ChoosePrompt = Callable[[Task, np.random.Generator], str]


@dataclass
class Rounds:
    tasks: Sequence[Task]
    rollouts: Rollouts
    settings: LoopSettings
    seed: int
    stream: str
    played: list[Summary] = field(default_factory=list)
    curve: list[Point] = field(default_factory=list)
    spent: int = 0  # Environment steps.
    _counts: Counter[str] = field(default_factory=Counter)

    def play(
        self, policy: Policy, size: int, prompt: ChoosePrompt | None, tasks: Sequence[Task]
    ) -> list[Summary]:
        """One round, which the budget may cut short. Without `prompt`, it is a round of the base policy."""
        plans, summaries = self._plans(size, tasks), list[Summary]()
        if prompt:
            plans = [replace(plan, prompt=prompt(plan.task, plan.rng(-1))) for plan in plans]
        longest = max(plan.task.max_steps for plan in plans)
        while len(summaries) < size and self.spent < self.settings.steps:
            # No more at once than could all run their full length, and pass the budget by under one episode.
            wave = plans[len(summaries) :][: math.ceil((self.settings.steps - self.spent) / longest)]
            # Later rounds rest on these outcomes, so even an error must stay as it is on resuming.
            summaries += self._note(self.rollouts.run(wave, policy, retry_stored_errors=False))
        original = score([summary for summary in summaries if summary.prompt == summary.original_prompt])
        pooled = score([summary for summary in summaries if summary.prompt != summary.original_prompt])
        self.curve.append(
            original
            | {"env_steps": self.spent, "played": len(self.played)}
            | ({"pool_success_rate": pooled["success_rate"]} if pooled["episodes"] else {})
            | ({} if prompt else {BASE_TASKS: [task.name for task in tasks]})
        )
        return summaries

    def resume(self, curve: Sequence[Point]) -> Iterator[tuple[Point, list[Summary]]]:
        """Each round after the first, which has just been read from the store by playing it."""
        self.curve = list(curve[:1])
        for point in curve[1:]:
            tasks = [task for task in self.tasks if task.name in point.get(BASE_TASKS, [task.name])]
            summaries = []
            for plan in self._plans(point["played"] - len(self.played), tasks):
                if not (summary := self.rollouts.store.find(plan.task.name, plan.index)):
                    raise CtxrlError(f"cannot resume: episode {plan.index} of {plan.task.name} is missing")
                summaries.append(summary)
            self.curve.append(point)
            yield point, self._note(summaries)

    def share_used(self) -> float:
        """Of the steps or of the iterations, whichever run out first."""
        rounds = (len(self.curve) - 1) / (self.settings.iterations or math.inf)
        return max(self.spent / self.settings.steps, rounds)

    def is_over(self) -> bool:
        counted = (
            each for each in reversed(self.played) if each.labelled and each.prompt == each.original_prompt
        )
        rate = sum(summary.success for summary in islice(counted, RECENT_EPISODES)) / RECENT_EPISODES
        return self.share_used() >= 1 or rate >= (self.settings.until or math.inf)

    def _note(self, summaries: list[Summary]) -> list[Summary]:
        self.played += summaries
        self.spent += sum(summary.steps for summary in summaries)
        self._counts.update(summary.task for summary in summaries)
        return summaries

    def _plans(self, size: int, tasks: Sequence[Task]) -> list[Plan]:
        limited = [task.within(self.settings.time_limit) for task in tasks]
        plans, counts = [], self._counts.copy()
        for number in range(len(self.played), len(self.played) + size):
            task = limited[number % len(limited)]
            plans.append(Plan(task, counts[task.name], self.seed, task.instruction, stream=self.stream))
            counts[task.name] += 1
        return plans

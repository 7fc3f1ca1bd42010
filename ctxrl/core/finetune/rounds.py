"""A finetuning run's episodes: which come next, how many the budget allows, and the curve that they make."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from ctxrl.core.episode import REPLAY, Plan, Summary
from ctxrl.core.errors import CtxrlError
from ctxrl.core.evaluation import score
from ctxrl.core.finetune.settings import RECENT_EPISODES, LoopSettings
from ctxrl.core.protocols import Demonstrator, Policy, Task
from ctxrl.core.rollout.engine import Rollouts

# In a point of the curve.
BASE_TASKS = "base_tasks"  # If the base policy played the round under the original prompts.
TASKS = "tasks"  # Otherwise, unless they took turns: one for each episode.
LOOKED_BY = "looked_by"  # If the round looked for first successes: replay or search.

Point = dict[str, Any]
ChoosePrompt = Callable[[Task, np.random.Generator], str]


def is_learners(point: Point) -> bool:
    """Whether the policy that is being finetuned played that round."""
    return BASE_TASKS not in point and LOOKED_BY not in point


@dataclass
class Rounds:
    tasks: Sequence[Task]
    rollouts: Rollouts
    settings: LoopSettings
    seed: int
    stream: str
    notes_other_goals: bool = False
    played: list[Summary] = field(default_factory=list)
    curve: list[Point] = field(default_factory=list)
    spent: int = 0  # Environment steps.
    _counts: Counter[str] = field(default_factory=Counter)

    def play(
        self, policy: Policy | Demonstrator, size: int, prompt: ChoosePrompt | None, tasks: Sequence[Task]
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
        original = score([summary for summary in summaries if _is_trial(summary)])
        pooled = score([summary for summary in summaries if summary.prompt != summary.original_prompt])
        names = [task.name for task in tasks]
        self.curve.append(
            original
            | {"env_steps": self.spent, "played": len(self.played)}
            | ({"pool_success_rate": pooled["success_rate"]} if pooled["episodes"] else {})
            | ({BASE_TASKS: names} if not prompt else {} if tasks is self.tasks else {TASKS: names})
        )
        return summaries

    def resume(self, curve: Sequence[Point]) -> Iterator[tuple[Point, list[Summary]]]:
        """Each round after the first, which has just been read from the store by playing it."""
        self.curve = list(curve[:1])
        by_name = {task.name: task for task in self.tasks}
        for point in curve[1:]:
            tasks = [by_name[name] for name in point.get(TASKS) or point.get(BASE_TASKS) or by_name]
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
        counted = (each for each in reversed(self.played) if each.labelled and _is_trial(each))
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
            plan = Plan(task, counts[task.name], self.seed, task.instruction, stream=self.stream)
            plans.append(replace(plan, other_tasks=self._neighbours(task)))
            counts[task.name] += 1
        return plans

    def _neighbours(self, task: Task) -> tuple[Task, ...]:
        if not (self.notes_other_goals and task.scene):
            return ()
        return tuple(each for each in self.tasks if each.scene == task.scene and each.goals != task.goals)


def _is_trial(summary: Summary) -> bool:
    """Of a policy under the original prompt, which is what a success rate is about."""
    return summary.prompt == summary.original_prompt and summary.policy != REPLAY

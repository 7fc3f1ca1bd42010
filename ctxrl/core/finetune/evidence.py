"""What a run's own episodes say: whether finetuning beat the base policy, and at which point it was best."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

from ctxrl.core.comparison import unpaired_interval
from ctxrl.core.episode import Summary
from ctxrl.core.evaluation import wilson_interval
from ctxrl.core.finetune.settings import RECENT_EPISODES
from ctxrl.core.protocols import Task

RECENT_OF_EACH_TASK, RECENT_SHARE = 6, 0.25
BORROWED_EPISODES = 4  # What the other tasks' rate counts for in one task's, since each has few episodes.
# Chances that one policy is better than another.
CONVINCING, CLEAR, CERTAIN = 0.75, 0.9, 0.95

Episodes = Sequence[Summary]


def belief(episodes: Episodes, others: Episodes = ()) -> NormalDist:
    """Of the success rate: a Beta posterior's mean and deviation. A crash counts as a failure."""
    borrowed = min(BORROWED_EPISODES, len(others))
    successes = 1 + _successes(episodes) + borrowed * _successes(others) / max(len(others), 1)
    total = 2 + len(episodes) + borrowed
    mean = successes / total
    return NormalDist(mean, math.sqrt(mean * (1 - mean) / (total + 1)))


def chance_better(first: NormalDist, second: NormalDist) -> float:
    return 1 - (first - second).cdf(0)


class Evidence:
    """A policy sees only the prompt, so tasks with the same instruction are judged together."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._tasks, self._tuned_episodes = tasks, 0
        self.base: list[Summary] = []
        self.latest: list[Summary] = []  # The finetuned policy's recent episodes, since its last cloning.
        self.peak: list[Summary] = []  # The best that those have ever looked.

    def add_base(self, episodes: Episodes) -> None:
        self.base += _counted(episodes)

    def add_tuned(self, episodes: Episodes, newly_cloned: bool) -> None:
        counted = _counted(episodes)
        self._tuned_episodes += len(counted)
        window = max(
            RECENT_EPISODES, RECENT_OF_EACH_TASK * len(self._tasks), int(RECENT_SHARE * self._tuned_episodes)
        )
        self.latest = [*([] if newly_cloned else self.latest), *counted][-max(window, len(counted)) :]
        latest, peak = belief(self.latest), belief(self.peak)
        if not self.peak or latest.mean - latest.stdev >= peak.mean - peak.stdev:
            self.peak = self.latest

    def has_declined(self) -> bool:
        """The best of many windows is partly luck, so the latest policy gets the benefit of the doubt."""
        return chance_better(belief(self.peak), belief(self.latest)) > CLEAR

    def best(self) -> Episodes:
        return self.peak if self.has_declined() else self.latest

    def improved(self) -> list[Task]:
        """The tasks on which the finetuned policy should replace the base."""
        best = self.best()
        needed = 0.5 if chance_better(belief(best), belief(self.base)) > CONVINCING else CONVINCING
        return [task for task, chance in self._chances().items() if best and chance > needed]

    def in_doubt(self) -> list[Task]:
        """The undecided tasks, if the base has played them less than the finetuned policy has."""
        doubted = [task for task, chance in self._chances().items() if 1 - CERTAIN < chance < CERTAIN]
        names = {task.name for task in doubted}
        base, tuned = (sum(each.task in names for each in side) for side in (self.base, self.latest))
        return doubted if base < tuned else []

    def change(self, after: Episodes, replaced: Sequence[Task]) -> dict[str, Any]:
        """For the run's result."""
        by_task: dict[str, tuple[list[Summary], list[Summary]]] = defaultdict(lambda: ([], []))
        for side, episodes in enumerate((self.base, after)):
            for episode in episodes:
                by_task[episode.task][side].append(episode)
        per_task = {
            task.name: _change(*by_task[task.name])
            | {"handed_on": "finetuned" if task in replaced else "base"}
            for task in self._tasks
        }
        return _change(self.base, after) | {"per_task": per_task}

    def _chances(self) -> dict[Task, float]:
        def about(task: Task, episodes: Episodes) -> NormalDist:
            own = [each for each in episodes if each.prompt == task.instruction]
            return belief(own, [each for each in episodes if each.prompt != task.instruction])

        best = self.best()
        return {task: chance_better(about(task, best), about(task, self.base)) for task in self._tasks}


def _counted(episodes: Episodes) -> list[Summary]:
    own_words = [each for each in episodes if each.prompt == each.original_prompt]
    return [each for each in own_words if each.labelled or each.outcome == "error"]


def _successes(episodes: Episodes) -> int:
    return sum(each.success for each in episodes)


def _change(before: Episodes, after: Episodes) -> dict[str, Any]:
    counts = {"before": (_successes(before), len(before)), "after": (_successes(after), len(after))}
    scores: dict[str, Any] = {
        side: {
            "success_rate": successes / episodes if episodes else None,
            "ci95": list(wilson_interval(successes, episodes)),
            "successes": successes,
            "episodes": episodes,
        }
        for side, (successes, episodes) in counts.items()
    }
    if not (before and after):
        return scores | {"difference": None, "ci95": [-1.0, 1.0]}
    return scores | {
        "difference": scores["after"]["success_rate"] - scores["before"]["success_rate"],
        "ci95": list(unpaired_interval(*counts["before"], *counts["after"])),
    }

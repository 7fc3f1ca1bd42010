"""Where `auto` spends its next episodes: on which tasks, and how a task with no success looks for one."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ctxrl.core.episode import REPLAY, Summary
from ctxrl.core.finetune.context import PriorData
from ctxrl.core.finetune.evidence import belief
from ctxrl.core.methods.auto.examples import tells_poses
from ctxrl.core.methods.auto.replay import Source, related
from ctxrl.core.methods.auto.successes import Successes
from ctxrl.core.nets.vision import without_frames
from ctxrl.core.protocols import Supervisor, Task, Trial

Way = Literal["replay", "search", "plain"]  # In order of preference.

TRIES = 2  # Of each source or prompt.
MOST_EPISODES = {"replay": 8, "search": 40}  # For each task.


def way_of(summary: Summary) -> Way:
    if summary.policy == REPLAY:
        return "replay"
    return "plain" if summary.prompt == summary.original_prompt else "search"


def shared_out(tasks: Sequence[Task], recent: Sequence[Summary], size: int) -> list[Task]:
    """A task for each episode. The nearer its success rate is to 0 or 1, the fewer a task gets."""
    rates = np.array([belief([each for each in recent if each.task == task.name]).mean for task in tasks])
    weights, counts = (rates * (1 - rates)) ** 2, np.zeros(len(tasks))
    had = Counter(each.task for each in recent)
    for _ in range(size):
        counts[np.argmax(weights / (counts + [had[task.name] + 0.5 for task in tasks]))] += 1
    return [task for task, count in zip(tasks, counts, strict=True) for _ in range(int(count))]


@dataclass
class FirstSuccesses:
    """Every choice follows from the episodes played, so a resumed run makes the same ones."""

    tasks: Sequence[Task]
    prior: PriorData
    successes: Successes
    proposer: Supervisor | None
    may_replay: bool

    def next_round(self, played: Sequence[Summary]) -> tuple[dict[Task, Source], dict[Task, str]]:
        """The tasks for which a replay is the best bet, and those for which a reworded prompt is."""
        replays, prompts, solved = {}, {}, self.successes.solved(played)
        for task in (task for task in self.tasks if task.name not in solved):
            for way in self._ways_by_promise(task, played):
                tried = [each for each in played if (each.task, way_of(each)) == (task.name, way)]
                if way == "plain":
                    break
                if len(tried) >= MOST_EPISODES[way]:
                    continue
                if way == "replay" and (sources := self._sources(task, played)):
                    replays[task] = sources[len(tried) // TRIES % len(sources)]
                    break
                if way == "search" and (prompt := self._prompt(task, tried)):
                    prompts[task] = prompt
                    break
        return replays, prompts

    def _ways_by_promise(self, task: Task, played: Sequence[Summary]) -> list[Way]:
        def promise(way: Way) -> float:
            """That replays or prompts pay on other tasks is a lead. That other tasks are easy is not."""
            episodes = [each for each in played if way_of(each) == way]
            others = [each for each in episodes if each.task != task.name and way != "plain"]
            return belief([each for each in episodes if each.task == task.name], others).mean

        ways: list[Way] = ["replay", "search", "plain"]
        return sorted(ways, key=promise, reverse=True)

    def _sources(self, task: Task, played: Sequence[Summary]) -> list[Source]:
        if not (self.may_replay and task.goals):
            return []
        known = {each.name: each for each in (*self.prior.rehearsed_tasks, *self.tasks)}
        latest = {each.task: each for each in played if each.success}.values()
        episodes = [*self.prior.rehearsal, *self.successes.earlier, *map(self.successes.read, latest)]
        usable = [each for each in episodes if each.summary.success and each.summary.task in known]
        return related(task, [without_frames(each) for each in usable if tells_poses(each)], known)

    def _prompt(self, task: Task, tried: Sequence[Summary]) -> str | None:
        if not self.proposer or task.name in self.prior.pools:  # The user's own search has found nothing.
            return None
        counts = Counter([task.instruction, *(each.prompt for each in tried)])
        history = [Trial(task.name, prompt, 0, episodes) for prompt, episodes in counts.items()]
        return next(iter(self.proposer.propose(task, history, 1)), None)

"""The successes that a run has for its tasks, from wherever they came."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ctxrl.core.episode import Episode, Summary
from ctxrl.core.finetune.context import PriorData
from ctxrl.core.protocols import Task
from ctxrl.core.utils.frames import select


@dataclass
class Successes:
    prior: PriorData
    tasks: Sequence[Task]
    read: Callable[[Summary], Episode]

    def __post_init__(self) -> None:
        self._by_name = {task.name: task for task in self.tasks}
        self.earlier = [each for each in self.prior.episodes if self.prior.worth_cloning(each.summary)]
        counted = {each.summary for each in self.earlier}
        rehearsed = [each for each in self.prior.rehearsal if each.summary not in counted]
        self.demonstrations = [each for each in rehearsed if self._demonstrates(each.summary)]

    def own(self, played: Sequence[Summary]) -> Iterator[Episode]:
        """The run's successes, and each episode that reached another of its tasks' goals, up to there."""
        for summary in played:
            if summary.success:
                yield self.read(summary)
            for name, steps in summary.other_goals.items():
                yield _credited(self.read(summary), self._by_name[name], steps)

    def count(self, played: Sequence[Summary]) -> int:
        return sum(summary.success + len(summary.other_goals) for summary in played)

    def solved(self, played: Sequence[Summary]) -> set[str]:
        """The tasks that have at least one."""
        summaries = [*(each.summary for each in (*self.earlier, *self.demonstrations)), *played]
        credited = {name for summary in played for name in summary.other_goals}
        return {summary.task for summary in summaries if summary.success} | credited

    def _demonstrates(self, summary: Summary) -> bool:
        return summary.task in self._by_name and summary.success and summary.prompt == summary.original_prompt


def _credited(episode: Episode, task: Task, steps: int) -> Episode:
    summary = replace(
        episode.summary, task=task.name, original_prompt=task.instruction, outcome="success", steps=steps
    )
    (rows,) = (episode.obs_steps < steps).nonzero()
    obs = {key: select(values, rows) for key, values in episode.obs.items()}
    actions, states = episode.actions[:steps], episode.states[:steps]
    return Episode(summary, episode.init_state, actions, states, episode.obs_steps[rows], obs)

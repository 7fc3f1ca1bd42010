"""Running a fixed number of episodes, and what their outcomes say."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from ctxrl.core.episode import EpisodeStore, Plan, Summary
from ctxrl.core.errors import UsageError
from ctxrl.core.protocols import Demonstrator, Policy, Task
from ctxrl.core.rollout.engine import Rollouts
from ctxrl.core.utils.progress import progress

log = logging.getLogger(__name__)

MOST_EPISODES = 1_000_000
Z_95 = NormalDist().inv_cdf(0.975)


def plan_episodes(
    tasks: Sequence[Task], episodes: int, seed: int, prompt: str | None, evaluation: bool
) -> list[Plan]:
    if len(tasks) * episodes > MOST_EPISODES:
        raise UsageError(
            f"{len(tasks)} tasks × {episodes} episodes is over the limit of {MOST_EPISODES:,} a run"
        )
    return [
        Plan(task, index, seed, prompt or task.instruction, evaluation)
        for task in tasks
        for index in range(episodes)
    ]


def run_counted(rollouts: Rollouts, plans: Sequence[Plan], policy: Policy | Demonstrator) -> list[Summary]:
    """The summaries of `plans`, and then of any attempts that were aborted on the way."""
    with progress("episodes", len(plans)) as update:
        episodes = successes = 0

        def count(summary: Summary) -> None:
            nonlocal episodes, successes
            episodes, successes = episodes + 1, successes + summary.success
            update(episodes, f"({successes} succeeded)")

        return rollouts.run(plans, policy, count) + rollouts.store.aborted()


def warn_of_one_start(store: EpisodeStore, summaries: Sequence[Summary], tasks: Sequence[Task]) -> list[str]:
    """Returns the simulated tasks whose episodes all began alike, as when a seed is ignored."""
    alike = []
    for task in (task for task in tasks if not task.official_starts):
        own = [summary for summary in summaries if summary.task == task.name and summary.labelled]
        own = [summary for summary in own if not summary.labelled_by]  # A real arm always begins at home.
        starts = (store.read(summary).init_state for summary in own)
        first = next(starts, np.empty(0))
        if len(own) > 1 and first.size and all(np.array_equal(first, start) for start in starts):
            log.warning("every episode of %s began alike, so it may ignore reset(seed=)", task.name)
            alike.append(task.name)
    return alike


def wilson_interval(successes: float, episodes: float) -> tuple[float, float]:
    if not episodes:
        return 0.0, 1.0
    centre = successes + Z_95**2 / 2
    spread = Z_95 * math.sqrt(successes * (episodes - successes) / episodes + Z_95**2 / 4)
    low, high = ((centre + side * spread) / (episodes + Z_95**2) for side in (-1, 1))
    return (low if successes else 0.0), (high if successes < episodes else 1.0)


def start_of(summary: Summary) -> tuple[str, int]:
    """Equal for episodes that began in the same official start state."""
    return summary.task, summary.index if summary.official_start is None else summary.official_start


def score(summaries: Sequence[Summary]) -> dict[str, Any]:
    """Errors are counted apart, and `success_bounds` takes them first as failures, then as successes."""
    counted = [summary for summary in summaries if summary.labelled]
    episodes, successes = len(counted), sum(summary.success for summary in counted)
    errors = sum(summary.outcome == "error" for summary in summaries)
    # Playing a start state again tells nothing new of the others, so it must not narrow the interval.
    starts = len(set(map(start_of, counted))) if any(each.evaluation for each in counted) else episodes
    tried = episodes + errors
    return {
        "success_rate": successes / episodes if episodes else None,
        "ci95": list(wilson_interval(successes * starts / max(episodes, 1), starts)),
        "success_bounds": [successes / tried, (successes + errors) / tried] if tried else [0.0, 1.0],
        "successes": successes,
        "episodes": episodes,
        "start_states": starts,
        "errors": errors,
        "env_steps": sum(summary.steps for summary in summaries),
        **_on_a_robot(summaries),
    }


def _on_a_robot(summaries: Sequence[Summary]) -> dict[str, int]:
    """What a rate on a real robot leaves out, and how many labels were changed. Empty for a simulator."""
    outcomes = Counter(summary.outcome for summary in summaries)
    counts = {
        "aborted": outcomes["aborted"],
        "discarded": outcomes["discarded"],
        "unlabelled": outcomes["unknown"],
        "corrections": sum(summary.corrections for summary in summaries),
    }
    return counts if any(counts.values()) or any(summary.labelled_by for summary in summaries) else {}


def score_by_task(summaries: Sequence[Summary]) -> dict[str, Any]:
    by_task = defaultdict(list)
    for summary in summaries:
        by_task[summary.task].append(summary)
    per_task = {task: score(group) | {"prompt": group[0].prompt} for task, group in by_task.items()}
    return score(summaries) | {"per_task": per_task}


def tally(summaries: Sequence[Summary]) -> dict[str, Any]:
    """The contents of a store, errors included."""
    scored = score(summaries)
    return {
        "episodes": len(summaries),
        "steps": scored["env_steps"],
        "successes": scored["successes"],
        "errors": scored["errors"],
        "tasks": sorted({summary.task for summary in summaries}),
        **_on_a_robot(summaries),
    }


def tier(base_rate: float) -> str:
    """PDE's grouping of tasks, by the base policy's success."""
    return "hard" if base_rate < 0.1 else "medium" if base_rate < 0.8 else "easy"


def score_by_tier(summaries: Sequence[Summary], base_rates: Mapping[str, float]) -> dict[str, Any]:
    tiers = {}
    for name in ("hard", "medium", "easy"):
        if group := [summary for summary in summaries if tier(base_rates[summary.task]) == name]:
            tiers[name] = score(group) | {"tasks": list(dict.fromkeys(summary.task for summary in group))}
    return tiers

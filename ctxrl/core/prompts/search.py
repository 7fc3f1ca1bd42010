"""PDE's discovery stage (arXiv 2607.08837): try prompts on a frozen policy, and pool those that succeed."""

import logging
from collections.abc import Sequence

from ctxrl.core.episode import Plan, Summary
from ctxrl.core.progress import progress
from ctxrl.core.protocols import Policy, Supervisor, Task, Trial
from ctxrl.core.rollout import Rollouts
from ctxrl.core.settings import SearchSettings

log = logging.getLogger(__name__)

GOOD_RATE = 0.5  # With a prompt this good, more of its successes are cheaper than looking for a better one.
LEADER_SHARE = 3  # The best prompt so far gets the rollouts of this many new ones.


def search(
    task: Task,
    policy: Policy,
    supervisor: Supervisor,
    rollouts: Rollouts,
    settings: SearchSettings,
    seed: int,
) -> list[Summary]:
    """Every episode of one task's search. A repeated search finds its earlier episodes in the store."""
    played: list[Summary] = []
    with progress("successes", settings.enough) as update:

        def play(prompts: list[str]) -> None:
            repeated = [prompt for prompt in prompts for _ in range(settings.rollouts)]
            plans = [Plan(task, index, seed, prompt) for index, prompt in enumerate(repeated, len(played))]
            played.extend(rollouts.run(plans, policy))
            for trial in trials(played):
                if trial.prompt in prompts:
                    log.info("%3d/%-3d %s", trial.successes, trial.episodes, trial.prompt)
            update(sum(summary.success for summary in played), f"({len(played)} episodes)")

        play([task.instruction])
        for _ in range(settings.rounds):
            history = trials(played)
            if sum(trial.successes for trial in history) >= settings.enough:
                break
            leader = pool(history)[:1]
            settled = any(trial.successes >= GOOD_RATE * trial.episodes for trial in leader)
            prompts = [] if settled else supervisor.propose(task, history, settings.candidates)
            prompts += [trial.prompt for trial in leader] * LEADER_SHARE
            if not prompts:
                break
            play(prompts)
    return played


def trials(summaries: Sequence[Summary]) -> list[Trial]:
    """How each prompt has fared, in the order first tried."""
    outcomes: dict[tuple[str, str], list[bool]] = {}
    for summary in summaries:
        if summary.labelled:
            outcomes.setdefault((summary.task, summary.prompt), []).append(summary.success)
    return [Trial(task, prompt, sum(found), len(found)) for (task, prompt), found in outcomes.items()]


def pool(history: Sequence[Trial]) -> list[Trial]:
    """The prompts with any success, best posterior mean first."""
    admitted = [trial for trial in history if trial.successes > 0]
    return sorted(admitted, key=lambda trial: -(trial.successes + 1) / (trial.episodes + 2))

"""Trying a user's own task and policy once, so that a mistake in either shows before anything is written."""

from collections.abc import Sequence

from ctxrl.backends.policies import runs_users_code
from ctxrl.backends.workers.local import LocalWorkers
from ctxrl.core.episode import Plan
from ctxrl.core.errors import CtxrlError, UsageError
from ctxrl.core.protocols import Arrays, Demonstrator, Policy, Task, View
from ctxrl.core.rollout.engine import RunningEpisode, decide
from ctxrl.core.rollout.jobs import FirstObservation, run_alone
from ctxrl.pipeline.options import RolloutOptions


def try_out(
    tasks: Sequence[Task],
    policy: Policy | Demonstrator,
    view: View,
    options: RolloutOptions,
    workers: LocalWorkers,
) -> None:
    def begin(task: Task, seen: View) -> Arrays:
        where = task.definition.file if task.definition else task.name
        start = 0 if task.definition and task.official_starts else None
        try:
            return run_alone(FirstObservation(task, seen, start), workers, f"cannot simulate {where}")
        except CtxrlError as error:
            raise UsageError(str(error)) from None

    # Those that come from an artifact have run before.
    for task in (task for task in tasks if task.definition and options.task):
        begin(task, View())
    if not isinstance(policy, Demonstrator) and runs_users_code(policy):
        task = tasks[0]
        plan = Plan(task, 0, options.seed, options.prompt or task.instruction)
        ((_, actions),) = decide(policy, {0: begin(task, view)}, {0: RunningEpisode(plan)})
        if actions.shape[1] != task.action_size:
            raise UsageError(
                f"{options.policy or 'the policy'} gives actions of size {actions.shape[1]}, "
                f"but {task.name} takes {task.action_size}"
            )

"""List tasks, with their indices and instructions."""

from typing import Any

from ctxrl.backends.sims.libero import catalog
from ctxrl.backends.tasks import demonstrator, resolve_tasks
from ctxrl.core.errors import UsageError
from ctxrl.core.protocols import Task
from ctxrl.pipeline.commands import TasksOptions


def tasks(options: TasksOptions) -> dict[str, Any]:
    if options.bddl:
        found = resolve_tasks(options.suites)
        if len(found) != 1 or not found[0].scene:
            raise UsageError("--bddl takes one LIBERO task, such as libero_goal/5")
        return {"bddl": catalog.problem(found[0]).text}
    listed = [
        {
            "task": task.name,
            "alias": catalog.alias(task.name),
            "instruction": task.instruction,
            "instruction_source": task.instruction_source,
            "max_steps": task.max_steps,
            "scripted": _is_scripted(task),
        }
        for task in resolve_tasks(options.suites or [*catalog.installed_suites(), "robosuite"])
    ]
    return {"tasks": [entry for entry in listed if entry["scripted"] or not options.scripted]}


def _is_scripted(task: Task) -> bool:
    try:
        demonstrator([task])
    except UsageError:
        return False
    return True

from typing import Annotated, Any

from ctxrl.cli.options import POSITIONAL, Text
from ctxrl.core.settings import Settings, setting


class Options(Settings):
    suites: Annotated[list[Text], POSITIONAL] = setting([], "Suites or tasks to list. By default, all.")
    scripted: bool = setting(False, "List only what the scripted demonstrator can do.")


def run(options: Options) -> dict[str, Any]:
    """List tasks, with their indices and instructions."""
    from ctxrl.backends.envs.libero import catalog
    from ctxrl.backends.envs.libero.scripted import refusal

    listed = []
    for task in (
        task for spec in options.suites or catalog.installed_suites() for task in catalog.resolve(spec)
    ):
        suite = task.name.partition("/")[0]
        entry = {
            "task": task.name,
            "alias": f"{suite}/{catalog.task_names(suite).index(task.name)}",
            "instruction": task.instruction,
            "instruction_source": task.instruction_source,
            "max_steps": task.max_steps,
            "scripted": refusal(task) is None,
        }
        listed += [entry] if entry["scripted"] or not options.scripted else []
    return {"tasks": listed}


def show(result: dict[str, Any]) -> str:
    return "\n".join(f"{task['task']}\t{task['alias']}\t{task['instruction']}" for task in result["tasks"])

"""Environments by task name."""

from collections.abc import Iterable
from typing import Any

from ctxrl.backends.envs.libero import backend as built_in
from ctxrl.backends.plugins import find_plugin
from ctxrl.core.protocols import Env, Task, View


def _backend(spec: str) -> Any:
    prefix = spec.partition("/")[0]
    return built_in if prefix.startswith("libero_") else find_plugin("envs", prefix) or built_in


def resolve_tasks(specs: Iterable[str]) -> list[Task]:
    """Every task that the specs name, once each and in order."""
    stripped = [spec.strip() for spec in specs]
    return list(dict.fromkeys(task for spec in stripped for task in _backend(spec).resolve(spec)))


def make_env(task: Task, view: View) -> Env:
    return _backend(task.name).make(task, view)


def benchmark_instructions(tasks: Iterable[Task]) -> list[str]:
    """What a checkpoint for these tasks was probably trained on, when it does not say."""
    backends = dict.fromkeys(_backend(task.name) for task in tasks)
    return [text for backend in backends for text in getattr(backend, "instructions", list)()]

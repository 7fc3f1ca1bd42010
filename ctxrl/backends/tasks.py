"""Simulators and robots by task name. Each is imported only when a task names it."""

import importlib
import pkgutil
import re
from collections.abc import Iterable, Sequence
from typing import Protocol, cast, runtime_checkable

from ctxrl.backends.plugins import find_plugin
from ctxrl.core.errors import UsageError
from ctxrl.core.protocols import Demonstrator, Env, Task, View
from ctxrl.core.rollout.real_robot import RobotDriver

# By the first word of a task's name. Any other name is a plugin's, or else LIBERO's to refuse.
SIMULATORS = ("libero", "robosuite", "gym")
ROBOTS = {"widowx": "ctxrl.backends.robots.widowx.driver:WidowX"}


class Simulator(Protocol):
    """Usually a module."""

    def resolve(self, spec: str) -> list[Task]: ...

    def make(self, task: Task, view: View) -> Env: ...


@runtime_checkable
class HasDemonstrator(Protocol):
    def demonstrator(self, tasks: Sequence[Task]) -> Demonstrator: ...


@runtime_checkable
class HasInstructions(Protocol):
    def instructions(self) -> list[str]:
        """What a checkpoint for this simulator was probably trained on, when it does not say."""


def robot_driver(spec: str) -> RobotDriver | None:
    """For an address such as widowx://HOST:PORT."""
    scheme = re.split("[/:]", spec)[0]
    if scheme in ROBOTS:
        return pkgutil.resolve_name(ROBOTS[scheme])(spec)
    return plugin(spec) if "://" in spec and (plugin := find_plugin("robots", scheme)) else None


def _simulator(spec: str) -> Simulator:
    prefix = "libero" if spec.endswith(".bddl") else re.split("[/:]", spec)[0]
    name = "libero" if prefix.startswith("libero_") else prefix
    if name not in SIMULATORS and (plugin := find_plugin("envs", prefix)):
        return plugin
    module = f"ctxrl.backends.sims.{name if name in SIMULATORS else 'libero'}.backend"
    return cast(Simulator, importlib.import_module(module))


def resolve_tasks(specs: Iterable[str]) -> list[Task]:
    """Every task that the specs name, once each and in order. A robot's has no instruction yet."""
    tasks: list[Task] = []
    for spec in map(str.strip, specs):
        tasks += [driver.task("")] if (driver := robot_driver(spec)) else _simulator(spec).resolve(spec)
    return list(dict.fromkeys(tasks))


def make_env(task: Task, view: View) -> Env:
    if robot_driver(task.name):  # Workers would retry its episodes, or replay stored states on it.
        raise UsageError(
            f"{task.name} is a real arm: only collect, search-prompts, finetune and eval drive it"
        )
    return _simulator(task.name).make(task, view)


def demonstrator(tasks: Sequence[Task]) -> Demonstrator:
    """The `scripted` policy."""
    if not tasks:
        raise UsageError("the scripted demonstrator reads the simulator, so it cannot be served or trained")
    simulator, *others = dict.fromkeys(_simulator(task.name) for task in tasks)
    if others:
        raise UsageError("the scripted demonstrator takes the tasks of one simulator at a time")
    if robot_driver(tasks[0].name) or not isinstance(simulator, HasDemonstrator):
        raise UsageError(f"there is no scripted demonstrator for {tasks[0].name}")
    return simulator.demonstrator(tasks)


def benchmark_instructions(tasks: Iterable[Task]) -> list[str]:
    simulators = dict.fromkeys(_simulator(task.name) for task in tasks if not robot_driver(task.name))
    return [text for each in simulators if isinstance(each, HasInstructions) for text in each.instructions()]

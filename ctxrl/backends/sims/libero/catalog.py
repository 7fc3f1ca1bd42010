"""LIBERO's tasks by name, read without starting a simulator."""

import functools
import io
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ctxrl.backends.sims.libero import starts
from ctxrl.backends.sims.libero.bddl import Predicate, Problem, parse
from ctxrl.backends.sims.libero.libraries import import_benchmark
from ctxrl.backends.sims.panda import ACTION_CONVENTION
from ctxrl.backends.sims.panda.libraries import physics, unattended
from ctxrl.backends.sims.robosuite.backend import TASKS as ROBOSUITE_TASKS
from ctxrl.core.episode import derive_seed
from ctxrl.core.errors import UsageError, unknown
from ctxrl.core.files import read_text
from ctxrl.core.object_poses import MAX_OBJECTS, TABLE
from ctxrl.core.protocols import Definition, Goal, Task
from ctxrl.datasets import own_tasks

# The step limits of openpi's evaluation. A LIBERO-PRO suite has its parent's.
_STANDARD = {"libero_spatial": 220, "libero_object": 280, "libero_goal": 300, "libero_10": 520}
STEP_LIMITS = {
    **_STANDARD,
    "libero_90": 400,
    **{f"{suite}_{kind}": limit for suite, limit in _STANDARD.items() for kind in ("task", "swap", "object")},
}
OFFICIAL_STARTS = 50
HAND_SPEEDS = (0.012,) * 3 + (0.11,) * 3  # About a quarter of the 5 cm and 0.5 radians that are asked for.

# Moving parts are visible in a scene, but the task file names only whole fixtures.
_PARTS = {"microwave": ("door", "handle"), "cabinet": ("drawer", "handle"), "stove": ("knob", "burner")}


@functools.cache
def _suite(name: str) -> Any:
    benchmarks = import_benchmark().get_benchmark_dict()
    if name not in benchmarks:
        raise UsageError(f"the installed LIBERO lacks {name}; ctxrl's 'libero' extra includes LIBERO-PRO")
    with unattended():
        return benchmarks[name]()


def _locate(task_name: str) -> tuple[Any, int]:
    suite_name, _, stem = task_name.partition("/")
    suite = _suite(suite_name)
    return suite, suite.get_task_names().index(stem)


def task_names(suite: str) -> list[str]:
    return [f"{suite}/{stem}" for stem in _suite(suite).get_task_names()]


def alias(task_name: str) -> str:
    """`suite/index`. Another backend's task has only its name."""
    suite = task_name.partition("/")[0]
    return f"{suite}/{_locate(task_name)[1]}" if suite in STEP_LIMITS else task_name


def installed_suites() -> list[str]:
    return [suite for suite in STEP_LIMITS if suite in import_benchmark().get_benchmark_dict()]


def resolve(spec: str) -> list[Task]:
    """The tasks that `suite`, `suite/index`, `suite/name`, a BDDL file or a folder of them stands for."""
    suite, _, which = spec.partition("/")
    if spec.endswith(".bddl"):
        return [_describe_file(Path(spec).expanduser())]
    if suite == own_tasks.SUITE:
        return [_describe_own(spec)]
    if suite not in STEP_LIMITS and (files := sorted(Path(spec).expanduser().glob("[!.]*.bddl"))):
        return [_describe_file(path) for path in files]
    if suite in STEP_LIMITS:
        names = task_names(suite)
        if not which:
            return [_describe(name) for name in names]
        if spec in names:
            return [_describe(spec)]
        if re.fullmatch(r"-?[0-9]{1,9}", which):
            if not 0 <= int(which) < len(names):
                raise UsageError(f"unknown task {spec!r}; {suite} has {suite}/0 to {suite}/{len(names) - 1}")
            return [_describe(names[int(which)])]
        raise unknown("task", spec, names)
    suites = installed_suites()
    if which.isdigit():
        raise unknown("task", spec, [f"{suite}/{which}" for suite in suites])
    names = [name for suite in suites for name in task_names(suite)]
    raise unknown("task", spec, [*suites, *names, *ROBOSUITE_TASKS])  # Every unclaimed name ends here.


def problem(task: Task) -> Problem:
    return (
        parse(task.definition.text, task.definition.file) if task.definition else _listed_problem(task.name)
    )


def bddl_file(task_name: str) -> Path:
    suite, index = _locate(task_name)
    with unattended():
        return Path(suite.get_task_bddl_file_path(index))


@functools.cache
def _listed_problem(task_name: str) -> Problem:
    return parse(bddl_file(task_name).read_text(), str(bddl_file(task_name)))


def start_states(task: Task, state_size: int) -> np.ndarray:
    if task.definition:
        states = np.load(io.BytesIO(task.definition.starts))
    else:
        suite, index = _locate(task.name)
        with unattended():
            listed, root = suite.get_task(index), import_benchmark().get_libero_path("init_states")
        states = starts.read(Path(root, listed.problem_folder, listed.init_states_file))
    if states.shape != (task.official_starts, state_size):
        raise UsageError(
            f"the start states of {task.definition.file if task.definition else task.name} have shape "
            f"{states.shape}, but its scene needs {(task.official_starts, state_size)}"
        )
    return states


def _describe(task_name: str) -> Task:
    suite, index = _locate(task_name)
    details, named = _listed_problem(task_name), suite.get_task(index).language
    # Published results prompt with the file's name. The `_task` suites changed the goal but kept the name.
    from_bddl = task_name.partition("/")[0].endswith("_task")
    return replace(
        _task(task_name, details, STEP_LIMITS[task_name.partition("/")[0]], OFFICIAL_STARTS),
        instruction=details.language.lower() if from_bddl else named,
        instruction_source="bddl" if from_bddl else "filename",
        other_instructions=(("filename", named), ("bddl", details.language)),
    )


def _describe_file(path: Path) -> Task:
    import_benchmark()
    return _describe_own(own_tasks.define(Definition(str(path), read_text(path), starts.beside(path))))


def _describe_own(name: str) -> Task:
    definition = own_tasks.find(name)
    details = parse(definition.text, definition.file)
    if len(_slots(details)) > MAX_OBJECTS:
        raise UsageError(f"{definition.file} has over {MAX_OBJECTS} objects and fixtures, which is the limit")
    count = len(np.load(io.BytesIO(definition.starts))) if definition.starts else 0
    task = _task(name, details, max(STEP_LIMITS.values()), count)
    # Unlike the benchmark's, two files with the same objects need not place them alike.
    return replace(task, scene=f"{derive_seed(task.scene, details.placements):08x}", definition=definition)


def _task(name: str, details: Problem, max_steps: int, official_starts: int) -> Task:
    things = [category.replace("_", " ") for category in details.categories.values()]
    heads = [thing.split()[-1] for thing in things]
    return Task(
        name=name,
        instruction=details.language,
        instruction_source="bddl",
        max_steps=max_steps,
        official_starts=official_starts,
        action_size=7,
        action_convention=ACTION_CONVENTION,
        nouns=tuple(dict.fromkeys(things)),
        parts=tuple((head, part) for head in dict.fromkeys(heads) for part in _PARTS.get(head, ())),
        hand_speeds=HAND_SPEEDS,
        physics=physics(),
        start_supports=_supports(details, details.initial),
        goal_supports=_supports(details, details.goal),
        scene=f"{derive_seed(sorted(details.categories.items()), sorted(details.initial)):08x}",
        objects=tuple(details.categories[name] for name in _slots(details)),
        goals=tuple(_goal(details, predicate) for predicate in details.goal),
        redrawable=True,
    )


def _slots(details: Problem) -> dict[str, int]:
    """As `sensors` orders them. The table, or the floor, has none."""
    fixtures = [name for name, kind in details.categories.items() if not kind.endswith(("table", "floor"))]
    names = sorted({*fixtures} - details.objects) + sorted(details.objects)
    return {name: number for number, name in enumerate(names)}


def _goal(details: Problem, predicate: Predicate) -> Goal:
    relation, thing, *rest = predicate
    place, slots = rest[0] if rest else thing, _slots(details)
    owner = details.regions.get(place, place)
    region, slot = place.removeprefix(owner), slots.get(owner, TABLE)
    return Goal("put", slots.get(thing, TABLE), slot, region) if rest else Goal(relation, slot, TABLE, region)


def _supports(details: Problem, predicates: tuple[Predicate, ...]) -> tuple[tuple[int, int], ...]:
    placed = [each for each in predicates if each[0] in ("on", "in") and each[1] in details.objects]
    return tuple((goal.thing, goal.support) for goal in (_goal(details, each) for each in placed))


def standard_instructions() -> list[str]:
    return sorted({task.language for suite in (*_STANDARD, "libero_90") for task in _suite(suite).tasks})

"""LIBERO's tasks by name, read without starting a simulator."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ctxrl.backends.sims.libero.libraries import import_benchmark
from ctxrl.backends.sims.panda import ACTION_CONVENTION
from ctxrl.backends.sims.panda.libraries import physics, unattended
from ctxrl.backends.sims.robosuite.backend import TASKS as ROBOSUITE_TASKS
from ctxrl.core.episode import derive_seed
from ctxrl.core.errors import UsageError, unknown
from ctxrl.core.object_poses import TABLE
from ctxrl.core.protocols import Goal, Task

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

Predicate = tuple[str, ...]


@dataclass(frozen=True)
class Problem:
    """A task's BDDL file."""

    path: Path
    language: str
    categories: dict[str, str]  # Of each object and fixture.
    objects: frozenset[str]  # Those that can be moved.
    regions: dict[str, str]  # The object or fixture that each region lies on.
    initial: tuple[Predicate, ...]
    goal: tuple[Predicate, ...]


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
    """The tasks that `suite`, `suite/index` or `suite/name` stands for."""
    suite, _, which = spec.partition("/")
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


@functools.cache
def problem(task_name: str) -> Problem:
    suite, index = _locate(task_name)
    from bddl.parsing import scan_tokens

    path = Path(suite.get_task_bddl_file_path(index))
    sections = {section[0]: section[1:] for section in scan_tokens(filename=str(path))[1:]}
    declarations = " ".join(sections[":fixtures"] + sections[":objects"])
    owners = [(region[0], dict(map(tuple, region[1:]))[":target"]) for region in sections[":regions"]]
    return Problem(
        path=path,
        language=" ".join(sections[":language"]),
        categories={
            name: category
            for names, category in re.findall(r"(.+?) - (\S+)", declarations)
            for name in names.split()
        },
        objects=frozenset(" ".join(re.findall(r"(.+?) - \S+", " ".join(sections[":objects"]))).split()),
        regions={f"{owner}_{region}": owner for region, owner in owners},
        initial=tuple(map(tuple, sections[":init"])),
        goal=tuple(map(tuple, sections[":goal"][0][1:])),
    )


def official_starts(task_name: str, state_size: int) -> np.ndarray:
    suite, index = _locate(task_name)
    try:
        states = np.asarray(suite.get_task_init_states(index))
    except Exception as error:  # Upstream unpickles these files, which can fail in any way.
        raise UsageError(f"cannot read the official start states of {task_name}: {error}") from error
    if states.shape != (OFFICIAL_STARTS, state_size):
        raise UsageError(
            f"the official start states of {task_name} have shape {states.shape}, "
            f"but its scene needs {(OFFICIAL_STARTS, state_size)}"
        )
    return states


def _describe(task_name: str) -> Task:
    suite, index = _locate(task_name)
    details = problem(task_name)
    # Published results prompt with the file's name. The `_task` suites changed the goal but kept the name.
    from_bddl = task_name.partition("/")[0].endswith("_task")
    things = [category.replace("_", " ") for category in details.categories.values()]
    heads = [thing.split()[-1] for thing in things]
    return Task(
        name=task_name,
        instruction=details.language if from_bddl else suite.get_task(index).language,
        instruction_source="bddl" if from_bddl else "filename",
        max_steps=STEP_LIMITS[task_name.partition("/")[0]],
        official_starts=OFFICIAL_STARTS,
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
        other_instructions=(("filename", suite.get_task(index).language), ("bddl", _as_written(details))),
    )


def _as_written(details: Problem) -> str:
    """With its capitals, which the parser drops, and which RLinf sends for LIBERO-PRO."""
    return " ".join(details.path.read_text().partition("(:language")[2].partition(")")[0].split())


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

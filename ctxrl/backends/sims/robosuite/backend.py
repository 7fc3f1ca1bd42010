"""robosuite's tasks by name, and its entry in the table of environment backends."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ctxrl.backends.sims.panda import ACTION_CONVENTION
from ctxrl.backends.sims.panda.libraries import import_quietly, physics, require
from ctxrl.core.errors import UsageError, unknown
from ctxrl.core.protocols import Demonstrator, Env, Task, View

STEP_LIMIT = 400  # robomimic's, for its proficient-human and machine-generated sets.

# robosuite's name for each task, an instruction (it has none of its own), and what is in the scene.
TASKS = {
    "robosuite/Lift": ("Lift", "lift the cube", ("cube", "table")),
    "robosuite/Can": ("PickPlaceCan", "put the can in its bin", ("can", "bin")),
    "robosuite/Square": ("NutAssemblySquare", "put the square nut on the square peg", ("square nut", "peg")),
}


def resolve(spec: str) -> list[Task]:
    """The tasks that `robosuite` or `robosuite/name` stands for."""
    require("robosuite")
    names = [name for name in TASKS if spec in (name, "robosuite", "robosuite/")]
    if not names:
        raise unknown("task", spec, TASKS)
    return [_describe(name) for name in names]


def _describe(name: str) -> Task:
    _, instruction, nouns = TASKS[name]
    return Task(
        name=name,
        instruction=instruction,
        instruction_source="ctxrl",
        max_steps=STEP_LIMIT,
        official_starts=0,
        action_size=7,
        action_convention=ACTION_CONVENTION,
        nouns=nouns,
        physics=physics(),
        redrawable=True,
    )


def make(task: Task, view: View) -> Env:
    if not (found := import_quietly("robosuite").__version__).startswith("1.4."):
        raise UsageError(
            f"{task.name} needs robosuite 1.4, as in ctxrl's 'libero' extra, but this is {found}"
        )
    from ctxrl.backends.sims.robosuite.env import RobosuiteEnv

    return RobosuiteEnv(task, view, TASKS[task.name][0])


@dataclass(frozen=True)
class Scripted:
    identity: str = "scripted"

    def demonstrate(self, env: Env, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, str]]:
        from ctxrl.backends.sims.robosuite.scripted import pursue_success

        return pursue_success(env, rng)


def demonstrator(tasks: Sequence[Task]) -> Demonstrator:
    return Scripted()

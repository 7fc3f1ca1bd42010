"""Demonstrations scripted from a task's goal predicates and the simulator's privileged state."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ctxrl.backends.sims.libero import catalog
from ctxrl.backends.sims.libero.scripted.coverage import obstacle
from ctxrl.core.protocols import Env, Task, View


def refusal(task: Task) -> str | None:
    """Why the scripts cannot do a task, or None if they can."""
    return obstacle(catalog.problem(task)) if task.scene else "it is not a LIBERO task"


@dataclass(frozen=True)
class Scripted:
    view: View = field(default_factory=View)
    identity: str = "scripted"

    def demonstrate(self, env: Env, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, str]]:
        from ctxrl.backends.sims.libero.scripted.plan import pursue_goals
        from ctxrl.backends.sims.libero.scripted.scene import LiberoScene

        return pursue_goals(LiberoScene(env), rng)

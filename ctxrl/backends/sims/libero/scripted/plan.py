"""From goal predicates to skills."""

import numpy as np

from ctxrl.backends.sims.libero.bddl import Predicate, Problem
from ctxrl.backends.sims.libero.scripted import fixtures, objects
from ctxrl.backends.sims.libero.scripted.coverage import kind
from ctxrl.backends.sims.libero.scripted.scene import LiberoScene
from ctxrl.backends.sims.panda.scripted.arm import Arm, Motion

# A pot would block the knob, a container is filled before it is shut, and an open drawer covers lower ones.
ORDER = ("turnon", "turnoff", "in", "on", "close", "open")


def pursue_goals(scene: LiberoScene, rng: np.random.Generator) -> Motion:
    """Always work on the first goal that is unmet, so that a failed attempt is made again."""
    arm = Arm(scene, rng)
    goals = _ordered(scene.problem)
    while True:
        unmet = next((goal for goal in goals if not scene.holds(goal)), None)
        if unmet:
            yield from _skill(arm, unmet)
        else:
            yield arm.toward(scene.hand(), delicate=True)


def _ordered(problem: Problem) -> list[Predicate]:
    return sorted(problem.goal, key=lambda goal: ORDER.index(goal[0]))


def _skill(arm: Arm[LiberoScene], goal: Predicate) -> Motion:
    verb, subject, target = goal[0], goal[1], goal[-1]
    match verb, kind(arm.scene.problem, target):
        case "turnon" | "turnoff", _:
            return fixtures.twist_knob(arm, target, on=verb == "turnon")
        case "close", "microwave":
            return fixtures.shut_door(arm, target)
        case "close", _:
            return fixtures.shut_drawer(arm, target)
        case "open", "microwave":
            return fixtures.open_door(arm, target)
        case "open", _:
            return fixtures.open_drawer(arm, target)
        case "in", "microwave":
            return objects.load_microwave(arm, goal)
    if kind(arm.scene.problem, subject) == "plate":
        return objects.push(arm, goal)
    return objects.pick_and_place(arm, goal)

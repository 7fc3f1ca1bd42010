"""Moving objects: picking and placing, loading the microwave, and pushing."""

import numpy as np

from ctxrl.backends.sims.libero.bddl import Predicate, Problem
from ctxrl.backends.sims.libero.scripted import grasps
from ctxrl.backends.sims.libero.scripted.coverage import kind, level, noun
from ctxrl.backends.sims.libero.scripted.scene import LiberoScene
from ctxrl.backends.sims.panda.scripted.arm import CLOSED, DOWNWARD, OPEN, Arm, Motion
from ctxrl.backends.sims.panda.scripted.carrying import Picking, pick, place
from ctxrl.backends.sims.panda.scripted.scene import UP, Pose, unit

MICROWAVE_FLOOR = np.array([-0.035, 0.018, 0.024])  # Where a mug's handle clears the door.


def _whereabouts(problem: Problem, goal: Predicate) -> str:
    relation, _, target = goal
    if kind(problem, target) == "cabinet":
        return f"in the {level(problem, target)} drawer" if relation == "in" else "on top of the cabinet"
    if kind(problem, target) == "table":
        return "on the table"
    return f"{relation} the {noun(problem, target)}"


def _destination(scene: LiberoScene, goal: Predicate) -> np.ndarray:
    """Where the middle of the object's underside should end up."""
    relation, thing, target = goal
    spot = scene.pose(target).position
    if relation == "in" and kind(scene.problem, target) == "cabinet":
        spot -= scene.part(target).pose().rotation[:, 1] * 0.02  # The back stays under the cabinet.
    ceiling = spot[2] + (0.0 if relation == "in" else 0.06)
    reach = 0.045 if kind(scene.problem, target) == "bowl" else 0.005  # Going below its rim tips a bowl.
    return np.append(spot[:2], scene.obstacles(thing).height_near(spot[None], reach, ceiling))


def _pick(arm: Arm[LiberoScene], thing: str, grasp: Pose) -> Picking:
    arm.caption = f"pick up the {noun(arm.scene.problem, thing)}"
    return pick(arm, thing, grasp, grasps.base(arm.scene, thing))


def pick_and_place(arm: Arm[LiberoScene], goal: Predicate) -> Motion:
    scene, thing = arm.scene, goal[1]
    spot = _destination(scene, goal) + arm.scatter(0.005) * (1, 1, 0)
    grasp = grasps.from_above(scene, thing, spot)
    hang = grasp.position[2] - grasps.base(scene, thing)[2]
    load = yield from _pick(arm, thing, grasp)
    if load.dropped():
        return
    arm.caption = f"put it {_whereabouts(scene.problem, goal)}"
    yield from place(arm, load, spot, hang)


def load_microwave(arm: Arm[LiberoScene], goal: Predicate) -> Motion:
    scene, (_, mug, region) = arm.scene, goal
    microwave = scene.pose(scene.problem.regions[region])
    spot, (across, inward, _) = microwave.to_world(MICROWAVE_FLOOR), microwave.rotation.T
    load = yield from _pick(arm, mug, grasps.by_handle(scene, mug))
    if load.dropped():
        return
    arm.caption = f"put it {_whereabouts(scene.problem, goal)}"
    hovering = spot + UP * 0.018
    # Swing wide of the door's edge, then nudge the door open from inside if it is in the hand's way.
    yield from arm.move(load.over(hovering - inward * 0.2 + across * 0.08), within=0.03, until=load.dropped)
    yield from arm.move(load.over(hovering - inward * 0.18), within=0.014, until=load.dropped)
    yield from arm.move(load.over(hovering), within=0.01, pace=0.8, until=load.dropped)
    yield from arm.move(load.over(spot), within=0.008, until=load.dropped)
    yield from arm.set_fingers(OPEN, scene.hand())
    yield from arm.move(scene.hand().shifted(-inward * 0.12 + UP * 0.04), within=0.03)
    # From here on the episode looks like one that starts with the door.
    arm.caption = "push the door shut"
    yield from arm.move(scene.hand().shifted(-inward * 0.06).at_height(arm.home.position[2] + 0.02), 0.04)
    yield from arm.move(arm.home.shifted(arm.scatter(0.015)), within=0.03)


def push(arm: Arm[LiberoScene], goal: Predicate) -> Motion:
    """Slide a plate with the fingertips inside its rim."""
    scene, (_, plate, region) = arm.scene, goal
    arm.caption, arm.grip = f"slide the {noun(scene.problem, plate)} across the table", CLOSED
    end = scene.pose(region).position

    def pressing(lead: float) -> Pose:
        centre = scene.pose(plate).position
        return Pose(centre + unit((end - centre) * (1, 1, 0)) * lead + UP * 0.005, DOWNWARD)

    yield from arm.travel(pressing(0.02).shifted(UP * 0.05), within=0.02)
    yield from arm.move(pressing(0.02), within=0.018)
    yield from arm.move(lambda: pressing(0.055), within=0.0, until=lambda: scene.holds(goal))
    yield from arm.back_off(0.04)

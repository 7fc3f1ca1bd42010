"""Demonstrations of Lift, Can and Square, from the simulator's privileged state."""

from itertools import islice
from typing import Any

import numpy as np

from ctxrl.backends.sims.panda.scripted.arm import DOWNWARD, Arm, Motion, facing
from ctxrl.backends.sims.panda.scripted.carrying import pick, pinches, place, release, underside
from ctxrl.backends.sims.panda.scripted.scene import UP, Pose, Scene, turn

FALLING_STEPS = 4  # robosuite starts its objects above the table.
NEAR_CORNER = np.array([-0.045, -0.06, 0.02])  # Of the can's bin, whose middle is barely in reach.
PEG_TOP = UP * 0.1
WRIST_RANGE = (-1.9, 2.6)  # The hand's yaw from its home.


def _yaw(rotation: np.ndarray) -> float:
    return float(np.arctan2(rotation[1, 0], rotation[0, 0]))


def _lift(arm: Arm, thing: str, world: Any) -> Motion:
    grasp = min(pinches(arm.scene, thing), key=lambda pinch: abs(_yaw(pinch.rotation @ DOWNWARD.T)))
    yield from pick(arm, thing, grasp, underside(arm.scene, thing))


def _bin(arm: Arm, thing: str, world: Any) -> Motion:
    scene, base = arm.scene, underside(arm.scene, thing)
    grasp = pinches(scene, thing)[0]
    if abs(scene.pose(thing).rotation[2, 2]) > 0.9:  # A standing can is the same from every side.
        grasp = Pose(grasp.position, DOWNWARD)
    load = yield from pick(arm, thing, grasp, base)
    if not load.dropped():
        arm.caption = "put it in the bin"
        spot = world.target_bin_placements[world.object_id] + NEAR_CORNER + arm.scatter(0.005) * (1, 1, 0)
        yield from place(arm, load, spot, hang=grasp.position[2] - base[2])


def _thread(arm: Arm, thing: str, world: Any) -> Motion:
    scene, nut = arm.scene, arm.scene.pose(thing)
    grasp = Pose(scene.site_pose(f"{thing}_handle_site").position, facing(nut.rotation[:, 1]))
    load = yield from pick(arm, thing, grasp, nut.position)
    if load.dropped():
        return
    arm.caption = "put it on the peg"
    # The nut fits four ways. With its handle away from the robot, the hand could not reach.
    turns = (np.array([np.pi, np.pi / 2, -np.pi / 2]) - _yaw(nut.rotation) + np.pi) % (2 * np.pi) - np.pi
    wrists = _yaw(grasp.rotation @ DOWNWARD.T) + turns
    angle = turns[(WRIST_RANGE[0] < wrists) & (wrists < WRIST_RANGE[1])][0]
    load.rotation = turn(UP * angle) @ grasp.rotation
    top = scene.body_pose(world.peg1_body_id).position + PEG_TOP
    yield from arm.travel(load.over(top + UP * 0.04)(), within=0.03, carried=thing)
    yield from arm.move(load.over(top + UP * 0.025), within=0.004, until=load.dropped)
    yield from arm.move(load.over(top - UP * 0.02), within=0.008, pace=0.5, until=load.dropped)
    yield from arm.move(load.over(top - UP * 0.09), within=0.014, until=load.dropped)
    yield from release(arm)


# The skill for each of robosuite's environments, the object that it moves, and that object in words.
SKILLS = {
    "Lift": (_lift, "cube", "cube"),
    "PickPlaceCan": (_bin, "Can", "can"),
    "NutAssemblySquare": (_thread, "SquareNut", "square nut"),
}


def pursue_success(env: Any, rng: np.random.Generator) -> Motion:
    """A failed attempt is made again."""
    world, (skill, thing, noun) = env.world, SKILLS[env.kind]
    scene = Scene(world, {thing: world.sim.model.body_name2id(f"{thing}_main")})
    arm = Arm(scene, rng)
    arm.caption = picking = f"pick up the {noun}"
    above = Pose(scene.pose(thing).position + UP * 0.1, DOWNWARD)
    yield from islice(arm.move(above, within=0.0), FALLING_STEPS)
    while True:
        if world._check_success():
            yield arm.toward(scene.hand(), delicate=True)
        else:
            arm.caption = picking
            yield from skill(arm, thing, world)

"""Doors, drawers and knobs. Points are in the moving part's own frame."""

from collections.abc import Callable

import numpy as np

from ctxrl.backends.sims.libero.scripted.coverage import level
from ctxrl.backends.sims.libero.scripted.scene import LiberoScene, Part
from ctxrl.backends.sims.panda.scripted.arm import CLOSED, DOWNWARD, OPEN, Arm, Motion, facing
from ctxrl.backends.sims.panda.scripted.scene import UP, Pose

DOOR_HANDLE = np.array([0.238, -0.05, 0.062])
KNOB = np.array([0.0, 0.005, 0.035])
DRAWER_OUT = -0.157
# Radians from straight down. Any steeper, and the hand meets the cabinet before the fingers meet the handle.
PULLING_LEAN, PUSHING_LEAN = 1.35, 0.65


def _drive(
    arm: Arm[LiberoScene], part: Part, goal: float, lead: float, hand_on: Callable[[Pose], Pose]
) -> Motion:
    """Keep the hand where it would be if the joint were `lead` nearer to its goal."""
    direction = np.sign(goal - part.value)
    yield from arm.move(
        lambda: hand_on(part.pose(ahead=direction * lead)),
        within=0.0,
        until=lambda: direction * (goal - part.value) < 0,
    )


def _rigidly(part: Part, hand: Pose) -> Callable[[Pose], Pose]:
    """The hand's pose for any pose of a part that it holds."""
    now = part.pose()
    point, rotation = now.to_local(hand.position), now.rotation.T @ hand.rotation
    return lambda pose: Pose(pose.to_world(point), pose.rotation @ rotation)


def _work(arm: Arm[LiberoScene], part: Part, hold: Pose, goal: float, lead: float) -> Motion:
    """Grasp a part, move it and let go."""
    arm.grip = OPEN
    hand_on = _rigidly(part, hold)
    ready = hold.shifted(-hold.rotation[:, 2] * 0.05)
    yield from arm.travel(ready.shifted(arm.scatter(0.01)), within=0.04)
    yield from arm.move(ready, within=0.014)
    yield from arm.move(hold, within=0.006)
    yield from arm.set_fingers(CLOSED, hold)
    yield from _drive(arm, part, goal, lead, hand_on)
    yield from arm.set_fingers(OPEN, arm.scene.hand())
    yield from arm.back_off(0.04)


def shut_door(arm: Arm[LiberoScene], microwave: str) -> Motion:
    arm.caption, arm.grip = "push the door shut", OPEN
    door = arm.scene.part(microwave)
    radius, _, height = np.array([0.17, 0, 0.035]) + arm.scatter(0.012)

    def hand_on(pose: Pose, gap: float = 0.0) -> Pose:
        # The hand stays upright, so it meets an open door with its flat side and a shut one with its end.
        thickness = np.abs(pose.rotation[:2, 1]) @ (0.03, 0.09)
        return Pose(pose.to_world(np.array([radius, -0.025 - thickness - gap, height])), DOWNWARD)

    behind = hand_on(door.pose(), gap=0.05)
    yield from arm.travel(behind.shifted(arm.scatter(0.01)), within=0.03)
    yield from arm.move(behind, within=0.03)
    yield from _drive(arm, door, goal=0.0, lead=0.3, hand_on=hand_on)
    yield from arm.back_off(0.04)


def open_door(arm: Arm[LiberoScene], microwave: str) -> Motion:
    arm.caption = "pull the door open"
    door = arm.scene.part(microwave)
    pose = door.pose()
    hold = Pose(pose.to_world(DOOR_HANDLE), facing(pose.rotation[:, 0]))
    yield from _work(arm, door, hold, goal=-1.5, lead=0.15)


def _drawer_handle(drawer: Part) -> np.ndarray:
    centres = drawer.boxes().centres
    return centres[drawer.pose().to_local(centres)[:, 1].argmin()]


def open_drawer(arm: Arm[LiberoScene], region: str) -> Motion:
    arm.caption = f"pull the {level(arm.scene.problem, region)} drawer out"
    drawer = arm.scene.part(region)
    inward = drawer.pose().rotation[:, 1]
    hold = Pose(_drawer_handle(drawer), facing(inward, lean=inward * PULLING_LEAN))
    yield from _work(arm, drawer, hold, goal=DRAWER_OUT, lead=0.03)


def shut_drawer(arm: Arm[LiberoScene], region: str) -> Motion:
    arm.caption, arm.grip = f"slide the {level(arm.scene.problem, region)} drawer in", OPEN
    drawer = arm.scene.part(region)
    across, inward, _ = drawer.pose().rotation.T
    touch = Pose(_drawer_handle(drawer) + UP * 0.005, facing(across, lean=inward * PUSHING_LEAN))
    ready = touch.shifted(-inward * 0.04 + arm.scatter(0.006))
    yield from arm.travel(ready, within=0.03)
    yield from arm.move(ready, within=0.015)
    yield from _drive(arm, drawer, goal=0.002, lead=0.04, hand_on=_rigidly(drawer, touch))
    yield from arm.back_off(0.04)


def twist_knob(arm: Arm[LiberoScene], stove: str, on: bool) -> Motion:
    arm.caption = f"twist the knob {'on' if on else 'off'}"
    knob = arm.scene.part(stove)
    pose = knob.pose()
    hold = Pose(pose.to_world(KNOB), facing(pose.rotation[:, 0]))
    yield from _work(arm, knob, hold, goal=0.7 if on else -0.002, lead=0.4)

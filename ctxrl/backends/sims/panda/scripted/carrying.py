"""Picking an object up and putting it down."""

from collections.abc import Callable, Generator

import numpy as np

from ctxrl.backends.sims.panda.scripted.arm import CLOSED, OPEN, Arm, Motion, facing
from ctxrl.backends.sims.panda.scripted.scene import UP, Pose, Scene, distance, unit


def underside(scene: Scene, name: str) -> np.ndarray:
    """The middle of the bottom of an object's bounds."""
    points = scene.outline(name)
    middle = (points.min(axis=0) + points.max(axis=0)) / 2
    return np.append(middle[:2], points[:, 2].min())


def pinches(scene: Scene, name: str) -> list[Pose]:
    """Grasps from above, across an object's narrowest sides."""
    points, bottom = scene.outline(name), underside(scene, name)
    position = np.append(bottom[:2], max(points[:, 2].max() - 0.025, bottom[2] + 0.011))
    axes = [unit(axis * (1, 1, 0)) for axis in scene.pose(name).rotation.T if abs(axis[2]) < 0.75]
    widths = [np.ptp(points @ axis) for axis in axes]
    narrow = [axis for axis, width in zip(axes, widths, strict=True) if width < min(widths) + 0.006]
    return [Pose(position, facing(axis)) for axis in narrow]


class Load:
    """An object that the fingers have just closed on."""

    def __init__(self, scene: Scene, name: str, base: np.ndarray) -> None:
        self._scene, self.name = scene, name
        self._base = base
        self.rotation = scene.hand().rotation  # The hand keeps it while it carries.
        self._held_at = scene.pose(name).to_local(scene.hand().position)

    def dropped(self) -> bool:
        held_at = self._scene.pose(self.name).to_world(self._held_at)
        return distance(held_at, self._scene.hand().position) > 0.035

    def over(self, spot: np.ndarray) -> Callable[[], Pose]:
        """The hand's pose that brings the base to a spot, however the object has slipped."""

        def hand() -> Pose:
            base = self._scene.pose(self.name).to_world(self._base)
            return Pose(self._scene.hand().position + spot - base, self.rotation)

        return hand


Picking = Generator[tuple[np.ndarray, str], None, Load]


def pick(arm: Arm, thing: str, grasp: Pose, base: np.ndarray) -> Picking:
    """`base` is the point of the object that is later put on a spot."""
    arm.grip = OPEN
    base = arm.scene.pose(thing).to_local(base)
    ready = grasp.shifted(-grasp.rotation[:, 2] * 0.05)
    yield from arm.travel(ready.shifted(arm.scatter(0.01)), within=0.035)
    yield from arm.move(ready, within=0.012)
    yield from arm.move(grasp, within=0.005, pace=0.7)
    yield from arm.set_fingers(CLOSED, grasp)
    load = Load(arm.scene, thing, base)
    yield from arm.move(grasp.shifted(UP * 0.07), within=0.02, until=load.dropped)
    return load


def release(arm: Arm) -> Motion:
    yield from arm.set_fingers(OPEN, arm.scene.hand())
    yield from arm.back_off(0.05)


def place(arm: Arm, load: Load, spot: np.ndarray, hang: float) -> Motion:
    """`hang` is how far the load reaches below the fingertips."""
    above = load.over(spot + UP * 0.04)
    yield from arm.travel(above(), within=0.02, hang=hang, carried=load.name)
    yield from arm.move(
        above().at_height(arm.scene.hand().position[2] - 0.01), within=0.012, until=load.dropped
    )
    yield from arm.move(above, within=0.012, until=load.dropped)
    yield from arm.move(load.over(spot - UP * 0.003), within=0.006, pace=0.5, until=load.dropped)
    yield from release(arm)

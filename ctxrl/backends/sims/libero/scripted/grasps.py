"""Where to hold an object, from its collision shape and what stands around it."""

from itertools import product

import numpy as np

from ctxrl.backends.sims.libero.scripted.coverage import HELD_BY_RIM, kind
from ctxrl.backends.sims.libero.scripted.scene import LiberoScene
from ctxrl.backends.sims.panda.scripted.arm import DOWNWARD, facing
from ctxrl.backends.sims.panda.scripted.carrying import pinches, underside
from ctxrl.backends.sims.panda.scripted.scene import UP, Pose, distance, unit

# Points on the open fingers, the palm and the wrist, in the hand's frame.
HAND_OUTLINE = np.array(
    [
        *product((-0.055, -0.04, 0.04, 0.055), (0.0,), (0.0, -0.02)),
        *product(np.linspace(-0.1, 0.1, 11), (-0.025, 0.025), (-0.035, -0.06, -0.09)),
        *product((-0.045, 0.045), (-0.045, 0.045), (-0.13, -0.18)),
    ]
)
HANDLE_LEAN = 0.95
REACH = 0.74  # Further out the elbow locks straight, and the controller cannot bend it again.


def _rim(points: np.ndarray) -> tuple[np.ndarray, float]:
    """The centre and radius of an object's top, which leaves out a mug's handle."""
    height = points[:, 2].max()
    top = points[points[:, 2] > height - 0.008]
    low, high = top.min(axis=0)[:2], top.max(axis=0)[:2]
    return np.append((low + high) / 2, height), float((high - low).mean() / 2)


def base(scene: LiberoScene, name: str) -> np.ndarray:
    """The middle of an object's underside."""
    points = scene.outline(name)
    if kind(scene.problem, name) not in HELD_BY_RIM:
        return underside(scene, name)
    return np.append(_rim(points)[0][:2], points[:, 2].min())


def _handle(points: np.ndarray) -> np.ndarray:
    """From the centre of a mug's rim to the outside of its handle, horizontally."""
    spokes = (points - _rim(points)[0]) * (1, 1, 0)
    lengths = np.linalg.norm(spokes, axis=1)
    return spokes[lengths > lengths.max() - 0.004].mean(axis=0)


def by_handle(scene: LiberoScene, mug: str) -> Pose:
    """From the side, so that the hand stays outside whatever the mug goes into."""
    points = scene.outline(mug)
    handle = _handle(points)
    outward = unit(handle)
    position = _rim(points)[0] + handle - outward * 0.012 - UP * 0.032
    return Pose(position, facing(np.cross(outward, UP), lean=-outward * HANDLE_LEAN))


def _rim_grasps(scene: LiberoScene, name: str) -> list[Pose]:
    points = scene.outline(name)
    centre, radius = _rim(points)
    angles = np.arange(12) * np.pi / 6
    spokes = np.stack([np.cos(angles), np.sin(angles), 0 * angles], axis=1)
    if kind(scene.problem, name) == "mug":
        spokes = spokes[spokes @ unit(_handle(points)) < 0.6]
    return [Pose(centre + spoke * (radius - 0.008) - UP * 0.02, facing(spoke)) for spoke in spokes]


def from_above(scene: LiberoScene, name: str, destination: np.ndarray) -> Pose:
    """The grasp that leaves the hand most room at both ends of the trip, and then turns it least."""
    obstacles, trip = scene.obstacles(besides=name), destination - base(scene, name)

    def cost(grasp: Pose) -> float:
        outline = grasp.to_world(HAND_OUTLINE)
        ends = np.concatenate([outline, outline + UP * 0.04, outline + trip, outline + trip + UP * 0.04])
        crowding = (0.012 - obstacles.gaps(ends)).clip(0).sum()
        turned = 3 - np.trace(grasp.rotation @ DOWNWARD.T)
        stretch = max(distance(grasp.position[:2], scene.robot_base[:2]) - REACH, 0.0)
        # Of two opposite sides always the same one, so that a clone sees a single way to do it.
        return crowding + stretch + 0.01 * turned + 0.02 * grasp.position[1]

    candidates = _rim_grasps if kind(scene.problem, name) in HELD_BY_RIM else pinches
    return min(candidates(scene, name), key=cost)

"""The simulator's geometry, read without touching its state or caches."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

UP = np.array([0.0, 0, 1])
CORNERS = np.array(list(product((-1.0, 1.0), repeat=3)))


def unit(vector: np.ndarray) -> np.ndarray:
    return vector / max(float(np.linalg.norm(vector)), 1e-9)


def distance(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.linalg.norm(first - second))


def turn(rotation_vector: np.ndarray) -> np.ndarray:
    return Rotation.from_rotvec(rotation_vector).as_matrix()


@dataclass(frozen=True)
class Pose:
    position: np.ndarray
    rotation: np.ndarray

    def to_world(self, points: np.ndarray) -> np.ndarray:
        return self.position + points @ self.rotation.T

    def to_local(self, points: np.ndarray) -> np.ndarray:
        return (points - self.position) @ self.rotation

    def shifted(self, offset: np.ndarray) -> "Pose":
        return Pose(self.position + offset, self.rotation)

    def at_height(self, height: float) -> "Pose":
        return self.shifted(UP * (height - self.position[2]))


@dataclass(frozen=True)
class Boxes:
    """The oriented bounding boxes of some collision geoms, at one moment."""

    centres: np.ndarray  # [box, 3]
    rotations: np.ndarray  # [box, 3, 3]
    halves: np.ndarray  # [box, 3]

    def corners(self) -> np.ndarray:
        """[box, 8, 3]"""
        return self.centres[:, None] + (CORNERS * self.halves[:, None]) @ self.rotations.transpose(0, 2, 1)

    def gaps(self, points: np.ndarray) -> np.ndarray:
        """How far each point is from the nearest box; negative inside one."""
        outside = np.abs((points - self.centres[:, None]) @ self.rotations) - self.halves[:, None]
        return outside.max(axis=2).min(axis=0)

    def height_near(self, points: np.ndarray, reach: float, ceiling: float = np.inf) -> float:
        """The highest top under `ceiling` that is horizontally within `reach` of any point."""
        extents = (np.abs(self.rotations) @ self.halves[..., None])[..., 0]
        tops = self.centres[:, 2] + extents[:, 2]
        outside = np.abs(points[:, None, :2] - self.centres[:, :2]) - extents[:, :2]
        near = (np.linalg.norm(outside.clip(0), axis=2) <= reach).any(axis=0)
        return float(tops[near & (tops < ceiling)].max(initial=0.0))


class Scene:
    def __init__(self, world: Any, bodies: dict[str, int]) -> None:
        self._bodies = bodies  # Of each object.
        self.model, self.data = world.sim.model._model, world.sim.data._data
        self._robot = world.robots[0]
        self._roots = self.model.body_rootid[self.model.geom_bodyid]
        robot = self.model.body_rootid[self.model.site_bodyid[self._robot.eef_site_id]]
        self.robot_base = self.body_pose(robot).position
        collides = (self.model.geom_contype | self.model.geom_conaffinity) > 0
        self._solid = (
            collides & (self._roots != robot) & (self.model.geom_type != mujoco.mjtGeom.mjGEOM_PLANE)
        )

    def hand(self) -> Pose:
        """Between the fingertips. The fingers close along x and point along z."""
        return self.site_pose(self._robot.eef_site_id)

    def finger_gap(self) -> float:
        left, right = self.data.qpos[self._robot._ref_gripper_joint_pos_indexes]
        return float(left - right)

    def body_pose(self, body: int) -> Pose:
        return Pose(self.data.xpos[body].copy(), self.data.xmat[body].reshape(3, 3).copy())

    def site_pose(self, site: int | str) -> Pose:
        found = self.data.site(site)
        return Pose(found.xpos.copy(), found.xmat.reshape(3, 3).copy())

    def pose(self, name: str) -> Pose:
        return self.body_pose(self._bodies[name])

    def outline(self, name: str) -> np.ndarray:
        """[point, 3]: the corners of an object's boxes."""
        return self.boxes(self._roots == self._bodies[name]).corners().reshape(-1, 3)

    def obstacles(self, besides: str | None = None) -> Boxes:
        return self.boxes(self._roots != (self._bodies[besides] if besides else -1))

    def boxes(self, chosen: np.ndarray) -> Boxes:
        geoms = chosen & self._solid
        rotations, bounds = self.data.geom_xmat[geoms].reshape(-1, 3, 3), self.model.geom_aabb[geoms]
        centres = self.data.geom_xpos[geoms] + (rotations @ bounds[:, :3, None])[..., 0]
        return Boxes(centres, rotations, bounds[:, 3:])

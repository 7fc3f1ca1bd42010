"""The simulator's geometry, read without touching its state or caches."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from ctxrl.backends.envs.libero.catalog import Predicate, Problem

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


class Part:
    """A door, drawer or knob."""

    def __init__(self, scene: "Scene", joint_name: str) -> None:
        self._scene, self._joint = scene, scene.data.joint(joint_name)
        joint = scene.model.joint(joint_name)
        self._body = joint.bodyid[0]
        self._slides = joint.type[0] == mujoco.mjtJoint.mjJNT_SLIDE

    @property
    def value(self) -> float:
        return float(self._joint.qpos[0])

    def pose(self, ahead: float = 0.0) -> Pose:
        """Where the part would be with its joint further on by `ahead`."""
        now, motion = self._scene.body_pose(self._body), self._joint.xaxis * ahead
        if self._slides:
            return now.shifted(motion)
        anchor, swing = self._joint.xanchor, turn(motion)
        return Pose(anchor + swing @ (now.position - anchor), swing @ now.rotation)

    def boxes(self) -> Boxes:
        return self._scene.boxes(self._scene.model.geom_bodyid == self._body)


class Scene:
    def __init__(self, env: Any) -> None:
        self.problem: Problem = env.problem
        self._world = world = env.world
        self.model, self.data = world.sim.model._model, world.sim.data._data
        self._robot = world.robots[0]
        self._roots = self.model.body_rootid[self.model.geom_bodyid]
        robot = self.model.body_rootid[self.model.site_bodyid[self._robot.eef_site_id]]
        self.robot_base = self.body_pose(robot).position
        collides = (self.model.geom_contype | self.model.geom_conaffinity) > 0
        self._solid = (
            collides & (self._roots != robot) & (self.model.geom_type != mujoco.mjtGeom.mjGEOM_PLANE)
        )

    def holds(self, predicate: Predicate) -> bool:
        return bool(self._world._eval_predicate(predicate))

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
        """Of an object, fixture or region."""
        if name in self.problem.regions:
            return self.site_pose(name)
        return self.body_pose(self._world.obj_body_id[name])

    def region_halves(self, region: str) -> np.ndarray:
        """Half its size along the world's axes."""
        return np.abs(self.site_pose(region).rotation) @ self.model.site(region).size

    def part(self, name: str) -> Part:
        """The moving part of a fixture, or the drawer that holds a region."""
        holders = self._world.object_sites_dict if name in self.problem.regions else self._world.fixtures_dict
        return Part(self, holders[name].joints[0])

    def shape(self, name: str) -> Boxes:
        return self.boxes(self._roots == self._world.obj_body_id[name])

    def obstacles(self, besides: str | None = None) -> Boxes:
        return self.boxes(self._roots != self._world.obj_body_id.get(besides, -1))

    def boxes(self, chosen: np.ndarray) -> Boxes:
        geoms = chosen & self._solid
        rotations, bounds = self.data.geom_xmat[geoms].reshape(-1, 3, 3), self.model.geom_aabb[geoms]
        centres = self.data.geom_xpos[geoms] + (rotations @ bounds[:, :3, None])[..., 0]
        return Boxes(centres, rotations, bounds[:, 3:])

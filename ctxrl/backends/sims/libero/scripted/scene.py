"""A LIBERO scene's regions, moving parts and predicates."""

from typing import Any

import mujoco
import numpy as np

from ctxrl.backends.sims.libero.bddl import Predicate, Problem
from ctxrl.backends.sims.panda.scripted.scene import Boxes, Pose, Scene, turn


class Part:
    """A door, drawer or knob."""

    def __init__(self, scene: Scene, joint_name: str) -> None:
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


class LiberoScene(Scene):
    def __init__(self, env: Any) -> None:
        super().__init__(env.world, env.world.obj_body_id)
        self.problem: Problem = env.problem
        self._world = env.world

    def holds(self, predicate: Predicate) -> bool:
        return bool(self._world._eval_predicate(predicate))

    def pose(self, name: str) -> Pose:
        """Of an object, fixture or region."""
        return self.site_pose(name) if name in self.problem.regions else super().pose(name)

    def region_halves(self, region: str) -> np.ndarray:
        """Half its size along the world's axes."""
        return np.abs(self.site_pose(region).rotation) @ self.model.site(region).size

    def part(self, name: str) -> Part:
        """The moving part of a fixture, or the drawer that holds a region."""
        holders = self._world.object_sites_dict if name in self.problem.regions else self._world.fixtures_dict
        return Part(self, holders[name].joints[0])

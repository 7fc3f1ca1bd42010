"""Putting the objects and the arm where an observation says, without a step of physics."""

from typing import Any

import mujoco
import numpy as np

from ctxrl.backends.sims.libero.sensors import StateSensor
from ctxrl.core.object_poses import FINGERS, HAND, POSITION, QUATERNION, WRIST, object_poses
from ctxrl.core.protocols import Arrays

WXYZ = [3, 0, 1, 2]
IK_STEPS, IK_DAMPING, IK_TOLERANCE = 8, 1e-4, 1e-3  # The last in metres and radians.
OVERLAP = 0.003  # Metres by which two things may go deeper into each other than they were recorded.


class Poser:
    def __init__(self, world: Any) -> None:
        self._model, self._data = world.sim.model._model, world.sim.data._data
        self.sensor, robot = StateSensor(world), world.robots[0]
        self._joints, self._dofs = robot._ref_joint_pos_indexes, robot._ref_joint_vel_indexes
        self._owners = self._model.body_rootid[self._model.geom_bodyid]
        self._recorded_depths: dict[tuple[int, ...], float] | None = None

    def load(self, state: np.ndarray, first: Arrays) -> None:
        """Fixtures have no joints to stand on, so their poses come from the episode's first observation."""
        self._place(first)
        self._data.qpos[:] = state[1:][: self._model.nq]
        mujoco.mj_kinematics(self._model, self._data)
        self._recorded_depths = None

    def pose(self, wanted: Arrays) -> bool:
        """Rearrange the loaded state. False if the hand cannot get there, or if things would overlap."""
        if self._recorded_depths is None:
            self._recorded_depths = self._depths()
        self._place(wanted)
        self._data.qpos[self.sensor.fingers] = wanted[FINGERS]
        if not self._reach(wanted[HAND], wanted[WRIST][WXYZ]):
            return False
        recorded = self._recorded_depths
        return all(depth <= recorded.get(pair, 0) + OVERLAP for pair, depth in self._depths().items())

    def _place(self, obs: Arrays) -> None:
        model = self._model
        for body, pose in zip(self.sensor.bodies, object_poses(obs), strict=False):
            position, quaternion = pose[POSITION], pose[QUATERNION][WXYZ]
            joint = model.body_jntadr[body]
            if joint >= 0 and model.jnt_type[joint] == int(mujoco.mjtJoint.mjJNT_FREE):
                self._data.qpos[model.jnt_qposadr[joint] :][:7] = [*position, *quaternion]
            else:
                model.body_pos[body], model.body_quat[body] = position, quaternion

    def _reach(self, position: np.ndarray, quaternion: np.ndarray) -> bool:
        """Inverse kinematics by damped least squares, from where the arm is."""
        model, data, sensor = self._model, self._data, self.sensor
        jacobian, error = np.empty((6, model.nv)), np.empty(6)
        for _ in range(IK_STEPS):
            mujoco.mj_kinematics(model, data)
            error[:3] = position - data.site_xpos[sensor.site]
            mujoco.mju_subQuat(error[3:], quaternion.astype(float), data.xquat[sensor.hand])
            error[3:] = data.xmat[sensor.hand].reshape(3, 3) @ error[3:]
            if np.abs(error).max() < IK_TOLERANCE:
                return True
            mujoco.mj_comPos(model, data)
            mujoco.mj_jacSite(model, data, jacobian[:3], jacobian[3:], sensor.site)
            arm = jacobian[:, self._dofs]
            data.qpos[self._joints] += arm.T @ np.linalg.solve(arm @ arm.T + IK_DAMPING * np.eye(6), error)
        return False

    def _depths(self) -> dict[tuple[int, ...], float]:
        """How deep each pair of touching things goes. The whole robot is one thing."""
        mujoco.mj_collision(self._model, self._data)
        contacts = self._data.contact
        order = np.argsort(-contacts.dist)
        pairs = np.sort(self._owners[contacts.geom[order]], axis=1)
        return dict(zip(map(tuple, pairs.tolist()), -contacts.dist[order], strict=True))

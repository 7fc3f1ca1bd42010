"""The state observation: the robot's hand, and everything in the scene that can be placed."""

from typing import Any

import numpy as np

from ctxrl.core.object_poses import (
    FINGERS,
    FROM_HAND,
    HAND,
    JOINTS,
    MAX_OBJECTS,
    OBJECTS,
    POSE_SIZE,
    POSITION,
    QUATERNION,
    WRIST,
)
from ctxrl.core.protocols import Arrays

XYZW = [1, 2, 3, 0]


class StateSensor:
    def __init__(self, world: Any) -> None:
        model, robot = world.sim.model._model, world.robots[0]
        self._data = world.sim.data._data
        self.site = robot.eef_site_id
        self.hand = model.body(robot.robot_model.eef_name).id
        self.fingers = robot._ref_gripper_joint_pos_indexes
        names = sorted(world.fixtures_dict) + sorted(world.objects_dict)
        self.bodies = np.array([world.obj_body_id[name] for name in names])
        self._joints = [
            (slot, column, model.joint(joint).qposadr[0])
            for slot, name in enumerate(sorted(world.fixtures_dict))
            for column, joint in enumerate(world.fixtures_dict[name].joints, JOINTS.start)
        ]

    def read(self) -> Arrays:
        data = self._data
        hand = data.site_xpos[self.site].copy()
        slots = np.zeros((MAX_OBJECTS, POSE_SIZE), np.float32)
        used = slots[: len(self.bodies)]
        positions = data.xpos[self.bodies]
        used[:, POSITION] = positions
        used[:, FROM_HAND] = positions - hand
        used[:, QUATERNION] = data.xquat[self.bodies][:, XYZW]
        for slot, column, address in self._joints:
            slots[slot, column] = data.qpos[address]
        return {
            HAND: hand,
            WRIST: data.xquat[self.hand][XYZW],
            FINGERS: data.qpos[self.fingers],
            OBJECTS: slots.ravel(),
        }

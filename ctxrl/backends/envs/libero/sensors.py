"""The state observation: the robot's hand, and everything in the scene that can be placed."""

from typing import Any

import numpy as np

from ctxrl.core.protocols import Arrays

# Every task has the same width, so that one policy can learn several scenes.
SLOTS = 8
JOINTS_PER_SLOT = 3
SLOT_SIZE = 3 + 3 + 4 + JOINTS_PER_SLOT  # Position, position from the hand, quaternion, joints.
XYZW = [1, 2, 3, 0]


class StateSensor:
    def __init__(self, world: Any) -> None:
        model, robot = world.sim.model._model, world.robots[0]
        self._data = world.sim.data._data
        self._site = robot.eef_site_id
        self._hand = model.body(robot.robot_model.eef_name).id
        self._fingers = robot._ref_gripper_joint_pos_indexes
        names = sorted(world.fixtures_dict) + sorted(world.objects_dict)
        self._bodies = np.array([world.obj_body_id[name] for name in names])
        self._joints = [
            (slot, column, model.joint(joint).qposadr[0])
            for slot, name in enumerate(sorted(world.fixtures_dict))
            for column, joint in enumerate(world.fixtures_dict[name].joints, SLOT_SIZE - JOINTS_PER_SLOT)
        ]

    def read(self) -> Arrays:
        data = self._data
        hand = data.site_xpos[self._site].copy()
        slots = np.zeros((SLOTS, SLOT_SIZE), np.float32)
        used = slots[: len(self._bodies)]
        positions = data.xpos[self._bodies]
        used[:, :3] = positions
        used[:, 3:6] = positions - hand
        used[:, 6:10] = data.xquat[self._bodies][:, XYZW]
        for slot, column, address in self._joints:
            slots[slot, column] = data.qpos[address]
        return {
            "robot0_eef_pos": hand,
            "robot0_eef_quat": data.xquat[self._hand][XYZW],
            "robot0_gripper_qpos": data.qpos[self._fingers],
            "object": slots.ravel(),
        }

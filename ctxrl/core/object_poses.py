"""A state observation that says where each object is: the hand's position, and a slot for each object."""

import numpy as np

from ctxrl.core.protocols import Arrays

HAND, WRIST, FINGERS, OBJECTS = "robot0_eef_pos", "robot0_eef_quat", "robot0_gripper_qpos", "object"
MAX_OBJECTS, POSE_SIZE = 8, 13  # Every task has the same width, so that one policy can learn several scenes.
TABLE = MAX_OBJECTS  # As what an object rests on, it is numbered after the slots.
POSITION, FROM_HAND, QUATERNION, JOINTS = slice(0, 3), slice(3, 6), slice(6, 10), slice(10, 13)


def object_poses(obs: Arrays) -> np.ndarray:
    """[..., MAX_OBJECTS, POSE_SIZE], as a view. Unused slots are zero."""
    return obs[OBJECTS].reshape(*obs[OBJECTS].shape[:-1], MAX_OBJECTS, POSE_SIZE)

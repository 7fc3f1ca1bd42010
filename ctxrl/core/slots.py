"""A state observation that says where each thing is: the hand's position, and a slot for each thing."""

import numpy as np

from ctxrl.core.protocols import Arrays

HAND, WRIST, FINGERS, THINGS = "robot0_eef_pos", "robot0_eef_quat", "robot0_gripper_qpos", "object"
SLOTS, SLOT_SIZE = 8, 13  # Every task has the same width, so that one policy can learn several scenes.
TABLE = SLOTS  # As what a thing rests on, it is numbered after the slots.
POSITION, FROM_HAND, QUATERNION, JOINTS = slice(0, 3), slice(3, 6), slice(6, 10), slice(10, 13)


def slots(obs: Arrays) -> np.ndarray:
    """[..., SLOTS, SLOT_SIZE], as a view. Unused slots are zero."""
    return obs[THINGS].reshape(*obs[THINGS].shape[:-1], SLOTS, SLOT_SIZE)

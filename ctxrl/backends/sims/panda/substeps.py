"""robosuite's substep loop, compiled.

Contact amplifies a last-bit difference into another outcome, so every product here has the operand
order and memory layout that it has in robosuite, and the linear algebra is robosuite's own.
"""

from typing import Any, NamedTuple

import llvmlite.binding
import numba
import numpy as np
from numba import int32, uintp, void
from numba.core.types import ExternalFunction
from robosuite.utils.control_utils import nullspace_torques, opspace_matrices, orientation_error

from ctxrl.backends.sims.panda.physics import LIBRARY

# Calling by symbol rather than by address lets numba cache the compiled loop between runs.
llvmlite.binding.load_library_permanently(LIBRARY)
_mj_step1: Any = ExternalFunction("mj_step1", void(uintp, uintp))
_mj_step2: Any = ExternalFunction("mj_step2", void(uintp, uintp))
_mj_full_m: Any = ExternalFunction("mj_fullM", void(uintp, uintp, uintp))
_mj_jac_site: Any = ExternalFunction("mj_jacSite", void(uintp, uintp, uintp, uintp, int32))

ARM = 7  # The arm's joints and actuators come first in every scene; the fingers' follow.


class ArmState(NamedTuple):
    """Addresses of a model and its data, live views into the data, and the controller's constants."""

    model: int
    data: int
    site: int
    qpos: np.ndarray
    qvel: np.ndarray
    ctrl: np.ndarray
    bias_force: np.ndarray
    hand_position: np.ndarray
    hand_rotation: np.ndarray
    ctrl_range: np.ndarray
    kp: np.ndarray
    kd: np.ndarray
    rest_joints: np.ndarray
    fingers: np.ndarray


@numba.njit(cache=True, nogil=True)
def _arm_torques(arm: ArmState, goal_position: np.ndarray, goal_rotation: np.ndarray) -> np.ndarray:
    dofs = len(arm.qvel)
    jacobian = np.empty((6, dofs))
    full_mass = np.empty((dofs, dofs))
    _mj_jac_site(arm.model, arm.data, jacobian.ctypes.data, jacobian[3:].ctypes.data, arm.site)
    _mj_full_m(arm.model, arm.data, full_mass.ctypes.data)

    mass = np.asfortranarray(full_mass[:ARM, :ARM])
    j_full = np.asfortranarray(jacobian[:, :ARM])
    j_position = np.asfortranarray(jacobian[:3, :ARM])
    j_rotation = np.asfortranarray(jacobian[3:, :ARM])
    force = (goal_position - arm.hand_position) * arm.kp[:3] - np.dot(jacobian[:3], arm.qvel) * arm.kd[:3]
    turn = orientation_error(goal_rotation, arm.hand_rotation)
    torque = turn * arm.kp[3:] - np.dot(jacobian[3:], arm.qvel) * arm.kd[3:]

    _, lambda_position, lambda_rotation, nullspace = opspace_matrices(mass, j_full, j_position, j_rotation)
    wrench = np.concatenate((np.dot(lambda_position, force), np.dot(lambda_rotation, torque)))
    torques = np.dot(j_full.T, wrench) + arm.bias_force[:ARM]
    return torques + nullspace_torques(mass, nullspace, arm.rest_joints, arm.qpos[:ARM], arm.qvel[:ARM])


@numba.njit(cache=True, nogil=True)
def advance(
    arm: ArmState,
    goal_position: np.ndarray,
    goal_rotation: np.ndarray,
    grip: float,
    count: int,
    prepared: bool,
) -> None:
    """Run `count` substeps. `grip` is the fingers' travel in each; `prepared` says mj_step1 has just run."""
    for substep in range(count):
        if substep or not prepared:
            _mj_step1(arm.model, arm.data)
        torques = _arm_torques(arm, goal_position, goal_rotation)
        for joint in range(ARM):
            arm.ctrl[joint] = min(max(torques[joint], arm.ctrl_range[joint, 0]), arm.ctrl_range[joint, 1])
        for finger in range(2):
            arm.fingers[finger] = min(max(arm.fingers[finger] + (grip if finger else -grip), -1.0), 1.0)
            low, high = arm.ctrl_range[ARM + finger, 0], arm.ctrl_range[ARM + finger, 1]
            arm.ctrl[ARM + finger] = 0.5 * (high + low) + 0.5 * (high - low) * arm.fingers[finger]
        _mj_step2(arm.model, arm.data)

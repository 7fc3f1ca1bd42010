"""What robosuite 1.4 needs to run on today's MuJoCo. None of it changes a result."""

from types import SimpleNamespace
from typing import Any

import mujoco
from robosuite.controllers import base_controller
from robosuite.utils.binding_utils import MjData, MjModel

# By joint type: free, ball, slide, hinge.
POSITION_WIDTHS, VELOCITY_WIDTHS = (7, 4, 1, 1), (6, 3, 1, 1)


def _address_finder(field: str, widths: tuple[int, ...]) -> Any:
    def find(model: Any, name: str) -> int | tuple[int, int]:
        joint = model.joint_name2id(name)
        start, width = getattr(model, field)[joint], widths[model.jnt_type[joint]]
        return start if width == 1 else (start, start + width)

    return find


def adapt_robosuite() -> None:
    # It looks for a NumPy integer among MuJoCo's enums, which no longer equal one.
    MjModel.get_joint_qpos_addr = _address_finder("jnt_qposadr", POSITION_WIDTHS)
    MjModel.get_joint_qvel_addr = _address_finder("jnt_dofadr", VELOCITY_WIDTHS)
    # It calls mj_fullM(model, out, data.qM), which has become mj_fullM(model, data, out).
    MjData.qM = property(lambda data: data._data)
    base_controller.mujoco = SimpleNamespace(
        mj_fullM=lambda model, out, data: mujoco.mj_fullM(model, data, out)
    )

"""The limits that every step passes through."""

import numpy as np
from scipy.spatial.transform import Rotation

from ctxrl.backends.robots.widowx.config import Limits
from ctxrl.core.errors import CtxrlError

START_TOLERANCE = 0.03  # Metres. A WidowX sags, and may start on the workspace's edge.


class Guard:
    """The server adds each step to its last target, not to where the arm is. So this tracks the target."""

    def __init__(self, limits: Limits, state: np.ndarray) -> None:
        self._limits, self._low, self._high = limits, np.array(limits.low), np.array(limits.high)
        self.target, self._turn = state[:3].copy(), Rotation.from_euler("xyz", state[3:6])

    def require_inside(self) -> None:
        if np.abs(self.target - self.target.clip(self._low, self._high)).max() > START_TOLERANCE:
            raise CtxrlError(f"the arm is at {self.target.round(3).tolist()}, outside its workspace")

    def limit(self, command: np.ndarray) -> np.ndarray:
        """Metres, radians and the gripper's opening, cut down to what is allowed."""
        if not np.isfinite(command).all():
            raise CtxrlError("the policy returned an action that is not finite")
        metres, radians = self._limits.step_metres, self._limits.step_radians
        move = command[:3].clip(self._low - self.target, self._high - self.target).clip(-metres, metres)
        turn = command[3:6].clip(-radians, radians)
        if self._turned(turn).magnitude() > max(self._limits.turn_radians, self._turn.magnitude()):
            turn = np.zeros(3)
        return np.array([*move, *turn, float(command[6] >= 0.5)])

    def advance(self, command: np.ndarray) -> None:
        self.target, self._turn = self.target + command[:3], self._turned(command[3:6])

    def require_following(self, state: np.ndarray) -> None:
        """The server reports success even when the arm is blocked, or cannot reach."""
        if (lag := np.linalg.norm(state[:3] - self.target)) > self._limits.lag_metres:
            raise CtxrlError(
                f"the arm is {lag:.2f} m from its target: "
                "it is blocked, out of reach, or moved by something else"
            )

    def _turned(self, turn: np.ndarray) -> Rotation:
        return Rotation.from_euler("xyz", turn) * self._turn

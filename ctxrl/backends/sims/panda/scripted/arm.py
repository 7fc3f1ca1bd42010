"""The move-to-pose routine that every skill is made of, and the variation in its actions."""

from collections import deque
from collections.abc import Callable, Iterator

import numpy as np
from scipy.spatial.transform import Rotation

from ctxrl.backends.sims.panda.scripted.scene import UP, Pose, Scene, distance, turn, unit

Motion = Iterator[tuple[np.ndarray, str]]

OPEN, CLOSED = -1.0, 1.0
DOWNWARD = np.array([[0.0, 1, 0], [1, 0, 0], [0, 0, -1]])  # The hand at home.
METRES_PER_ACTION, RADIANS_PER_ACTION = 0.05, 0.5
GAIN = 1.6  # The controller covers only a quarter of a commanded offset in one step.
OFFSET_STEPS = 8
OFFSET_SPREAD = np.array([0.16, 0.16, 0.12, 0.03, 0.03, 0.03])
DELICATE = 0.35  # The share of the offset that is left near contact.
STALL_STEPS = 7


def facing(fingers: np.ndarray, lean: np.ndarray | None = None) -> np.ndarray:
    """A hand that closes along `fingers`, then tipped from straight down towards `lean` by its length."""
    # Either finger may lead. The range is lopsided as the wrist's is, and no right angle is on its edge.
    yaw = (np.arctan2(-fingers[0], fingers[1]) + 1.2) % np.pi - 1.2
    upright = turn(UP * yaw) @ DOWNWARD
    return upright if lean is None else turn(np.cross(lean, UP)) @ upright


class Arm[SceneT: Scene]:
    def __init__(self, scene: SceneT, rng: np.random.Generator) -> None:
        self.scene, self._rng = scene, rng
        self.home = Pose(scene.hand().position, DOWNWARD)
        self.caption = "hold still"
        self.grip = OPEN
        self._speed = rng.uniform(0.75, 1.0)
        self._steps = 0
        self._offset = np.zeros(6)

    def scatter(self, spread: float) -> np.ndarray:
        """A random shift for a waypoint."""
        return self._rng.uniform(-spread, spread, 3)

    def toward(self, target: Pose, delicate: bool, pace: float = 1.0) -> tuple[np.ndarray, str]:
        """One step's action."""
        if self._steps % OFFSET_STEPS == 0:
            self._offset = self._rng.normal(0, OFFSET_SPREAD)
        self._steps += 1
        shift, twist = self._error(target)
        action = np.concatenate(
            [
                _capped(shift * GAIN / METRES_PER_ACTION, self._speed * pace),
                _capped(twist / RADIANS_PER_ACTION, self._speed * 0.6),
            ]
        )
        action += self._offset * (DELICATE if delicate else 1.0)
        return np.append(action.clip(-1, 1), self.grip), self.caption

    def move(
        self,
        target: Pose | Callable[[], Pose],
        within: float,
        pace: float = 1.0,
        until: Callable[[], bool] = lambda: False,
    ) -> Motion:
        """Go until the hand is `within` metres of a target, is blocked, or `until` holds."""
        trail: deque[Pose] = deque(maxlen=STALL_STEPS)
        for _ in range(120):
            goal = target() if callable(target) else target
            trail.append(self.scene.hand())
            stalled = len(trail) == STALL_STEPS and _separation(trail[0], trail[-1]) < 0.002
            if stalled or until() or _separation(trail[-1], goal) < within:
                return
            yield self.toward(goal, delicate=within < 0.015, pace=pace)

    def travel(self, target: Pose, within: float, hang: float = 0.02, carried: str | None = None) -> Motion:
        """Arrive above a target, over whatever is in the way of something that hangs from the hand."""
        start = self.scene.hand()
        path = np.linspace(start.position, target.position, 12)
        tops = self.scene.obstacles(carried).height_near(
            path, reach=0.08, ceiling=self.home.position[2] + 0.1
        )
        clear = tops + hang + 0.035 + self.scatter(0.01)[2]
        if start.position[2] < clear - 0.02:
            yield from self.move(start.at_height(clear + 0.02), within=0.035)
        yield from self.move(target.at_height(max(clear, target.position[2])), within)

    def set_fingers(self, grip: float, at: Pose) -> Motion:
        """Open or close, until the fingers have let go or met something."""
        self.grip = grip
        first = last = self.scene.finger_gap()
        for step in range(14):
            yield self.toward(at, delicate=True)
            gap = self.scene.finger_gap()
            if gap - first > 0.025 or (step > 3 and abs(gap - last) < 0.0007):
                return
            last = gap

    def back_off(self, length: float) -> Motion:
        hand = self.scene.hand()
        yield from self.move(hand.shifted(-hand.rotation[:, 2] * (length + 0.02)), within=0.02)

    def _error(self, target: Pose) -> tuple[np.ndarray, np.ndarray]:
        hand = self.scene.hand()
        return target.position - hand.position, _twist(hand, target)


def _twist(start: Pose, end: Pose) -> np.ndarray:
    return Rotation.from_matrix(end.rotation @ start.rotation.T).as_rotvec()


def _separation(first: Pose, second: Pose) -> float:
    """In metres, counting a rotation by how far it moves the edge of the hand."""
    return max(distance(first.position, second.position), 0.1 * float(np.linalg.norm(_twist(first, second))))


def _capped(vector: np.ndarray, length: float) -> np.ndarray:
    return unit(vector) * min(float(np.linalg.norm(vector)), length)

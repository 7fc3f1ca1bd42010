"""Successes moved to layouts on which they were never played, so that a few of them teach the whole task.

Near an object, what the hand should do depends only on where it is relative to that object (as in MimicGen,
arXiv 2310.17596). So the two can be moved together in the state, and no step has to be taken.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ctxrl.core.episode import Episode
from ctxrl.core.methods.auto.subtasks import IN_HAND, Subtasks
from ctxrl.core.object_poses import (
    FINGERS,
    FROM_HAND,
    HAND,
    MAX_OBJECTS,
    POSITION,
    QUATERNION,
    TABLE,
    WRIST,
    object_poses,
)
from ctxrl.core.protocols import Arrays, Task

# Deviations in metres, along x, y and z.
LEAST_SPREAD = np.array([0.012, 0.012, 0])  # Of an object's start: a few layouts understate it.
LEAST_SPREAD_ON_AN_OBJECT = LEAST_SPREAD / 4
NEAR, FAR = np.array([0.012, 0.012, 0.006]), np.array([0.04, 0.04, 0.02])  # Of the hand from its path.
GRIP = np.array([0.007, 0.007, 0.0035])  # Of the hand from what it carries.
TWIST, TURN = 0.03, 0.04  # Of the wrist, and of a posed object, in radians.
# Noise on what a few successes would otherwise be told apart by: the objects' quaternions, and the fingers.
TILT, SQUEEZE = 0.03, 0.002
WIDER = 1.2  # Than the spread that was seen.
APPROACH_STEPS = 40  # In which FAR narrows to NEAR.
CORRECTION = 0.8  # How much of its straying the hand makes up in one chunk.
RETRIES, RETRY_STEPS = 0.15, 20  # A share of the first approach, short of its last steps.


def starts_of(episodes: Iterable[Episode]) -> dict[str, list[np.ndarray]]:
    """By task, the objects' positions as each episode began."""
    starts: dict[str, list[np.ndarray]] = {}
    for episode in episodes:
        starts.setdefault(episode.summary.task, []).append(_start(episode))
    return starts


def _start(episode: Episode) -> np.ndarray:
    return object_poses(episode.obs)[0, :, POSITION]


class Layouts:
    """Its rows are the successes' observations. `solid` layouts get posed, so nothing tilts or rises."""

    def __init__(
        self,
        successes: Sequence[Episode],
        tasks: Sequence[Task],
        starts: Mapping[str, Sequence[np.ndarray]],
        solid: bool = False,
    ) -> None:
        by_name, self._solid = {task.name: task for task in tasks}, solid
        supports = {name: _supports(task) for name, task in by_name.items()}

        def on_supports(name: str, positions: np.ndarray) -> np.ndarray:
            """Each object's place on what it rests on."""
            places = np.vstack([positions, np.zeros((1, 3), np.float32)])
            return (places - places[supports[name]])[:MAX_OBJECTS]

        def start(episode: Episode) -> np.ndarray:
            return on_supports(episode.summary.task, _start(episode))

        layouts = {
            name: np.unique([on_supports(name, each) for each in found], axis=0)
            for name, found in starts.items()
        }
        middles = {name: found.mean(axis=0) for name, found in layouts.items()}
        spreads = {}
        for name, found in layouts.items():
            least = np.where(
                supports[name][:MAX_OBJECTS, None] == TABLE, LEAST_SPREAD, LEAST_SPREAD_ON_AN_OBJECT
            )
            spreads[name] = WIDER * np.maximum(found.std(axis=0), least)
        subtasks = [
            Subtasks.of(episode, by_name[episode.summary.task].goal_supports) for episode in successes
        ]
        lengths = [len(episode.obs_steps) for episode in successes]

        # For each episode.
        self._to_middle = np.array([middles[each.summary.task] - start(each) for each in successes])
        self._spread = np.array([spreads[each.summary.task] for each in successes])
        self._speeds = np.array([by_name[each.summary.task].hand_speeds for each in successes])
        self._supports = np.array([supports[each.summary.task] for each in successes])
        self._end = np.cumsum(lengths)
        self._first_touch = self._end - lengths + [each.touches[0][0] for each in subtasks]
        # For each row.
        self._hand = np.concatenate([episode.obs[HAND] for episode in successes])
        self._episode = np.repeat(np.arange(len(successes)), lengths)
        self._goal = np.concatenate([each.goal for each in subtasks])
        self._steps_left = np.concatenate([each.steps_left for each in subtasks])
        self._working = np.concatenate([each.working for each in subtasks])
        self._rides_on = np.concatenate([each.rides_on for each in subtasks])

    def move(self, obs: Arrays, actions: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> None:
        """Change these rows' observations and chunks of actions, in place."""
        from scipy.spatial.transform import Rotation  # Slow to import, and many runs move nothing.

        remoteness = np.minimum(self._steps_left[rows] / APPROACH_STEPS, 1)[:, None]
        astray = rng.normal(0, NEAR + (FAR - NEAR) * remoteness) + self._after_a_miss(obs, rows, rng)
        self._shift(obs, rows, astray, rng)
        twist = rng.normal(0, TWIST, astray.shape)
        obs[WRIST] = (Rotation.from_rotvec(twist) * Rotation.from_quat(obs[WRIST])).as_quat()
        obs[FINGERS] += rng.normal(0, SQUEEZE, obs[FINGERS].shape)

        reach = self._speeds[self._episode[rows]] * actions.shape[1]
        back = -CORRECTION * np.hstack([astray, twist]) / reach
        back[self._working[rows]] = 0  # Drawn back to its path, a hand stops short of shutting a door.
        actions[..., :6] += back[:, None]
        if self._solid:
            self._turn(obs, actions, rows, rng)
        np.clip(actions, -1, 1, out=actions)

    def _after_a_miss(self, obs: Arrays, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """In some rows the hand has closed on nothing and gone on. Returns how far it has to come back."""
        touch, end = self._first_touch[self._episode[rows]], self._end[self._episode[rows]]
        approaching = (rows < touch) & (touch < end) & (self._steps_left[rows] > RETRY_STEPS)
        missed = approaching & (rng.random(len(rows)) < RETRIES)
        obs[FINGERS][missed] *= rng.random((missed.sum(), 1)) ** 2
        gone = np.zeros((len(rows), 3))
        gone[missed] = self._hand[rng.integers(touch[missed], end[missed])] - obs[HAND][missed]
        return gone

    def _shift(self, obs: Arrays, rows: np.ndarray, astray: np.ndarray, rng: np.random.Generator) -> None:
        """Each object gets a new place, and the hand goes along with its goal."""
        episodes, rides_on, each = self._episode[rows], self._rides_on[rows], np.arange(len(rows))
        shifts = np.zeros((len(rows), IN_HAND + 1, 3))  # The table's stays zero.
        shifts[:, :MAX_OBJECTS] = rng.normal(self._to_middle[episodes], self._spread[episodes])
        if self._solid:
            shifts[..., 2] = 0
        own, below = shifts.copy(), self._supports[episodes]
        while (below != TABLE).any():  # An object goes along with everything under it.
            shifts[:, : TABLE + 1] += own[each[:, None], below]
            below = self._supports[episodes[:, None], below]
        shifts[:, IN_HAND] = shifts[each, self._goal[rows]] + astray
        carrying = (rides_on == IN_HAND).any(axis=1, keepdims=True)
        hand = shifts[:, IN_HAND] + carrying * rng.normal(0, GRIP, astray.shape)

        poses = object_poses(obs)
        used, moved = poses.any(axis=2, keepdims=True), shifts[each[:, None], rides_on]
        poses[..., POSITION] += used * moved
        poses[..., FROM_HAND] += used * (moved - hand[:, None])
        if not self._solid:
            poses[..., QUATERNION] += used * rng.normal(0, TILT, poses[..., QUATERNION].shape)
        obs[HAND] += hand

    def _turn(self, obs: Arrays, actions: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> None:
        """Each object turns about the vertical, with what rests on it and a hand that is after it."""
        from scipy.spatial.transform import Rotation

        poses, goal, rides_on = object_poses(obs), self._goal[rows], self._rides_on[rows]
        each, slots = np.arange(len(rows))[:, None], np.arange(MAX_OBJECTS)
        # What carries each object, then the table, and then the hand.
        carriers = np.where(rides_on == slots, self._supports[self._episode[rows], :TABLE], rides_on)
        carriers = np.column_stack([carriers, np.full(len(rows), TABLE), goal])
        used = np.flatnonzero(poses[0].any(axis=1))
        for slot in used:
            turn = Rotation.from_rotvec(rng.normal(0, TURN, (len(rows), 1)) * (0, 0, 1))
            pivot, carried = (
                poses[:, slot, POSITION].copy(),
                np.tile(np.arange(IN_HAND + 1) == slot, (len(rows), 1)),
            )
            for _ in used:
                carried |= carried[each, carriers]
            things = [(poses[:, obj, POSITION], poses[:, obj, QUATERNION], carried[:, obj]) for obj in used]
            for position, quaternion, goes in (*things, (obs[HAND], obs[WRIST], carried[:, IN_HAND])):
                position[goes] = (pivot + turn.apply(position - pivot))[goes]
                quaternion[goes] = (turn * Rotation.from_quat(quaternion)).as_quat()[goes]
            goes = carried[:, IN_HAND]
            for motion in (actions[..., :3], actions[..., 3:6]):
                motion[goes] = (motion @ turn.as_matrix().mT)[goes]


def _supports(task: Task) -> np.ndarray:
    """What each slot's object begins on, and last the table, which rests on itself."""
    supports = np.full(TABLE + 1, TABLE)
    for obj, support in task.start_supports:
        supports[obj] = support
    return supports

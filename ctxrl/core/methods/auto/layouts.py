"""Successes moved to layouts on which they were never played, so that a few of them teach the whole task.

Near an object, what the hand should do depends only on where it is relative to that object (as in MimicGen,
arXiv 2310.17596). So the two can be moved together in the observation, and no step has to be taken.
"""

from collections.abc import Sequence

import numpy as np

from ctxrl.core.episode import Episode
from ctxrl.core.methods.auto.subtasks import IN_HAND, Subtasks
from ctxrl.core.methods.cloning.training import Examples
from ctxrl.core.object_poses import (
    FINGERS,
    FROM_HAND,
    HAND,
    MAX_OBJECTS,
    OBJECTS,
    POSITION,
    QUATERNION,
    TABLE,
    WRIST,
    object_poses,
)
from ctxrl.core.protocols import Arrays, CloneablePolicy, CloningBatch, Task

# Deviations in metres, along x, y and z.
LEAST_SPREAD = np.array([0.012, 0.012, 0])  # Of an object's start: a few layouts understate it.
LEAST_SPREAD_ON_AN_OBJECT = LEAST_SPREAD / 4
NEAR, FAR = np.array([0.012, 0.012, 0.006]), np.array([0.04, 0.04, 0.02])  # Of the hand from its path.
GRIP = np.array([0.007, 0.007, 0.0035])  # Of the hand from what it carries.
TWIST = 0.03  # Of the wrist, in radians.
# Noise on what a few successes would otherwise be told apart by: the objects' quaternions, and the fingers.
TILT, SQUEEZE = 0.03, 0.002
WIDER = 1.2  # Than the spread that was seen.
APPROACH_STEPS = 40  # In which FAR narrows to NEAR.
CORRECTION = 0.8  # How much of its straying the hand makes up in one chunk.
RETRIES, RETRY_STEPS = 0.15, 20  # A share of the first approach, short of its last steps.


def can_move(policy: CloneablePolicy, tasks: Sequence[Task]) -> bool:
    """Frames would still show the objects where they were."""
    reads_slots = policy.view.obs == "state" and {HAND, WRIST, FINGERS, OBJECTS} <= set(policy.obs_keys)
    return reads_slots and all(task.hand_speeds for task in tasks)


class MovedExamples(Examples):
    """`seen` are any episodes of the tasks, to tell how their layouts vary."""

    def __init__(
        self,
        successes: Sequence[Episode],
        policy: CloneablePolicy,
        tasks: Sequence[Task],
        seen: Sequence[Episode],
    ) -> None:
        super().__init__(successes, policy, "original")
        by_name = {task.name: task for task in tasks}
        supports = {name: _supports(task) for name, task in by_name.items()}

        def start(episode: Episode) -> np.ndarray:
            """Each object's place on what it rests on."""
            places = np.vstack([object_poses(episode.obs)[0, :, POSITION], np.zeros((1, 3), np.float32)])
            return (places - places[supports[episode.summary.task]])[:MAX_OBJECTS]

        starts: dict[str, list[np.ndarray]] = {}
        for episode in (*seen, *successes):
            starts.setdefault(episode.summary.task, []).append(start(episode))
        layouts = {name: np.unique(found, axis=0) for name, found in starts.items()}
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
        self._first_touch = self._end - lengths + [each.first_touch for each in subtasks]
        # For each row.
        self._episode = np.repeat(np.arange(len(successes)), lengths)
        self._goal = np.concatenate([each.goal for each in subtasks])
        self._steps_left = np.concatenate([each.steps_left for each in subtasks])
        self._working = np.concatenate([each.working for each in subtasks])
        self._rides_on = np.concatenate([each.rides_on for each in subtasks])

    def batch(self, rows: np.ndarray, rng: np.random.Generator) -> CloningBatch:
        from scipy.spatial.transform import Rotation  # Slow to import, and many runs move nothing.

        batch = super().batch(rows, rng)
        obs, actions = batch.obs, batch.actions
        remoteness = np.minimum(self._steps_left[rows] / APPROACH_STEPS, 1)[:, None]
        astray = rng.normal(0, NEAR + (FAR - NEAR) * remoteness) + self._after_a_miss(obs, rows, rng)
        self._move(obs, rows, astray, rng)
        twist = rng.normal(0, TWIST, astray.shape)
        obs[WRIST] = (Rotation.from_rotvec(twist) * Rotation.from_quat(obs[WRIST])).as_quat()
        obs[FINGERS] += rng.normal(0, SQUEEZE, obs[FINGERS].shape)

        reach = self._speeds[self._episode[rows]] * actions.shape[1]
        back = -CORRECTION * np.hstack([astray, twist]) / reach
        back[self._working[rows]] = 0  # Drawn back to its path, a hand stops short of shutting a door.
        actions[..., :6] += back[:, None]
        np.clip(actions, -1, 1, out=actions)
        return batch

    def _after_a_miss(self, obs: Arrays, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """In some rows the hand has closed on nothing and gone on. Returns how far it has to come back."""
        touch, end = self._first_touch[self._episode[rows]], self._end[self._episode[rows]]
        approaching = (rows < touch) & (touch < end) & (self._steps_left[rows] > RETRY_STEPS)
        missed = approaching & (rng.random(len(rows)) < RETRIES)
        obs[FINGERS][missed] *= rng.random((missed.sum(), 1)) ** 2
        gone = np.zeros((len(rows), 3))
        gone[missed] = self.obs[HAND][rng.integers(touch[missed], end[missed])] - obs[HAND][missed]
        return gone

    def _move(self, obs: Arrays, rows: np.ndarray, astray: np.ndarray, rng: np.random.Generator) -> None:
        """Each object gets a new place, and the hand goes along with its goal."""
        episodes, rides_on, each = self._episode[rows], self._rides_on[rows], np.arange(len(rows))
        shifts = np.zeros((len(rows), IN_HAND + 1, 3))  # The table's stays zero.
        shifts[:, :MAX_OBJECTS] = rng.normal(self._to_middle[episodes], self._spread[episodes])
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
        poses[..., QUATERNION] += used * rng.normal(0, TILT, poses[..., QUATERNION].shape)
        obs[HAND] += hand


def _supports(task: Task) -> np.ndarray:
    """What each slot's object begins on, and last the table, which rests on itself."""
    supports = np.full(TABLE + 1, TABLE)
    for obj, support in task.start_supports:
        supports[obj] = support
    return supports

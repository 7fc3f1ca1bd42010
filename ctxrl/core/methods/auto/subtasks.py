"""What the hand is after at each step of a success, read from how the objects moved."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from ctxrl.core.episode import Episode
from ctxrl.core.object_poses import JOINTS, MAX_OBJECTS, POSITION, TABLE, object_poses

IN_HAND = TABLE + 1  # What else an object's place may depend on.

# Metres.
CARRIED, LIFTED, AT_REST = 0.06, 0.02, 0.005  # From where an object began, and from where it ended.
ON_TOP = 0.08  # An object that is put down farther than this from any other has a place on the table.
WORKED = 0.03  # Of a drawer's travel, or radians of a hinge.
BEGUN, DONE = 0.1, 0.99  # Shares of that travel.
SETTLING_STEPS = 12  # An object that comes to rest this near the end was never let go.


@dataclass(frozen=True)
class Subtasks:
    """Each array has a row for each observation."""

    goal: np.ndarray  # The slot that the hand is heading for, or TABLE.
    steps_left: np.ndarray  # Until it gets there.
    rides_on: np.ndarray  # [rows, MAX_OBJECTS]: an object's own slot, then IN_HAND, then what it was put on.
    working: np.ndarray  # Whether the hand is moving a door, a drawer or a knob.
    # In order, each row at which the hand gets to a goal, with that goal. The last may be past the end.
    touches: list[tuple[int, int]]

    @classmethod
    def of(cls, episode: Episode, goal_supports: Iterable[tuple[int, int]] = ()) -> Self:
        poses, steps = object_poses(episode.obs), episode.obs_steps
        positions, rows = poses[..., POSITION], len(poses)
        from_start, from_end = (np.linalg.norm(positions - positions[end], axis=2) for end in (0, -1))
        worked = np.abs(poses[..., JOINTS] - poses[0, :, JOINTS]).sum(axis=2)
        rides_on, working = np.tile(np.arange(MAX_OBJECTS), (rows, 1)), np.zeros(rows, bool)
        touches = []  # Pairs of a row and a goal.
        goals = dict(goal_supports)
        for obj in range(MAX_OBJECTS):
            bumped = goals and obj not in goals and np.ptp(positions[:, obj, 2]) < LIFTED
            if from_start[-1, obj] > CARRIED and not bumped:
                up = int(np.argmax(from_start[:, obj] > LIFTED))
                down = _let_go(from_end[:, obj] < AT_REST, steps)
                support = goals.get(obj, _support(poses, obj))
                rides_on[up:down, obj], rides_on[down:, obj] = IN_HAND, support
                touches += [(up, obj), (down, support)]
            elif worked[-1, obj] > WORKED:
                share = worked[:, obj] / worked[-1, obj]
                begun, done = int(np.argmax(share > BEGUN)), _let_go(share > DONE, steps)
                working[begun:done] = True
                touches += [(begun, obj), (done, obj)]
        touches = sorted(touches) or [(rows, TABLE)]
        when, targets = np.array(touches).T
        coming = np.searchsorted(when, np.arange(rows), "right").clip(max=len(when) - 1)
        arrival = np.append(steps, episode.summary.steps)[when[coming]]
        return cls(targets[coming], np.maximum(arrival - steps, 0), rides_on, working, touches)


def _let_go(at_rest: np.ndarray, steps: np.ndarray) -> int:
    """The row at which the hand left an object, or the number of rows if it never did."""
    row = int(np.argmax(at_rest))
    return len(steps) if steps[-1] - steps[row] < SETTLING_STEPS else row


def _support(poses: np.ndarray, obj: int) -> int:
    """What `obj` was put on or in. Of two objects in one basket, neither is the other's."""
    first, last = poses[0, :, POSITION], poses[-1, :, POSITION]
    distances = np.linalg.norm(last[:, :2] - last[obj, :2], axis=1)
    stayed = np.linalg.norm(last - first, axis=1) <= CARRIED
    distances[~(poses[0].any(axis=1) & stayed)] = np.inf
    return int(distances.argmin()) if distances.min() < ON_TOP else TABLE

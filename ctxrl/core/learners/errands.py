"""What the hand is after at each step of a success, read from how the things moved."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from ctxrl.core.episode import Episode
from ctxrl.core.slots import JOINTS, POSITION, SLOTS, TABLE, slots

IN_HAND = TABLE + 1  # What else a thing's place may depend on.

# Metres.
CARRIED, LIFTED, AT_REST = 0.06, 0.02, 0.005  # From where a thing began, and from where it ended.
ON_TOP = 0.08  # A thing that is put down farther than this from any other has a place on the table.
WORKED = 0.03  # Of a drawer's travel, or radians of a hinge.
BEGUN, DONE = 0.1, 0.99  # Shares of that travel.
SETTLING_STEPS = 12  # A thing that comes to rest this near the end was never let go.


@dataclass(frozen=True)
class Errands:
    """Each array has a row for each observation."""

    goal: np.ndarray  # The slot that the hand is heading for, or TABLE.
    steps_left: np.ndarray  # Until it gets there.
    rides_on: np.ndarray  # [rows, SLOTS]: a thing's own slot, then IN_HAND, then what it was put on.
    working: np.ndarray  # Whether the hand is moving a door, a drawer or a knob.
    first_touch: int  # A row, or the number of rows if nothing moved.

    @classmethod
    def of(cls, episode: Episode, goal_supports: Iterable[tuple[int, int]] = ()) -> Self:
        things, steps = slots(episode.obs), episode.obs_steps
        positions, rows = things[..., POSITION], len(things)
        from_start, from_end = (np.linalg.norm(positions - positions[end], axis=2) for end in (0, -1))
        worked = np.abs(things[..., JOINTS] - things[0, :, JOINTS]).sum(axis=2)
        rides_on, working = np.tile(np.arange(SLOTS), (rows, 1)), np.zeros(rows, bool)
        touches = []  # Pairs of a row and a goal.
        goals = dict(goal_supports)
        for thing in range(SLOTS):
            bumped = goals and thing not in goals and np.ptp(positions[:, thing, 2]) < LIFTED
            if from_start[-1, thing] > CARRIED and not bumped:
                up = int(np.argmax(from_start[:, thing] > LIFTED))
                down = _let_go(from_end[:, thing] < AT_REST, steps)
                support = goals.get(thing, _support(things, thing))
                rides_on[up:down, thing], rides_on[down:, thing] = IN_HAND, support
                touches += [(up, thing), (down, support)]
            elif worked[-1, thing] > WORKED:
                share = worked[:, thing] / worked[-1, thing]
                begun, done = int(np.argmax(share > BEGUN)), _let_go(share > DONE, steps)
                working[begun:done] = True
                touches += [(begun, thing), (done, thing)]
        when, targets = np.array(sorted(touches) or [(rows, TABLE)]).T
        coming = np.searchsorted(when, np.arange(rows), "right").clip(max=len(when) - 1)
        arrival = np.append(steps, episode.summary.steps)[when[coming]]
        return cls(targets[coming], np.maximum(arrival - steps, 0), rides_on, working, int(when[0]))


def _let_go(at_rest: np.ndarray, steps: np.ndarray) -> int:
    """The row at which the hand left a thing, or the number of rows if it never did."""
    row = int(np.argmax(at_rest))
    return len(steps) if steps[-1] - steps[row] < SETTLING_STEPS else row


def _support(things: np.ndarray, thing: int) -> int:
    """What `thing` was put on or in. Of two things in one basket, neither is the other's."""
    first, last = things[0, :, POSITION], things[-1, :, POSITION]
    distances = np.linalg.norm(last[:, :2] - last[thing, :2], axis=1)
    stayed = np.linalg.norm(last - first, axis=1) <= CARRIED
    distances[~(things[0].any(axis=1) & stayed)] = np.inf
    return int(distances.argmin()) if distances.min() < ON_TOP else TABLE

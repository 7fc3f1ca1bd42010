"""A related task's success, played again through the physics and shifted to where the objects now are."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import cast

import numpy as np

from ctxrl.core.episode import REPLAY, Episode
from ctxrl.core.methods.auto.subtasks import Subtasks
from ctxrl.core.object_poses import HAND, POSITION, TABLE, WRIST, object_poses
from ctxrl.core.protocols import Env, Goal, PosableEnv, Task

# Metres. Near what it touches, or straight above that, the hand keeps to its recorded path.
NEAR, ABOVE = 0.1, 0.05
SMALL_SHIFT, ARRIVED = 0.03, 0.01  # A larger change of shift needs a path of its own.
CORRECTING_STEPS, TRAVELLING_STEPS = 6, 4  # In which an error would be made up.
MOST_TRAVEL_STEPS, LINGERING_STEPS = 80, 8


@dataclass(frozen=True)
class Source:
    episode: Episode  # Without its frames.
    task: Task
    slots: Mapping[int, int]  # For each object of its goals, the one that takes its place.


def related(task: Task, successes: Sequence[Episode], tasks: Mapping[str, Task]) -> list[Source]:
    """The successes whose goals ask for the same deeds as this task's. The most alike come first."""
    ranked = []
    for episode in successes:
        other = tasks[episode.summary.task]
        pairings = [list(zip(other.goals, order, strict=False)) for order in permutations(task.goals)]
        scored = [
            (sum(_likeness(theirs, ours, other, task) for theirs, ours in pairs), pairs)
            for pairs in pairings
            if len(other.goals) == len(task.goals) and all(a.deed == b.deed for a, b in pairs)
        ]
        if scored and task.goals:
            likeness, pairs = max(scored)
            slots = {a.thing: b.thing for a, b in pairs} | {a.support: b.support for a, b in pairs}
            # Of equals, the same instruction is likely to begin from the same support.
            rank = -likeness, other.instruction != task.instruction, episode.summary.index
            ranked.append((rank, Source(episode, other, slots)))
    return [source for _, source in sorted(ranked, key=lambda each: each[0])]


def _likeness(theirs: Goal, ours: Goal, other: Task, task: Task) -> int:
    def kind(of: Task, slot: int) -> str:
        return "" if slot == TABLE else of.objects[slot]

    same_thing = kind(other, theirs.thing) == kind(task, ours.thing)
    same_support = kind(other, theirs.support) == kind(task, ours.support)
    return 3 * same_thing + same_support + (theirs.region == ours.region)  # A grasp transfers least.


@dataclass(frozen=True)
class Replayer:
    """A `Demonstrator`."""

    sources: Mapping[str, Source]  # By the name of the task that each is carried to.
    identity: str = REPLAY

    def demonstrate(self, env: Env, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, str]]:
        env = cast(PosableEnv, env)
        for action in _Replay(env, self.sources[env.task.name]).actions():
            yield action.clip(-1, 1), env.task.instruction


class _Replay:
    def __init__(self, env: PosableEnv, source: Source) -> None:
        self._env, self._source, episode = env, source, source.episode
        self._hand, self._wrist = episode.obs[HAND], episode.obs[WRIST]
        self._chunks = np.split(episode.actions, episode.obs_steps[1:])

    def actions(self) -> Iterator[np.ndarray]:
        episode, slots = self._source.episode, self._source.slots
        then, now = object_poses(episode.obs)[0, :, POSITION], object_poses(self._env.sense())[:, POSITION]
        row, touched, shift = 0, 0, np.zeros(3)
        for touch, goal in Subtasks.of(episode, self._source.task.goal_supports).touches:
            touch, ours = min(touch, len(self._hand) - 1), slots.get(goal, TABLE)
            wanted = np.zeros(3) if TABLE in (goal, ours) else now[ours] - then[goal]
            if np.linalg.norm(wanted - shift) > SMALL_SHIFT:
                leave, arrive = self._free_stretch(touched, touch)
                yield from self._follow(row, leave, shift)
                height = self._hand[leave : arrive + 1, 2].max() + max(shift[2], wanted[2])
                yield from self._travel(arrive, wanted, height)
                row = arrive
            yield from self._follow(row, touch, wanted)
            row, touched, shift = touch, touch, wanted
        yield from self._follow(row, len(self._hand), shift)
        # The source ended at the instant of its success, which may come a little later here.
        yield from [episode.actions[-1].copy()] * LINGERING_STEPS
        yield from [np.append(np.zeros(6), episode.actions[0, 6:])] * LINGERING_STEPS

    def _free_stretch(self, start: int, end: int) -> tuple[int, int]:
        """The rows between two touches in which the hand is clear of both."""
        path = self._hand[start : end + 1]

        def clear_of(point: np.ndarray) -> np.ndarray:
            gaps = path - point
            return (np.linalg.norm(gaps, axis=1) > NEAR) & (np.linalg.norm(gaps[:, :2], axis=1) > ABOVE)

        clear = np.flatnonzero((clear_of(path[0]) | (start == 0)) & clear_of(path[-1]))
        rows = clear if clear.size else [path[:, 2].argmax()]
        return start + int(rows[0]), start + int(rows[-1])

    def _follow(self, start: int, end: int, shift: np.ndarray) -> Iterator[np.ndarray]:
        for row in range(start, end):
            steps = max(CORRECTING_STEPS, len(self._chunks[row]))
            correction = self._error(row, self._hand[row] + shift) / self._env.task.hand_speeds / steps
            yield from (np.append(action[:6] + correction, action[6:]) for action in self._chunks[row])

    def _travel(self, row: int, shift: np.ndarray, height: float) -> Generator[np.ndarray]:
        """Over at that height, and then down to the row's shifted place."""
        target = self._hand[row] + shift
        for _ in range(MOST_TRAVEL_STEPS):
            error = self._error(row, target)
            if np.linalg.norm(error[:3]) < ARRIVED:
                return
            if np.linalg.norm(error[:2]) > ABOVE:
                error[2] += height - target[2]
            motion = error / self._env.task.hand_speeds / TRAVELLING_STEPS
            motion[:2] /= max(1, np.abs(motion[:2]).max())  # In a straight line.
            yield np.append(motion, self._chunks[row][0, 6:])

    def _error(self, row: int, position: np.ndarray) -> np.ndarray:
        from scipy.spatial.transform import Rotation  # Slow to import, and many runs replay nothing.

        obs = self._env.sense()
        turn = Rotation.from_quat(self._wrist[row]) * Rotation.from_quat(obs[WRIST]).inv()
        return np.concatenate([position - obs[HAND], turn.as_rotvec()])

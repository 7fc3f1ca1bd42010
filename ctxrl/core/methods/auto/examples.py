"""What cloning samples from successes on other layouts: changed states, or frames that were drawn there."""

import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np

from ctxrl.core.episode import Episode, derive_seed
from ctxrl.core.methods.auto.drawing import Draw
from ctxrl.core.methods.auto.layouts import Layouts, starts_of
from ctxrl.core.methods.cloning.training import Examples, briskness
from ctxrl.core.nets.vision import compact_for, learns_to_see, without_frames
from ctxrl.core.object_poses import FINGERS, HAND, OBJECTS, WRIST
from ctxrl.core.protocols import CloneablePolicy, CloningBatch, Task, history_of
from ctxrl.core.rollout.engine import Rollouts
from ctxrl.core.utils.progress import progress

FRAMES_PER_JOB, SUCCESSES_PER_JOB = 200, 3


def can_move(policy: CloneablePolicy, tasks: Sequence[Task]) -> bool:
    reads_slots = policy.view.obs == "state" and {HAND, WRIST, FINGERS, OBJECTS} <= set(policy.obs_keys)
    return reads_slots and not history_of(policy) and all(task.hand_speeds for task in tasks)


def can_draw(policy: CloneablePolicy, tasks: Sequence[Task]) -> bool:
    return policy.view.obs == "pixels" and not history_of(policy) and all(task.scene for task in tasks)


def tells_poses(episode: Episode) -> bool:
    """An imported one may not."""
    return OBJECTS in episode.obs and bool(episode.states.size)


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
        self._layouts = Layouts(successes, tasks, starts_of([*seen, *successes]))

    def batch(self, rows: np.ndarray, rng: np.random.Generator) -> CloningBatch:
        batch = super().batch(rows, rng)
        self._layouts.move(batch.obs, batch.actions, rows, rng)
        return batch


@dataclass
class DrawnExamples:
    """The samples go into `file` as the workers send them, so memory does not grow with their number."""

    successes: Sequence[Episode]
    policy: CloneablePolicy
    tasks: Sequence[Task]
    seen: Sequence[Episode]
    most_frames: int
    seed: int
    rollouts: Rollouts
    file: IO[bytes]

    def __post_init__(self) -> None:
        solved = {episode.summary.task for episode in self.successes}
        self.tasks = [task for task in self.tasks if task.name in solved]
        self._each = max(1, self.most_frames // len(self.tasks))
        self.frames = self._each * len(self.tasks)
        self.prompts: Sequence[str] = [task.instruction for task in self.tasks]

    def prepare(self) -> None:
        self._record  # noqa: B018

    def sample(self, size: int, rng: np.random.Generator) -> CloningBatch:
        rows, width = rng.integers(self.frames, size=size), self._record.itemsize
        read = bytearray().join(os.pread(self.file.fileno(), width, row * width) for row in rows)
        samples = np.frombuffer(read, self._record)
        obs = {key: samples[key] for key in self.policy.obs_keys}
        return CloningBatch(obs, [self.prompts[row // self._each] for row in rows], samples["actions"])

    @functools.cached_property
    def _record(self) -> np.dtype:
        """How a sample lies in the file, once all have been drawn."""
        jobs, done = list(self._jobs()), 0
        offsets = np.cumsum([0, *(job.frames for job in jobs)])
        with progress("drawing", self.frames) as update:
            for number, (obs, actions) in self.rollouts.run_jobs(jobs):
                columns = compact_for(self.policy, {key: obs[key] for key in self.policy.obs_keys})
                columns["actions"] = actions
                record = np.dtype(
                    [(key, rows.dtype, rows.shape[1:]) for key, rows in columns.items()], align=True
                )
                self.file.seek(offsets[number] * record.itemsize)
                self.file.write(np.rec.fromarrays(list(columns.values()), record).tobytes())
                update(done := done + len(actions), "")
        self.file.flush()
        return record

    def _jobs(self) -> Iterator[Draw]:
        starts = starts_of([*filter(tells_poses, self.seen), *self.successes])
        for task in self.tasks:
            own = [without_frames(each) for each in self.successes if each.summary.task == task.name]
            worth = briskness(own)
            for first in range(0, self._each, FRAMES_PER_JOB):
                seed = derive_seed(self.seed, "drawing", task.name, first)
                chosen = np.random.default_rng(seed).choice(
                    len(own), SUCCESSES_PER_JOB, p=worth / worth.sum()
                )
                yield Draw(
                    task,
                    self.rollouts.view,
                    successes=[own[number] for number in chosen],
                    starts=starts[task.name],
                    horizon=self.policy.horizon,
                    frames=min(FRAMES_PER_JOB, self._each - first),
                    draft=learns_to_see(self.policy),
                    seed=seed,
                )

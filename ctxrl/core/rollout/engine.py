"""The rollout engine: workers step the simulators, and the policy serves them in batches."""

import logging
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from ctxrl.core.episode import Episode, EpisodeStore, Plan, Summary, derive_seed
from ctxrl.core.errors import CtxrlError, UsageError
from ctxrl.core.nets.vision import without_frames
from ctxrl.core.protocols import TURN, Arrays, Demonstrator, Policy, Task, View, has_memory
from ctxrl.core.rollout.jobs import Crash, Job, Play, Request, Workers, stack
from ctxrl.core.rollout.video import own_frames, rendered

log = logging.getLogger(__name__)

ATTEMPTS = 2
ERRORS_IN_A_ROW = 10  # More than this is a broken setup, not bad luck.

OnEpisode = Callable[[Summary], None]


@dataclass
class RunningEpisode:
    """An episode under way."""

    plan: Plan
    attempt: int = 1
    decisions: list[Arrays] = field(default_factory=list)


class Rollouts(ABC):
    """Runs planned episodes into a store. One that is there already is not run again."""

    real_time = False  # Nothing may compete with its steps for the processor.

    def __init__(self, store: EpisodeStore, view: View, workers: Workers | None) -> None:
        self.store, self.view, self._renderers = store, view, workers
        self._loaded: dict[int, str] = {}  # The task that each worker ran last.

    @abstractmethod
    def run(
        self,
        plans: Sequence[Plan],
        policy: Policy | Demonstrator,
        on_episode: OnEpisode = ...,
        retry_stored_errors: bool = ...,
    ) -> list[Summary]:
        """The summaries of `plans`, in their order."""

    def frames_at(self, task: Task, episode: Episode, steps: np.ndarray) -> np.ndarray:
        frames = own_frames(episode, steps)
        return rendered(task, episode, steps, self._renderers) if frames is None else frames

    def run_jobs[Result](self, jobs: Sequence[Job[Result]]) -> Iterator[tuple[int, Result]]:
        """Jobs that need no policy. Yields each one's number and result, as it comes."""
        workers, attempts = self._renderers, Counter[int]()
        assert workers
        queues: dict[str, deque[int]] = {}
        for number, job in enumerate(jobs):
            queues.setdefault(job.task.name, deque()).append(number)
        running: dict[int, int] = {}
        finished: list[tuple[int, Result]] = []
        while True:
            for worker in range(workers.size):
                if queues and worker not in running:
                    running[worker] = self._take_next(worker, queues)
                    workers.send(worker, jobs[running[worker]])
            yield from finished
            if not running:
                return
            finished = []
            for worker, message in workers.receive():
                number = running.pop(worker)
                attempts[number] += 1
                if not isinstance(message, Crash):
                    finished.append((number, message))
                elif attempts[number] < ATTEMPTS:
                    queues.setdefault(jobs[number].task.name, deque()).append(number)
                else:
                    raise CtxrlError(f"a worker failed on {jobs[number].task.name}: {message.reason}")

    def _take_next[Work](self, worker: int, queues: dict[str, deque[Work]]) -> Work:
        """Loading a scene takes seconds, so a worker stays with its task while that has work left."""
        task = self._loaded.get(worker)
        if task not in queues:
            crowd = Counter(self._loaded.values())
            task = max(queues, key=lambda name: len(queues[name]) / (1 + crowd[name]))
        self._loaded[worker] = task
        work = queues[task].popleft()
        if not queues[task]:
            del queues[task]
        return work


class WorkerRollouts(Rollouts):
    def __init__(self, workers: Workers, store: EpisodeStore, view: View, keep_frames: bool = True) -> None:
        super().__init__(store, view, workers)
        self.workers, self._keep_frames = workers, keep_frames
        self._errors_in_a_row = 0

    def run(
        self,
        plans: Sequence[Plan],
        policy: Policy | Demonstrator,
        on_episode: OnEpisode = lambda summary: None,
        retry_stored_errors: bool = True,
    ) -> list[Summary]:
        done: dict[tuple[str, int], Summary] = {}
        queues: dict[str, deque[Plan]] = {}
        identity = policy.identity
        for plan in plans:
            stored = self.store.find(plan.task.name, plan.index)
            # Training on a GPU need not repeat its weights on resuming, so only a fixed policy is compared.
            if stored and (stored.seed != plan.seed or (retry_stored_errors and stored.policy != identity)):
                raise UsageError(f"{self.store.path(stored)} is another run's episode; move it out of there")
            if stored and not (stored.outcome == "error" and retry_stored_errors):
                done[stored.task, stored.index] = stored
                on_episode(stored)
            else:
                queues.setdefault(plan.task.name, deque()).append(plan)

        def keep(episode: Episode) -> None:
            self.store.add(episode if self._keep_frames else without_frames(episode))
            done[episode.summary.task, episode.summary.index] = episode.summary
            on_episode(episode.summary)

        # Compressing frames takes about as long as a GPU takes to act on them, so it runs beside the policy.
        with ThreadPoolExecutor(1) as writer:
            writes: deque[Future[None]] = deque()
            for episode in self._play(queues, policy, identity):
                writes.append(writer.submit(keep, episode))
                self._stop_if_broken(episode.summary)
                while writes and (writes[0].done() or len(writes) > self.workers.size):
                    writes.popleft().result()
            for write in writes:
                write.result()
        return [done[plan.task.name, plan.index] for plan in plans]

    def _play(
        self, queues: dict[str, deque[Plan]], policy: Policy | Demonstrator, identity: str
    ) -> Iterator[Episode]:
        demonstrator = policy if isinstance(policy, Demonstrator) else None
        in_progress: dict[int, RunningEpisode] = {}
        finished: list[Episode] = []

        def launch(worker: int, running: RunningEpisode) -> None:
            in_progress[worker] = running
            self.workers.send(worker, Play(running.plan, self.view, identity, demonstrator))

        while True:
            for worker in range(self.workers.size):
                if queues and worker not in in_progress:
                    launch(worker, RunningEpisode(self._take_next(worker, queues)))
            yield from finished  # After launching, so that no worker waits for the disk.
            if not in_progress:
                return
            finished, requests = [], {}
            for worker, message in self.workers.receive():
                if isinstance(message, Request):
                    requests[worker] = message.obs
                    continue
                running = in_progress.pop(worker)
                if isinstance(message, Episode):
                    message.decisions |= stack(running.decisions)
                    finished.append(message)
                elif isinstance(message, Crash) and running.attempt < ATTEMPTS:
                    launch(worker, RunningEpisode(running.plan, running.attempt + 1))
                elif isinstance(message, Crash):
                    finished.append(_lost(running.plan, identity, message.reason))
            if requests:
                # Not `isinstance`, which reads `identity` and so hashes the weights.
                for worker, actions in decide(cast(Policy, policy), requests, in_progress):
                    self.workers.send(worker, actions)

    def _stop_if_broken(self, summary: Summary) -> None:
        self._errors_in_a_row = self._errors_in_a_row + 1 if summary.outcome == "error" else 0
        if self._errors_in_a_row >= ERRORS_IN_A_ROW:
            raise CtxrlError(f"{ERRORS_IN_A_ROW} episodes in a row ended in error; the last: {summary.error}")


def decide(
    policy: Policy, requests: dict[int, Arrays], in_progress: dict[int, RunningEpisode]
) -> Iterator[tuple[int, np.ndarray]]:
    """Each worker that asked, with its chunk of actions. Its running keeps the rest of the decision."""
    for rows in _batches({worker: in_progress[worker].plan for worker in requests}, policy.batch_size):
        filler = next(iter(rows.values()))
        batch = [rows.get(row, filler) for row in range(policy.batch_size or len(rows))]
        obs = stack([requests[worker] for worker in batch])
        if has_memory(policy):
            obs[TURN] = np.array([(worker, len(in_progress[worker].decisions)) for worker in batch])
        decided = policy.act(
            obs,
            [in_progress[worker].plan.prompt for worker in batch],
            [in_progress[worker].plan.rng(len(in_progress[worker].decisions)) for worker in batch],
        )
        for row, worker in rows.items():
            decision = {key: values[row] for key, values in decided.items()}
            actions = decision.pop("actions")
            in_progress[worker].decisions.append(decision)
            yield worker, actions


def _batches(plans: dict[int, Plan], size: int | None) -> list[dict[int, int]]:
    """Maps of row to worker. With a fixed size, an episode's row depends on the episode alone."""
    if size is None:
        return [dict(enumerate(plans))]
    batches: list[dict[int, int]] = []
    taken: Counter[int] = Counter()
    for worker, plan in plans.items():
        row = (derive_seed(plan.task.name) + plan.index) % size
        if taken[row] == len(batches):
            batches.append({})
        batches[taken[row]][row] = worker
        taken[row] += 1
    return batches


def _lost(plan: Plan, policy: str, reason: str) -> Episode:
    log.warning("episode %d of %s ended in error: %s", plan.index, plan.task.name, reason)
    return Episode(
        Summary.of(plan, policy, "error", 0, reason),
        init_state=np.empty(0),
        actions=np.empty((0, plan.task.action_size)),
        states=np.empty((0, 0)),
        obs_steps=np.empty(0, int),
    )

"""What a worker does with its environment. `Play` is the one loop that steps a robot."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, Protocol, cast

import numpy as np

from ctxrl.core.episode import Episode, Outcome, Plan, Summary
from ctxrl.core.errors import CtxrlError
from ctxrl.core.protocols import Arrays, Demonstrator, Env, PosableEnv, Task, View

Ask = Callable[[Arrays], np.ndarray]  # An observation for the policy, and the chunk of actions it returns.
Gate = Callable[[np.ndarray], np.ndarray | None]  # The action to take in an action's place. None ends there.


DEMONSTRATOR_FRAME_STRIDE = 5  # As often as a VLA replans on LIBERO.
OTHER_GOALS_STRIDE = 4  # A scene may have ten goals to check.


class Job[Result](Protocol):
    @property
    def task(self) -> Task: ...

    @property
    def view(self) -> View: ...

    def run(self, env: Env, ask: Ask) -> Result: ...


@dataclass(frozen=True)
class Request:
    """From a worker: the policy is needed."""

    obs: Arrays


@dataclass(frozen=True)
class Crash:
    """From a worker, or on behalf of a dead one: the job was lost."""

    reason: str


@dataclass
class Recording:
    """An episode so far."""

    seen: dict[int, Arrays] = field(default_factory=dict)  # By the step that each precedes.
    actions: list[np.ndarray] = field(default_factory=list)
    states: list[np.ndarray] = field(default_factory=list)
    captions: list[str] = field(default_factory=list)
    decision_steps: list[int] = field(default_factory=list)
    other_goals: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Play:
    plan: Plan
    view: View
    policy: str
    demonstrator: Demonstrator | None = None

    @property
    def task(self) -> Task:
        return self.plan.task

    def run(self, env: Env, ask: Ask) -> Episode:
        recording = Recording()
        success = self.record(env, ask, recording)
        return self.episode(env, recording, "success" if success else "failure")

    def record(self, env: Env, ask: Ask, recording: Recording, gate: Gate = lambda action: action) -> bool:
        """Play, and return whether the task was done. If this raises, `recording` still holds the steps."""
        obs: Arrays | None = env.reset(self.plan.seed, self.plan.official_start)
        seen, actions, success = recording.seen, recording.actions, False

        def served() -> Iterator[tuple[np.ndarray, bool]]:
            while True:
                recording.decision_steps.append(len(actions))
                chunk = ask(seen[len(actions)])
                yield from ((action, number == len(chunk)) for number, action in enumerate(chunk, 1))

        def demonstrated(demonstrator: Demonstrator) -> Iterator[tuple[np.ndarray, bool]]:
            for number, (action, caption) in zip(count(1), demonstrator.demonstrate(env, self.plan.rng(0))):
                recording.captions.append(caption)
                yield action, number % DEMONSTRATOR_FRAME_STRIDE == 0

        moves = demonstrated(self.demonstrator) if self.demonstrator else served()
        pending = _unreached(env, self.plan.other_tasks)
        while not success and len(actions) < self.task.max_steps:
            if obs is not None:
                seen[len(actions)] = obs
            if (move := next(moves, None)) is None:
                break
            action, observes_next = move
            if not np.isfinite(action).all():
                raise ValueError("the policy returned an action that is not finite")
            if (admitted := gate(np.array(action, np.float64))) is None:
                break
            recording.states.append(env.state())
            actions.append(admitted)
            # State costs next to nothing, and every row is a training sample. Frames are dear.
            observe = (observes_next or self.view.obs == "state") and len(actions) < self.task.max_steps
            obs, success = env.step(admitted, observe)
            if pending and (success or len(actions) % OTHER_GOALS_STRIDE == 0):
                before, pending = pending, _unreached(env, pending)
                recording.other_goals |= {task.name: len(actions) for task in before if task not in pending}
        return success

    def episode(self, env: Env, recording: Recording, outcome: Outcome, error: str = "") -> Episode:
        """Without whatever was seen or decided for a step that never came."""
        steps = len(recording.actions)
        seen = {step: obs for step, obs in recording.seen.items() if step < steps}
        decision_steps = [step for step in recording.decision_steps if step < steps]
        reached = json.dumps(recording.other_goals) if recording.other_goals else ""
        return Episode(
            summary=replace(Summary.of(self.plan, self.policy, outcome, steps, error), reached=reached),
            init_state=env.init_state,
            actions=np.array(recording.actions) if steps else np.empty((0, self.task.action_size)),
            states=np.array(recording.states[:steps]) if steps else np.empty((0, 0)),
            obs_steps=np.array(list(seen), int),
            obs=stack(list(seen.values())),
            decisions={"steps": np.array(decision_steps)} if decision_steps else {},
            captions=recording.captions[:steps],
        )


def _unreached(env: Env, tasks: tuple[Task, ...]) -> tuple[Task, ...]:
    return tuple(task for task in tasks if not cast(PosableEnv, env).has_reached(task))


@dataclass(frozen=True)
class FirstObservation:
    """Begin an episode, to see that it can be done."""

    task: Task
    view: View = field(default_factory=lambda: View("pixels", 64))
    official_start: int | None = None

    def run(self, env: Env, ask: Ask) -> Arrays:
        return env.reset(0, self.official_start)


class Workers(Protocol):
    """Numbered workers, each running one job at a time."""

    size: int

    def send(self, worker: int, message: Job[Any] | np.ndarray) -> None:
        """Give an idle worker a job, or answer its `Request`."""

    def receive(self) -> list[tuple[int, Any]]:
        """Wait for at least one worker, and return each `Request`, `Crash` or result that has come."""


def run_alone[Result](job: Job[Result], workers: Workers, failure: str) -> Result:
    """A job that needs no policy, while the workers have no other."""
    workers.send(0, job)
    ((_, result),) = workers.receive()
    if isinstance(result, Crash):
        raise CtxrlError(f"{failure}: {result.reason}")
    return result


def stack(rows: list[Arrays]) -> Arrays:
    return {key: np.stack([row[key] for row in rows]) for key in rows[0]} if rows else {}

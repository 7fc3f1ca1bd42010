"""Rollouts on a real robot: one at a time, stored before they are labelled, and never retried unasked."""

import contextlib
import gc
import logging
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np

from ctxrl.core.episode import Episode, EpisodeStore, Label, Plan, Summary
from ctxrl.core.errors import CtxrlError
from ctxrl.core.protocols import Arrays, Demonstrator, Env, Policy, Task, View
from ctxrl.core.rollout.engine import OnEpisode, Rollouts, RunningEpisode, decide
from ctxrl.core.rollout.jobs import Ask, Play, Recording, stack

log = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class StoppedError(CtxrlError):
    """The operator or a hook said to stop."""

    exit_status = 130


class Robot(Env, Protocol):
    """Its `reset` only observes, and its `step` never reports success."""

    def connect(self) -> None:
        """Check that the robot answers, without moving it."""

    def home(self) -> None:
        """Move to the start pose."""

    def admit(self, action: np.ndarray) -> np.ndarray:
        """Wait until the next step is due, and return the part of the action that the limits allow."""

    def rest(self) -> Arrays:
        """Let the last action finish, and observe."""


class RobotDriver(Protocol):
    """A kind of robot, at one address. `Driver(spec)` makes one with default settings, and sends nothing."""

    def configure(self, arm_file: Path | None, recorded: Mapping[str, Any]) -> dict[str, Any]:
        """From --arm, or else from what an earlier run `recorded`. Returns the tables to record."""

    def task(self, prompt: str) -> Task:
        """Its name is the robot's address."""

    def demonstrator(self, prompt: str) -> Demonstrator:
        """The `scripted` policy. Raises UsageError if there is none."""

    def drive(self, view: View, dry_run: bool) -> AbstractContextManager[Robot]:
        """Holds the robot for this run alone. In a dry run, it observes and sends no command."""


class Labeller(Protocol):
    def label(self, episode: Episode, store: EpisodeStore, just_ended: bool) -> Label:
        """Unless it has `just_ended`, the scene may no longer be as the episode left it."""


class SceneResetter(Protocol):
    def clear(self) -> None:
        """Return once the robot may move to its start pose."""

    def set_scene(self, plan: Plan) -> None:
        """Return once the episode may begin."""


class RobotRollouts(Rollouts):
    """Drives the robot from the calling thread, so that no command can outlive an exception or a signal.

    Any fault ends the run. When a person starts it again, an episode without a label gets one, an aborted
    one is played anew beside its old file, and a discarded one stays as it is.
    """

    real_time = True

    def __init__(
        self,
        robot: Robot,
        store: EpisodeStore,
        view: View,
        resetter: SceneResetter,
        labeller: Labeller,
        early_label: Callable[[], Label | None],
    ) -> None:
        """`early_label` is asked before every step, and a label from it ends the episode."""
        super().__init__(store, view, workers=None)
        self._robot, self._resetter = robot, resetter
        self._labeller, self._early_label = labeller, early_label

    def run(
        self,
        plans: Sequence[Plan],
        policy: Policy | Demonstrator,
        on_episode: OnEpisode = lambda summary: None,
        retry_stored_errors: bool = True,
    ) -> list[Summary]:
        summaries = []
        for plan in plans:
            summary = self.store.find(plan.task.name, plan.index)
            if not summary:
                self._prepare(plan, policy)
                episode, label = self._attempt(plan, policy)
                summary = self._label(episode, label, just_ended=True)
            elif summary.outcome == "unknown":
                summary = self._label(self.store.read(summary, images=True), None, just_ended=False)
            summaries.append(summary)
            on_episode(summary)
        return summaries

    def _prepare(self, plan: Plan, policy: Policy | Demonstrator) -> None:
        """The arm goes home first, so that it stands still while hands are in the scene."""
        self._robot.connect()
        self._resetter.clear()
        self._robot.home()
        warm_up(self._robot, plan, policy)
        self._resetter.set_scene(plan)

    def _attempt(self, plan: Plan, policy: Policy | Demonstrator) -> tuple[Episode, Label | None]:
        play, running, ask = in_this_thread(plan, policy, self.view)
        recording, label = Recording(), None

        def gate(action: np.ndarray) -> np.ndarray | None:
            nonlocal label
            action, pressed = self._robot.admit(action), self._early_label()
            label = pressed if recording.actions else None
            return None if label else action

        def keep(episode: Episode) -> Episode:
            episode.decisions |= stack(running.decisions[: len(episode.decisions.get("steps", ()))])
            self.store.add(episode)
            return episode

        try:
            with _no_collector():
                play.record(self._robot, ask, recording, gate)
            final_obs = self._robot.rest()
        except BaseException as error:
            reason = _reason(error)
            with _undisturbed():
                if recording.seen:
                    episode = play.episode(self._robot, recording, "aborted", reason)
                    earlier = [found.attempt for found in self.store.aborted() if found.index == plan.index]
                    episode.summary = replace(episode.summary, attempt=1 + max(earlier, default=0))
                    path = self.store.path(keep(episode).summary)
                    log.warning("episode %d is stored as aborted, in %s", plan.index, path)
            if isinstance(error, Exception) and not isinstance(error, CtxrlError):
                raise CtxrlError(reason) from error
            raise
        with _undisturbed():
            episode = play.episode(self._robot, recording, "unknown")
            episode.final_obs, episode.final_state = final_obs, self._robot.state()
            return keep(episode), label

    def _label(self, episode: Episode, label: Label | None, just_ended: bool) -> Summary:
        summary = episode.summary
        try:
            label = label or self._labeller.label(episode, self.store, just_ended)
        except BaseException:
            log.warning(
                "episode %d is stored without a label, in %s", summary.index, self.store.path(summary)
            )
            raise
        with _undisturbed():
            summary = self.store.label(summary, label)
        log.info("episode %d: %s after %d steps", summary.index, summary.outcome, summary.steps)
        return summary


def warm_up(robot: Robot, plan: Plan, policy: Policy | Demonstrator) -> None:
    """A policy may take minutes over its first answer to a prompt. That must pass before anyone says go."""
    if not isinstance(policy, Demonstrator):
        list(decide(policy, {0: robot.reset(plan.seed, None)}, {0: RunningEpisode(plan)}))


def in_this_thread(plan: Plan, policy: Policy | Demonstrator, view: View) -> tuple[Play, RunningEpisode, Ask]:
    """What it takes to play a plan in this thread."""
    running = RunningEpisode(plan)

    def ask(obs: Arrays) -> np.ndarray:
        ((_, actions),) = decide(cast(Policy, policy), {0: obs}, {0: running})
        return actions

    demonstrator = policy if isinstance(policy, Demonstrator) else None
    return Play(plan, view, policy.identity, demonstrator), running, ask


def _reason(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return "interrupted" if isinstance(error, KeyboardInterrupt) else "terminated"
    return str(error) if isinstance(error, CtxrlError | ValueError) else f"{type(error).__name__}: {error}"


@contextlib.contextmanager
def _no_collector() -> Iterator[None]:
    """With torch loaded, a full garbage collection takes a good part of a control period."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Hold back a second Ctrl-C, or a first, until the episode is on disk."""
    held: list[int] = []
    handlers = {stop: signal.signal(stop, lambda number, frame: held.append(number)) for stop in STOP_SIGNALS}
    try:
        yield
    finally:
        for stop, handler in handlers.items():
            signal.signal(stop, handler)
    if held:
        signal.raise_signal(held[0])

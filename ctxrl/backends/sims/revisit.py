"""Loading an episode's stored states into its simulator, for what the recording left out."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any
from xml.etree import ElementTree

import numpy as np

from ctxrl.backends.tasks import resolve_tasks
from ctxrl.core.episode import Episode, Outcome, Summary
from ctxrl.core.errors import UsageError
from ctxrl.core.nets.vision import has_frames
from ctxrl.core.protocols import Arrays, Task, View, is_image
from ctxrl.core.rollout.jobs import Ask, Workers, run_alone, stack
from ctxrl.datasets.artifact import has_benchmark_physics

RUN_UP = 8  # Steps in which the gripper's command, which no state holds, crosses its whole range.
FURTHEST_START = 0.6  # Metres. Can's layouts, which vary widely, stay within this.
SAME_PLACE = 0.001
PARKED = 5.0  # robosuite leaves the objects that a task does not use further away than this.


def can_revisit(task_name: str) -> bool:
    """Whether its environment would be a `PandaEnv`."""
    return has_benchmark_physics(task_name)


@dataclass(frozen=True)
class Revisited:
    obs: Arrays = field(default_factory=dict)  # A row for each state.
    outcome: Outcome = "unknown"
    mismatch: str = ""  # Why the states are not this task's, if they are not.


@dataclass(frozen=True)
class Revisit:
    """A worker's job."""

    task: Task
    view: View
    summary: Summary
    states: np.ndarray
    actions: np.ndarray | None = None  # With them, the outcome is checked too.
    scene: str | None = None  # The recording's MuJoCo model.

    def run(self, env: Any, ask: Ask) -> Revisited:
        env.reset(self.summary.seed, self.summary.official_start)
        if mismatch := self._adopt_scene(env):
            return Revisited(mismatch=mismatch)
        rows, success = [], False
        for state in self.states:
            env._load(state)
            rows.append(env._observe())
            success = success or bool(env.world._check_success())
        if self.actions is None:
            return Revisited(stack(rows))
        if not success:  # The state after the last action is not stored, and may be the first to succeed.
            for state, action in zip(self.states[-RUN_UP:], self.actions[-RUN_UP:], strict=True):
                env._load(state)
                _, success = env.step(action.astype(np.float64), observe=False)
        # Without the recorded poses of fixtures, a miss may be theirs and not the robot's.
        miss: Outcome = "failure" if self.scene or not _fixtures(env) else "unknown"
        return Revisited(stack(rows), "success" if success else miss)

    def _adopt_scene(self, env: Any) -> str:
        """Returns why it cannot be done, if it cannot."""
        if self.states.shape[1] != (width := len(env.state())):
            return f"its states have {self.states.shape[1]} numbers, not {width}"
        if not np.isfinite(self.states).all():
            return "its states are not finite"
        model, data = env.world.sim.model._model, env.world.sim.data._data
        fresh = data.xpos.copy()
        if self.scene:
            recorded = ElementTree.fromstring(self.scene)
            if not _same_objects(model, recorded):
                return f"its scene holds other objects than {self.task.name}"
            if not hasattr(env.world, "fixtures") and (moved := _moved_furniture(model, recorded)):
                return f"its scene has {moved} elsewhere than {self.task.name} does"
            _place(model, recorded, _fixtures(env))
        if self.actions is None:
            return ""
        # A recorder's fault can leave every object in a heap on the floor, where a goal holds by accident.
        env._load(self.states[0])
        for name in _objects(model.body(number).name for number in range(model.nbody)):
            body = model.body(name).id
            gap = np.linalg.norm(data.xpos[body] - fresh[body])
            if gap > FURTHEST_START and np.linalg.norm(fresh[body]) < PARKED:
                return f"it begins with {name} {gap:.1f} m from where the task puts it"
        return ""


def run_revisit(job: Revisit, workers: Workers) -> Revisited:
    return run_alone(
        job, workers, f"the simulator cannot load episode {job.summary.index} of {job.task.name}"
    )


def between_observations(episode: Episode, steps: np.ndarray, workers: Workers) -> Arrays:
    """What one of ctxrl's own episodes would have observed at those steps."""
    summary = episode.summary
    if not can_revisit(summary.task):
        raise UsageError(
            f"{summary.task} was observed only where the policy looked, and cannot be simulated again; "
            "--fill hold repeats each look until the next"
        )
    sizes = [rows.shape[1] for key, rows in episode.obs.items() if is_image(key)]
    seen = _observe_again(episode, steps, View("pixels", sizes[0]) if sizes else View(), workers)
    return {key: seen[key] for key in episode.obs}


def with_frames(episode: Episode, workers: Workers) -> Episode:
    """Frames that the store dropped are drawn again from the states."""
    if not episode.summary.dropped_frames or has_frames(episode.obs):
        return episode
    seen = _observe_again(episode, episode.obs_steps, View("pixels", episode.summary.dropped_frames), workers)
    return replace(episode, obs=seen | episode.obs)


def _observe_again(episode: Episode, steps: np.ndarray, view: View, workers: Workers) -> Arrays:
    summary = episode.summary
    (task,) = resolve_tasks([summary.task])
    seen = run_revisit(Revisit(task, view, summary, episode.states[steps]), workers)
    if seen.mismatch:
        raise UsageError(f"cannot simulate episode {summary.index} of {summary.task}: {seen.mismatch}")
    return seen.obs


def _same_objects(model: Any, recorded: ElementTree.Element) -> bool:
    ours = _objects(model.joint(number).name for number in range(model.njnt))
    theirs = _objects(joint.get("name", "") for joint in recorded.iterfind("worldbody//joint"))
    # LIBERO has put a prefix on an object's name since its demonstrations were recorded.
    return len(ours) == len(theirs) and all(map(str.endswith, ours, theirs))


def _moved_furniture(model: Any, recorded: ElementTree.Element) -> str:
    """A peg, a bin or a table. robosuite's goals are tied to where it puts them, and MimicGen moves them."""
    ours = set(_objects(model.body(number).name for number in range(model.nbody)))
    for body in recorded.iterfind("worldbody/body"):
        name, position = body.get("name", ""), np.array(body.get("pos", "0 0 0").split(), float)
        fixed = name in ours and not model.body(name).jntnum[0] and not name.startswith("Visual")
        if fixed and np.linalg.norm(model.body(name).pos - position) > SAME_PLACE:
            return name
    return ""


def _objects(names: Iterable[str]) -> list[str]:
    return [name for name in names if name and not re.match(r"(robot|gripper)\d", name)]


def _fixtures(env: Any) -> set[str]:
    return {fixture.root_body for fixture in getattr(env.world, "fixtures", [])}


def _place(model: Any, recorded: ElementTree.Element, fixtures: set[str]) -> None:
    """Fixtures have no joint to the world, so their poses are in the model and not in the states."""
    for body in recorded.iter("body"):
        if body.get("name") in fixtures:
            model.body(body.get("name")).pos = np.array(body.get("pos", "0 0 0").split(), float)
            model.body(body.get("name")).quat = np.array(body.get("quat", "1 0 0 0").split(), float)

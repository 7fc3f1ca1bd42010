"""From options to the artifacts, tasks, policy and workers that a command runs with."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ctxrl.backends import gpus
from ctxrl.backends.policies import USERS_CODE, canonical_spec, load_policy, policy_artifact, runs_users_code
from ctxrl.backends.policies.python.policy import PythonPolicy
from ctxrl.backends.tasks import resolve_tasks, robot_driver
from ctxrl.backends.workers import cluster
from ctxrl.backends.workers.local import LocalWorkers
from ctxrl.core.episode import Summary
from ctxrl.core.errors import UsageError
from ctxrl.core.evaluation import plan_episodes, run_counted, warn_of_one_start
from ctxrl.core.finetune.per_prompt import PerPromptPolicy
from ctxrl.core.protocols import Demonstrator, Policy, Task, View, check_prompt
from ctxrl.core.rollout.engine import Rollouts, WorkerRollouts
from ctxrl.datasets import lineage
from ctxrl.datasets.artifact import Artifact, check_free, produce
from ctxrl.datasets.index import IndexedStore
from ctxrl.pipeline.options import MOST_DEFAULT_WORKERS, ArmOptions, NoResult, RolloutOptions
from ctxrl.pipeline.resources import camera_workers, require_disk
from ctxrl.pipeline.robot import RobotSetup, set_up_robot
from ctxrl.pipeline.trial import try_out

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    """A policy, ready to run on some tasks."""

    options: RolloutOptions
    tasks: list[Task]
    policy: Policy | Demonstrator
    policy_spec: str
    policy_artifact: Artifact | None
    view: View
    workers: LocalWorkers  # The first may have loaded a task already.
    arm: RobotSetup | None = None

    @property
    def settings(self) -> dict[str, Any]:
        return self.options.recorded(
            task=[task.name for task in self.tasks],
            instruction_source=sorted({task.instruction_source for task in self.tasks}),
            policy=None if self.policy_artifact else canonical_spec(self.policy_spec, self.policy),
            policy_identity=self.policy.identity,
            obs=self.view.obs,
            image_size=self.view.image_size,
            **(self.arm.settings if self.arm else {}),
        )

    @property
    def prompts(self) -> list[str]:
        return [task.instruction for task in self.tasks]

    @property
    def parents(self) -> dict[str, list[Artifact]]:
        return {"policy": [self.policy_artifact]} if self.policy_artifact else {}

    def served_policy(self, purpose: str) -> Policy:
        if isinstance(self.policy, Demonstrator):
            raise UsageError(
                f"the scripted demonstrator cannot {purpose}; give --policy one from 'ctxrl pretrain'"
            )
        return self.policy

    @contextlib.contextmanager
    def rollouts(self, artifact: Artifact, keep_frames: bool = False) -> Iterator[Rollouts]:
        """`keep_frames` stores them whatever the options say, for a caller that drops them later."""
        if self.arm:
            with self.arm.rollouts(IndexedStore(artifact.path), self.view) as rollouts:
                yield rollouts
        else:
            keep = keep_frames or self.options.keep_frames is not False
            with _ray_workers(self.options) if self.options.ray else self.workers as workers:
                yield WorkerRollouts(workers, IndexedStore(artifact.path), self.view, keep)

    @contextlib.contextmanager
    def played(self, command: str, episodes: int) -> Iterator[tuple[Artifact, list[Summary], list[str]]]:
        """`collect`'s or `eval`'s artifact and episodes, and the tasks whose episodes all began alike."""
        options = self.options
        plans = plan_episodes(
            self.tasks, episodes, options.seed, options.prompt, evaluation=command == "eval"
        )
        self.require_disk_for(episodes)
        with produce(options.out, command, "store", self.settings, self.parents, "episodes") as artifact:
            with self.rollouts(artifact) as rollouts:
                summaries = run_counted(rollouts, plans, self.policy)
            yield artifact, summaries, warn_of_one_start(rollouts.store, summaries, self.tasks)

    def require_disk(self, steps: int, at_most: bool, advice: str = "give --no-keep-frames") -> None:
        if self.view.obs == "pixels" and all(task.redrawable for task in self.tasks):
            require_disk(self.options.out, self.view.image_size, steps, at_most, advice)

    def require_disk_for(self, episodes: int, time_limit: int | None = None) -> None:
        """That many of each task."""
        if self.options.keep_frames is not False:
            steps = episodes * sum(task.within(time_limit).max_steps for task in self.tasks)
            self.require_disk(steps, at_most=True)


def _ray_workers(options: RolloutOptions) -> cluster.RayWorkers:
    assert options.ray
    room = sum(min(cpus, MOST_DEFAULT_WORKERS) for cpus in cluster.connect(options.ray))
    return cluster.RayWorkers(options.workers or max(room, 1), options.worker_timeout)


def split_code(artifact: str, policy: str | None) -> str | None:
    """Beside a policy's folder, --policy can only name the code that it runs."""
    if policy and not (policy.startswith(USERS_CODE) and Path(artifact).is_dir()):
        raise UsageError("the policy is named twice: give it as the argument or with --policy")
    return policy


def set_up(options: RolloutOptions, source: Artifact | None = None, code: str | None = None) -> Setup:
    """The policy and tasks come from the options, or else from `source` or the policy's own manifest.

    With --dry-run, the command ends here, before it has written anything.
    """
    spec = options.policy or (source and lineage.policy_spec(source))
    if options.out:
        check_free(options.out)
    tasks = resolve_tasks(options.task)
    if not spec:
        raise UsageError("no policy: give --policy a policy's folder, scripted or random")
    artifact = policy_artifact(spec)
    if not tasks and (origin := source or artifact):
        tasks = resolve_tasks(lineage.task_names(origin))
    if not tasks:
        raise UsageError("no task: give --task, such as libero_goal/0; 'ctxrl tasks' lists them")
    arm = _arm(options, tasks, source, artifact)
    if not options.prompt_source and (origin := source or artifact) and tasks[0].other_instructions:
        options = options.model_copy(
            update={"prompt_source": lineage.inherited_setting(origin, "prompt_source")}
        )
    tasks = [_as_chosen(task, options) for task in ([arm.task] if arm else tasks)]
    if options.ray:
        cluster.connect(options.ray)  # Before a model is loaded or a folder made.
    policy = (
        arm.driver.demonstrator(arm.task.instruction)
        if arm and spec == "scripted"
        else load_policy(spec, tasks, options.device, inherited=not options.policy, code=code)
    )
    if code and not runs_users_code(policy):
        raise UsageError(f"{spec} runs none of your code, so leave out --policy")

    for prompt in dict.fromkeys(options.prompt or task.instruction for task in tasks):
        check_prompt(policy, prompt)
        if isinstance(policy, PerPromptPolicy) and not policy.is_tuned_for(prompt):
            log.info("the policy from before finetuning answers %r", prompt)

    needs = View() if isinstance(policy, Demonstrator) else policy.view
    view = View(options.obs or needs.obs, options.image_size or needs.image_size)
    if needs.obs == "pixels" and view.obs != "pixels":
        raise UsageError("this policy reads the cameras, so it needs --obs pixels")
    if options.image_size and view.obs == "state" and not arm:
        raise UsageError("--image-size has no effect without frames; give --obs pixels")
    if isinstance(policy, PythonPolicy):
        policy.adopt(view)
    if view.obs == "pixels" and not arm and not options.ray:
        if tasks[0].redrawable:
            fitting = camera_workers(options.worker_count(), chosen=bool(options.workers))
            options = options.model_copy(update={"workers": fitting})
        gpus.claim_for_renderers(options.device, options.worker_count())
    if arm and options.dry_run:
        arm.dry_run(policy, view)
        raise NoResult
    workers = LocalWorkers(options.worker_count(), options.worker_timeout)
    if not arm:
        try_out(tasks, policy, view, options, workers)
    return Setup(options, tasks, policy, spec, artifact, view, workers, arm)


def _as_chosen(task: Task, options: RolloutOptions) -> Task:
    if options.keep_frames is False and not task.redrawable:
        raise UsageError(f"--no-keep-frames would lose those of {task.name}, which cannot be drawn again")
    if source := options.prompt_source:
        if not (instruction := dict(task.other_instructions).get(source)):
            raise UsageError(f"--prompt-source is for LIBERO's tasks, and {task.name} is not one")
        task = replace(task, instruction=instruction, instruction_source=source)
    return replace(task, proprioception=tuple(options.proprioception) or task.proprioception)


def _arm(
    options: RolloutOptions, tasks: list[Task], source: Artifact | None, policy: Artifact | None
) -> RobotSetup | None:
    if any(robot_driver(task.name) for task in tasks):
        if options.ray:
            raise UsageError("--ray is for simulators: a real arm is driven from this machine")
        return set_up_robot(options, tasks, source, policy)
    names = {*ArmOptions.model_fields, *([] if options.sends_prompt else ["prompt"])}
    for name in options.model_dump(include=names, exclude_defaults=True):
        raise UsageError(f"--{name.replace('_', '-')} is for a real arm, and {tasks[0].name} is simulated")
    return None

"""From options and earlier artifacts to a real arm, with whoever labels its episodes and sets its scene."""

import contextlib
import json
import logging
import signal
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

from ctxrl.backends.robots.hooks import LabelCommand, ResetCommand
from ctxrl.backends.robots.operator import at_terminal, require_terminal
from ctxrl.backends.tasks import robot_driver
from ctxrl.core.episode import Plan
from ctxrl.core.errors import CtxrlError, UsageError
from ctxrl.core.protocols import Demonstrator, Policy, Task, View
from ctxrl.core.rollout.engine import Rollouts
from ctxrl.core.rollout.jobs import Recording
from ctxrl.core.rollout.real_robot import Labeller, RobotDriver, RobotRollouts, in_this_thread, warm_up
from ctxrl.core.settings import VlmSettings
from ctxrl.datasets.artifact import Artifact
from ctxrl.datasets.store import Store
from ctxrl.pipeline.options import LabellerOptions, RolloutOptions

log = logging.getLogger(__name__)

PREFIX = "arm_"  # In a manifest, before each table of the driver's settings.


@dataclass(frozen=True)
class RobotSetup:
    options: RolloutOptions
    driver: RobotDriver
    task: Task
    tables: dict[str, Any]  # The driver's settings.
    labeller: Labeller | None  # None is the operator.

    @property
    def settings(self) -> dict[str, Any]:
        return {"prompt": self.task.instruction} | {
            PREFIX + name: table for name, table in self.tables.items()
        }

    @contextlib.contextmanager
    def rollouts(self, store: Store, view: View) -> Iterator[Rollouts]:
        reset_cmd, labeller = self.options.reset_cmd, self.labeller
        with contextlib.ExitStack() as stack:
            robot = stack.enter_context(self.driver.drive(view, dry_run=False))
            if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # A dropped login must store its episode.
                signal.signal(signal.SIGHUP, lambda number, frame: sys.exit(128 + number))
            if reset_cmd and labeller:
                yield RobotRollouts(robot, store, view, ResetCommand(reset_cmd), labeller, lambda: None)
            else:
                operator = stack.enter_context(at_terminal())
                resetter = ResetCommand(reset_cmd) if reset_cmd else operator
                yield RobotRollouts(robot, store, view, resetter, labeller or operator, operator.early_label)

    def dry_run(self, policy: Policy | Demonstrator, view: View) -> None:
        play, _, ask = in_this_thread(
            Plan(self.task, 0, self.options.seed, self.task.instruction), policy, view
        )
        with self.driver.drive(view, dry_run=True) as arm:
            arm.connect()
            warm_up(arm, play.plan, policy)
            try:
                play.record(arm, ask, Recording())
            except ValueError as error:
                raise CtxrlError(str(error)) from error
        log.info("dry run: nothing was sent to the arm, and nothing is stored")


def set_up_robot(
    options: RolloutOptions, tasks: Sequence[Task], source: Artifact | None, policy: Artifact | None
) -> RobotSetup:
    """The prompt and the settings may come from earlier runs on the same arm. Commands to run never do."""
    if len(tasks) > 1 or (options.workers or 1) > 1:
        raise UsageError("an arm runs one episode at a time, so it takes one --task and one worker")
    name = tasks[0].name
    reused = _runs_on(name, source) if source else []
    earlier = reused or (_runs_on(name, policy) if policy else [])
    if not earlier and not options.task:
        raise UsageError(
            f"the runs that set the limits of {name} are gone; give --task, --prompt and any --arm yourself"
        )
    prompts = [options.prompt] if options.prompt else sorted({settings["prompt"] for settings in earlier})
    if len(prompts) != 1:
        seen = f"; earlier runs had {' and '.join(map(repr, prompts))}" if prompts else ""
        raise UsageError(f"an arm has no instruction of its own, so say what to do with --prompt{seen}")
    # A policy may go on to a new goal, but episodes and a discriminator hold labels for their own.
    others = {settings["prompt"] for settings in reused} - set(prompts)
    if others and source and source.manifest.kind != "policy":
        raise UsageError(
            f"{source.path} rests on episodes labelled for {min(others)!r}, not {prompts[0]!r}; "
            "collect some under the new prompt, or start from the policy"
        )
    driver = cast(RobotDriver, robot_driver(name))
    tables = driver.configure(options.arm, {} if options.arm else _recorded_tables(earlier))
    if earlier and not (options.task and options.prompt and options.arm):
        limits = "" if options.arm else ", with the limits and mapping of the runs before"
        log.info("the task is %r on %s%s", prompts[0], name, limits)

    labeller = None
    if not options.dry_run:
        labeller = load_labeller(options, options.device)
        needed = [] if labeller else ["--label-cmd or --label-vlm"]
        if needed := needed + ([] if options.reset_cmd else ["--reset-cmd ('true' if the scene needs none)"]):
            require_terminal(", and ".join(needed))
    return RobotSetup(options, driver, driver.task(prompts[0]), tables, labeller)


def load_labeller(options: LabellerOptions, device: str) -> Labeller | None:
    if options.label_cmd and options.label_vlm:
        raise UsageError("give --label-cmd or --label-vlm, not both")
    if not options.label_vlm:
        return LabelCommand(options.label_cmd) if options.label_cmd else None
    if options.label_vlm == "offline":
        raise UsageError("offline sees no pictures, so it cannot judge; give openai:MODEL or hf:MODEL")
    from ctxrl.backends.robots.judge import VlmJudge
    from ctxrl.backends.vlms import load_chat_model

    settings = options if isinstance(options, VlmSettings) else VlmSettings()
    return VlmJudge(load_chat_model(options.label_vlm, settings, device))


def _runs_on(name: str, artifact: Artifact) -> list[dict[str, Any]]:
    """The settings of the nearest runs on this arm: the artifact's own, or else its parents'."""
    settings = artifact.manifest.settings
    if "instruction_source" in settings and "://" in settings["task"][0]:  # It drove a robot.
        return [settings] if settings.get("task") == [name] else []
    found = []
    for role in ("store", "policy"):
        with contextlib.suppress(UsageError):  # A policy runs without its parents.
            found += [run for parent in artifact.parents(role) for run in _runs_on(name, parent)]
    return found


def _recorded_tables(earlier: Sequence[dict[str, Any]]) -> dict[str, Any]:
    found = [
        {key.removeprefix(PREFIX): table for key, table in settings.items() if key.startswith(PREFIX)}
        for settings in earlier
    ]
    if len({json.dumps(tables | {"waypoints": None}, sort_keys=True) for tables in found}) > 1:
        raise UsageError("earlier runs on this arm had different --arm files; give the one to use")
    return found[0] if found else {}

"""From options and earlier artifacts to a real arm, with whoever labels its episodes and sets its scene."""

import contextlib
import json
import logging
import signal
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ctxrl.backends.attendants.hooks import LabelCommand, ResetCommand
from ctxrl.backends.attendants.operator import at_terminal, require_terminal
from ctxrl.backends.envs.widowx.arm import Arm, DryArm
from ctxrl.backends.envs.widowx.backend import describe
from ctxrl.backends.envs.widowx.link import Link
from ctxrl.backends.envs.widowx.rig import Rig, checked_rig, read_rig
from ctxrl.backends.envs.widowx.waypoints import Waypoints
from ctxrl.cli.options import LabelOptions, RolloutOptions
from ctxrl.core.attended import AttendedRollouts, Labeller, cast_for, warm_up
from ctxrl.core.episode import Plan
from ctxrl.core.errors import CtxrlError, UsageError
from ctxrl.core.jobs import Recording
from ctxrl.core.protocols import Demonstrator, Policy, Task, View
from ctxrl.core.rollout import Rollouts
from ctxrl.core.settings import VlmSettings
from ctxrl.datasets.artifact import Artifact
from ctxrl.datasets.store import Store

log = logging.getLogger(__name__)

PREFIX = "arm_"  # In a manifest, before each table of the rig.
UNSAFE_LOW = [0.1, -0.15, -0.1]  # Earlier releases' default, below the table, which nobody chose.


@dataclass(frozen=True)
class ArmSetup:
    options: RolloutOptions
    task: Task
    rig: Rig
    link: Link
    labeller: Labeller | None  # None is the operator.

    @property
    def settings(self) -> dict[str, Any]:
        """Without the timing, so that a run which timed out can resume with more patience."""
        tables = self.rig.model_dump(mode="json", exclude={"timing"})
        return {"prompt": self.task.instruction} | {PREFIX + name: table for name, table in tables.items()}

    def demonstrator(self) -> Demonstrator:
        if not self.rig.waypoints:
            raise UsageError(
                "on an arm, --policy scripted follows [[waypoints]]; give --arm a file with some"
            )
        return Waypoints(self.rig, self.task.instruction)

    @contextlib.contextmanager
    def rollouts(self, store: Store, view: View) -> Iterator[Rollouts]:
        reset_cmd, labeller = self.options.reset_cmd, self.labeller
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.link.held())
            if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # A dropped login must store its episode.
                signal.signal(signal.SIGHUP, lambda number, frame: sys.exit(128 + number))
            robot = Arm(self.link, self.rig, view)
            if reset_cmd and labeller:
                yield AttendedRollouts(robot, store, view, ResetCommand(reset_cmd), labeller, lambda: None)
            else:
                operator = stack.enter_context(at_terminal())
                stagehand = ResetCommand(reset_cmd) if reset_cmd else operator
                yield AttendedRollouts(
                    robot, store, view, stagehand, labeller or operator, operator.early_label
                )

    def dry_run(self, policy: Policy | Demonstrator, view: View) -> None:
        play, _, ask = cast_for(Plan(self.task, 0, self.options.seed, self.task.instruction), policy, view)
        with self.link.held():
            arm = DryArm(self.link, self.rig, view)
            arm.connect()
            warm_up(arm, play.plan, policy)
            try:
                play.record(arm, ask, Recording())
            except ValueError as error:
                raise CtxrlError(str(error)) from error
        log.info("dry run: nothing was sent to the arm, and nothing is stored")


def set_up_arm(
    options: RolloutOptions, tasks: Sequence[Task], source: Artifact | None, policy: Artifact | None
) -> ArmSetup:
    """The prompt and the rig may come from earlier runs on the same arm. Commands to run never do."""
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
    rig = read_rig(options.arm) if options.arm else _inherited_rig(earlier)
    if earlier and not (options.task and options.prompt and options.arm):
        limits = "" if options.arm else ", with the limits and mapping of the runs before"
        log.info("the task is %r on %s%s", prompts[0], name, limits)

    labeller = None
    if not options.dry_run:
        labeller = load_labeller(options, options.device)
        needed = [] if labeller else ["--label-cmd or --label-vlm"]
        if needed := needed + ([] if options.reset_cmd else ["--reset-cmd ('true' if the scene needs none)"]):
            require_terminal(", and ".join(needed))
    return ArmSetup(options, describe(name, prompts[0], rig), rig, Link(name), labeller)


def load_labeller(options: LabelOptions, device: str) -> Labeller | None:
    if options.label_cmd and options.label_vlm:
        raise UsageError("give --label-cmd or --label-vlm, not both")
    if not options.label_vlm:
        return LabelCommand(options.label_cmd) if options.label_cmd else None
    if options.label_vlm == "offline":
        raise UsageError("offline sees no pictures, so it cannot judge; give openai:MODEL or hf:MODEL")
    from ctxrl.backends.vlms import load_chat_model
    from ctxrl.backends.vlms.judge import VlmJudge

    settings = options if isinstance(options, VlmSettings) else VlmSettings()
    return VlmJudge(load_chat_model(options.label_vlm, settings, device))


def _runs_on(name: str, artifact: Artifact) -> list[dict[str, Any]]:
    """The settings of the nearest runs on this arm: the artifact's own, or else its parents'."""
    settings = artifact.manifest.settings
    if PREFIX + "limits" in settings:
        return [settings] if settings.get("task") == [name] else []
    found = []
    for role in ("store", "policy"):
        with contextlib.suppress(UsageError):  # A policy runs without its parents.
            found += [run for parent in artifact.parents(role) for run in _runs_on(name, parent)]
    return found


def _inherited_rig(earlier: Sequence[dict[str, Any]]) -> Rig:
    rigs = [
        {key.removeprefix(PREFIX): table for key, table in settings.items() if key.startswith(PREFIX)}
        for settings in earlier
    ]
    if len({json.dumps(rig | {"waypoints": None}, sort_keys=True) for rig in rigs}) > 1:
        raise UsageError("earlier runs on this arm had different --arm files; give the one to use")
    if rigs and rigs[0]["limits"]["low"] == UNSAFE_LOW:
        rigs[0]["limits"] = {key: value for key, value in rigs[0]["limits"].items() if key != "low"}
    return checked_rig(rigs[0], "an earlier run's manifest") if rigs else Rig()

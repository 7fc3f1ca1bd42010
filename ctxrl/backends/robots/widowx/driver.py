"""The WidowX as a `RobotDriver`."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ctxrl.backends.robots.widowx.arm import Arm, DryArm
from ctxrl.backends.robots.widowx.config import PI0_STATE, ArmConfig, checked_arm_config, read_arm_config
from ctxrl.backends.robots.widowx.link import Link, address
from ctxrl.backends.robots.widowx.waypoints import Waypoints
from ctxrl.core.errors import UsageError
from ctxrl.core.protocols import Demonstrator, Task, View

UNSAFE_LOW = [0.1, -0.15, -0.1]  # Below the table. Stored runs that have it got it as a default.


class WidowX:
    def __init__(self, spec: str) -> None:
        self._name, self.config = "widowx://{}:{}".format(*address(spec)), ArmConfig()

    def configure(self, arm_file: Path | None, recorded: Mapping[str, Any]) -> dict[str, Any]:
        if arm_file:
            self.config = read_arm_config(arm_file)
        elif recorded:
            limits = {key: value for key, value in recorded["limits"].items() if value != UNSAFE_LOW}
            self.config = checked_arm_config({**recorded, "limits": limits}, "an earlier run's manifest")
        # Without the timing, so that a run which timed out can resume with more patience.
        return self.config.model_dump(mode="json", exclude={"timing"})

    def task(self, prompt: str) -> Task:
        config = self.config
        return Task(
            name=self._name,
            instruction=prompt,
            instruction_source="prompt",
            max_steps=config.episode.max_steps,
            official_starts=0,
            action_size=len(config.actions.order),
            action_convention=config.actions.convention,
            nouns=config.episode.objects,
            action_range=config.action_range,
            proprioception=() if PI0_STATE in config.state else tuple(config.state),
        )

    def demonstrator(self, prompt: str) -> Demonstrator:
        if not self.config.waypoints:
            raise UsageError(
                "on an arm, --policy scripted follows [[waypoints]]; give --arm a file with some"
            )
        return Waypoints(self.config, prompt)

    @contextlib.contextmanager
    def drive(self, view: View, dry_run: bool) -> Iterator[Arm]:
        with (link := Link(self._name)).held():
            yield (DryArm if dry_run else Arm)(link, self.config, view)

"""Options that several commands share. Each is declared once, for flags, TOML files and Python alike."""

import pkgutil
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, StringConstraints
from pydantic.alias_generators import to_snake

from ctxrl.backends import gpus
from ctxrl.core.prompts import tidy_prompt
from ctxrl.core.settings import Settings, setting
from ctxrl.core.utils.cpus import granted_cpus

MAY_CHANGE_ON_RESUMING = {"out", "device", "workers", "worker_timeout", "ray", "micro_batch", "keep_frames"}
MAY_CHANGE_ON_RESUMING |= {"checkpoints", "min_success", "tiers", "vlm_images", "vlm_timeout", "vlm_tokens"}
# What is in the arm's file is recorded, in place of its name.
MAY_CHANGE_ON_RESUMING |= {"arm", "label_cmd", "label_vlm", "reset_cmd", "dry_run"}
FOR_TRAINING = ("torch", "torch._dynamo")  # An optimiser imports the second.
MOST_DEFAULT_WORKERS = 16  # Each takes 0.3 GB, or about 2 GB with cameras.


def _device(name: str) -> str:
    gpus.parse(name)
    return name


def _address(address: str) -> str:
    if (
        not (found := re.fullmatch(r"[\w-]{1,63}(?:\.[\w-]{1,63})*:([0-9]{1,5})", address))
        or int(found[1]) >= 2**16
    ):
        raise ValueError("must be HOST:PORT")
    return address


Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=4096)]
Prompt = Annotated[Text, AfterValidator(tidy_prompt)]
Address = Annotated[Text, AfterValidator(_address)]

ReadyServer = tuple[
    dict[str, Any], Callable[[], None]
]  # What to print, with its `url`, and what then serves.

TASK_HELP = (
    "suite/name, suite/index or a whole suite (see 'ctxrl tasks'), FILE.bddl or a folder of them, "
    "or widowx://HOST:PORT. Repeatable."
)
POLICY_HELP = (
    "A policy's folder, python:FILE.py:CLASS, lerobot:CHECKPOINT, pi05:CHECKPOINT, openpi://HOST:PORT, "
    "scripted or random."
)
ARM_HELP = "A TOML file of an arm's limits, cameras, and mapping to the policy."


def argument(default: Any, description: str) -> Any:
    """An input, which is given without a flag. A default of `...` makes it required."""
    return setting(default, description, title="argument")


class NoResult(Exception):
    """The command is done and has nothing to report: a dry run, or a rank that only helps with PPO."""


class Command(Settings):
    """A command's options, with its help as the docstring. `TrainDiscOptions` runs `train_disc`."""

    slow_imports: ClassVar[tuple[str, ...]] = ()  # A stage of a pipeline imports these while it waits.
    common: ClassVar[tuple[str, ...]] = ()  # If any, --help opens with them and puts the rest in sections.

    def run(self) -> Any:
        name = to_snake(type(self).__name__).removesuffix("_options")
        return pkgutil.resolve_name(f"{__package__}.{'widowx' if 'widowx' in name else name}:{name}")(self)

    @classmethod
    def arguments(cls) -> list[str]:
        return [name for name, field in cls.model_fields.items() if field.title == "argument"]


class RunOptions(Command):
    out: Path | None = setting(None, "Folder to write, or to resume. By default, a new one under runs/.")
    seed: int = setting(0, "Seed of everything random.", ge=0, lt=2**63)
    device: Annotated[str, AfterValidator(_device)] = setting(
        "auto", "auto, cpu, cuda or cuda:N. 'auto?wait=600' waits that many seconds for a GPU with room."
    )
    workers: int | None = setting(
        None, "Simulator processes. By default, one per CPU, up to 16.", ge=1, le=512
    )

    def worker_count(self) -> int:
        return self.workers or min(granted_cpus(), MOST_DEFAULT_WORKERS)

    def recorded(self, **resolved: Any) -> dict[str, Any]:
        """The settings that shape the result. Inputs are recorded as parents instead."""
        return self.model_dump(mode="json", exclude={*MAY_CHANGE_ON_RESUMING, *self.arguments()}) | resolved


class LabellerOptions(Settings):
    section = "A real arm"

    label_cmd: Text | None = setting(
        None, "On an arm: a shell command that prints success, failure, discard or stop, in place of a key."
    )
    label_vlm: Text | None = setting(None, "On an arm: openai:MODEL or hf:MODEL judges, in place of a key.")


class ArmOptions(LabellerOptions):
    arm: Path | None = setting(None, ARM_HELP)
    reset_cmd: Text | None = setting(
        None, "On an arm: a shell command that sets the scene, in place of a key."
    )
    dry_run: bool = setting(
        False, "On an arm: show one episode's actions, and neither move nor store anything."
    )


class SensingOptions(Settings):
    section = "Observations"

    proprioception: list[Text] = setting(
        [], "An observation that networks read beside the cameras, or none. Repeatable. By default, robot*."
    )


class RolloutOptions(SensingOptions, ArmOptions, RunOptions):
    section = "Tasks and simulators"
    slow_imports: ClassVar[tuple[str, ...]] = ("torch",)
    sends_prompt: ClassVar[bool] = False  # Whether --prompt also replaces a simulated task's instruction.

    task: list[Text] = setting([], TASK_HELP)
    policy: Text | None = setting(None, POLICY_HELP)
    obs: Literal["state", "pixels"] | None = setting(
        None, "state or pixels. By default, what the policy needs."
    )
    image_size: int | None = setting(None, "Side of each frame, in pixels. By default, 256.", ge=16, le=1024)
    prompt: Prompt | None = setting(None, "On an arm: what it is to do.")
    prompt_source: Literal["filename", "bddl"] | None = setting(
        None, "LIBERO's instructions: filename or bddl. By default, the input's choice, or else the suite's."
    )
    keep_frames: bool | None = setting(
        None, "Store frames that could be drawn again. By default all do, but PPO with --reward outcome."
    )
    worker_timeout: float = setting(600, "Seconds of silence after which a worker is replaced.", gt=0, le=1e6)
    ray: Address | None = setting(None, "HOST:PORT of a Ray cluster's head, to run the simulators there.")


class EpisodeOptions(RolloutOptions):
    sends_prompt = True

    prompt: Prompt | None = setting(None, "Send this instead of the task's instruction. An arm needs one.")

"""Each command's options and the function that runs it, which is imported only then."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, StringConstraints

from ctxrl.core.methods.cloning.settings import CloningSettings
from ctxrl.core.methods.pde.settings import SearchSettings
from ctxrl.core.methods.registry import FinetuneSettings
from ctxrl.core.methods.svm.settings import HeldoutSettings
from ctxrl.core.settings import (
    ENCODER_HELP,
    THUMBNAIL,
    Count,
    VisionSettings,
    VlmSettings,
    setting,
    unused_vlm_settings,
)
from ctxrl.pipeline.options import (
    ARM_HELP,
    FOR_TRAINING,
    POLICY_HELP,
    Address,
    Command,
    EpisodeOptions,
    LabellerOptions,
    Prompt,
    RolloutOptions,
    RunOptions,
    SensingOptions,
    Text,
    argument,
)

TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
STOCK_TASK, PAGE = "libero_goal/0", "report.html"
SHARED = RunOptions.model_fields
Fault = Literal[
    "frozen-camera", "stale-camera", "silent-camera", "silence", "refusal", "blocked", "overload", "nan-state"
]


def _bare_version(given: object) -> str:
    return str(given).removeprefix("v")


class CollectOptions(EpisodeOptions):
    """Record a policy's episodes on fresh layouts."""

    episodes: Count = setting(10, "Episodes for each task.")


class PretrainOptions(CloningSettings, VisionSettings, SensingOptions, RunOptions):
    """Clone the successful episodes of stores into a policy."""

    slow_imports = FOR_TRAINING

    stores: list[Text] = argument(..., "Stores to clone.")
    policy: Text | None = setting(None, "Train this policy further, instead of a new diffusion transformer.")
    preset: Literal["small", "base", "paper"] | None = setting(
        None, "Size of a new policy: small (the default), base or paper."
    )
    image_encoder: Text = setting(THUMBNAIL, f"{ENCODER_HELP} On thumbnails the policy trains its own.")
    text_encoder: Text | None = setting(
        None, f"Hub name or folder, for a new policy. By default, {TEXT_ENCODER}."
    )
    labels: Literal["both", "prompts", "captions"] = setting(
        "both", "The words to learn each step under: its episode's prompt, its sub-step's caption, or both."
    )
    updates: Count = setting(3000, "Gradient steps.")


class SearchPromptsOptions(VlmSettings, SearchSettings, RolloutOptions):
    """Find wordings under which a frozen policy succeeds."""

    vlm: Text | None = setting(
        None,
        "Who proposes: offline (the default; it recombines words, and is no VLM), openai:MODEL or hf:MODEL.",
    )
    prompts: Path | None = setting(
        None, "Try this file's prompts, one to a line. Others follow only with --vlm."
    )
    training_text: bool = setting(True, "Let offline see the policy's training instructions and captions.")

    def unused(self) -> dict[str, str]:
        offline = self.vlm == "offline" or not (self.vlm or self.prompts)
        unseen = {} if offline else {"training_text": "without the offline proposer"}
        return unused_vlm_settings(self.vlm, self.label_vlm) | unseen


class TrainDiscOptions(HeldoutSettings, VisionSettings, SensingOptions, RunOptions):
    """Train the discriminator that turns successes and failures into a dense reward."""

    slow_imports = FOR_TRAINING

    stores: list[Text] = argument(..., "Stores to learn from.")


class FinetuneOptions(VlmSettings, VisionSettings, FinetuneSettings, RolloutOptions):
    """Improve a policy under the original prompt, reusing earlier rollouts."""

    section, slow_imports = "Other options", FOR_TRAINING
    common = (
        "task",
        "policy",
        "out",
        "steps",
        "algo",
        "reward",
        "time_limit",
        "until",
        "obs",
        "seed",
        "device",
        "workers",
    )

    artifact: Text | None = argument(None, "A discriminator, store or policy to start from.")
    pool: Path | None = setting(None, "A file of prompts to use instead of the search's pool.txt.")
    vlm: Text | None = setting(None, "Who judges progress for --reward gvl: openai:MODEL or hf:MODEL.")
    checkpoints: int = setting(5, "Policies to save along the way, for eval --checkpoints.", ge=0, le=1000)

    @property
    def learns_from_rounds_alone(self) -> bool:
        return (self.algo, self.reward) == ("ppo", "outcome")

    def unused(self) -> dict[str, str]:
        frames = (
            {} if self.learns_from_rounds_alone else {"keep_frames": "where replay reads the frames again"}
        )
        return FinetuneSettings.unused(self) | unused_vlm_settings(self.vlm, self.label_vlm) | frames


class EvaluateOptions(EpisodeOptions):
    """Measure success on the official start states."""

    artifact: Text | None = argument(None, POLICY_HELP)
    episodes: Count = setting(50, "Episodes for each task.")
    tiers: list[Text] = setting(
        [], "The base policy's eval, to group tasks as hard, medium or easy. Repeatable."
    )
    checkpoints: bool = setting(
        False, "Evaluate each checkpoint of a finetune, even a running one, that --out does not hold yet."
    )
    min_success: float | None = setting(
        None, "Exit 3 if the success rate, of the newest checkpoint if several, is below this.", ge=0, le=1
    )


class CompareOptions(Command):
    """Test whether B succeeds more or less often than A, on the episodes that they share."""

    runs: list[Text] = argument([], "Two evaluations, A and B.")


class LabelOptions(LabellerOptions, Command):
    """Label an arm's stored episodes, or correct their labels. The arm is not needed."""

    store: Text = argument(..., "A store.")
    episode: list[int] = setting(
        [], "An episode to label or correct. Repeatable. By default, those without a label."
    )
    outcome: Literal["success", "failure", "discard"] | None = setting(
        None, "success, failure or discard, for each --episode, in place of a key."
    )
    device: Annotated[str, SHARED["device"]]


class ReportOptions(Command):
    """Write one self-contained page about an artifact."""

    artifact: Text = argument(..., "Any artifact.")
    out: Path | None = setting(None, f"The file to write. By default, {PAGE} in the artifact.")
    videos: int = setting(4, "Most episodes to show as videos.", ge=0, le=100)


class ExportOptions(Command):
    """Write a policy as a whole checkpoint: Pi0.5 and Pi0 for openpi, and LeRobot's for LeRobot."""

    policy: Text = argument(..., "Such a policy's folder, pi05:PATH or lerobot:PATH.")
    out: Path = setting(..., "A new folder for the checkpoint.")
    weights_only: bool = setting(
        False, "Leave out the small network that RL added, and keep what was cloned."
    )


class ServeOptions(Command):
    """Serve a policy over openpi's protocol. OPENPI_API_KEY, if set, is required of clients."""

    policy: Text = argument(..., "A policy, as --policy names it elsewhere.")
    host: Annotated[Text, StringConstraints(max_length=253)] = setting("127.0.0.1", "Address to listen on.")
    port: int = setting(8000, "Port to listen on. 0 takes any free one.", ge=0, le=65535)
    public: bool = setting(False, "Serve other machines without a key.")
    max_batch: int = setting(64, "Most requests in one pass of the policy.", ge=1, le=1024)
    max_message_mb: float = setting(8, "Largest request, in megabytes.", ge=0.001, le=1024)
    seed: Annotated[int, SHARED["seed"]]
    device: Annotated[str, SHARED["device"]]


class DoctorOptions(VlmSettings, Command):
    """Check versions, the GPU, rendering and any server named, and say how to fix each fault."""

    task: list[Text] = setting(
        [], f"Tasks to render, or arms to greet. By default, {STOCK_TASK}. Repeatable."
    )
    policy: Text | None = setting(None, "A policy to load, or a server to reach: openpi://HOST:PORT.")
    vlm: Text | None = setting(None, "openai:MODEL or hf:MODEL, to be asked one small question.")
    ray: Address | None = setting(None, "HOST:PORT of a Ray cluster's head, to render there.")


class TasksOptions(Command):
    """List tasks, with their indices and instructions."""

    suites: list[Text] = argument([], "Suites or tasks to list. By default, all.")
    scripted: bool = setting(False, "List only what the scripted demonstrator can do.")
    bddl: bool = setting(False, "Print one LIBERO task's BDDL file instead, to edit into a task of your own.")


class StoreInfoOptions(Command):
    """Count a store's episodes, steps and successes."""

    store: Text = argument(..., "A store.")


class StoreImportOptions(Command):
    """Make a store from LeRobot, Bridge, LIBERO, robomimic or robosuite demonstrations."""

    files: list[Text] = argument(..., "HDF5 files or folders of them, LeRobot datasets, or Bridge's folders.")
    out: Path | None = setting(None, "Folder to write, or to resume. By default, a new one under runs/.")
    outcome: Literal["success", "failure"] | None = setting(
        None, "success or failure: how the episodes ended, where the file does not say."
    )
    task: Text | None = setting(None, "The task that was recorded, if the file's own name for it is wrong.")
    prompt: Prompt | None = setting(None, "Store this instead of the task's instruction.")
    split: Text | None = setting(None, "Take only this robomimic mask, such as train.")
    simulate: bool = setting(True, "Get outcomes and state observations by loading the stored states.")
    obs: Literal["state", "pixels"] = setting("state", "pixels also renders the stored states.")
    image_size: int = setting(
        256, "Side of each rendered frame. If given, a dataset's frames are resized to it.", ge=16, le=1024
    )
    convention: Text | None = setting(
        None, "What a LeRobot dataset's actions mean: libero, widowx, bridge, or a task's convention in full."
    )
    camera: list[Annotated[Text, StringConstraints(pattern=r"^[\w.]+=\w+$")]] = setting(
        [], "THEIRS=OURS renames a camera of a LeRobot or Bridge dataset. Repeatable."
    )


class StoreExportOptions(Command):
    """Write a store as one robomimic file, or as a LeRobot dataset."""

    store: Text = argument(..., "A store.")
    out: Path | None = setting(None, "The new file, or for lerobot the new folder. By default, under runs/.")
    format: Literal["robomimic", "lerobot"] = setting("robomimic", "robomimic or lerobot.")
    successes: bool = setting(False, "Write only the successful episodes.")
    fill: Literal["simulate", "hold"] = setting(
        "simulate",
        "At steps without an observation: simulate the stored state, or hold the last observation.",
    )
    fps: int | None = setting(None, "Steps a second, for lerobot. By default, the store's.", ge=1, le=10_000)
    lerobot_version: Annotated[Literal["3.0", "2.1"], BeforeValidator(_bare_version)] = setting(
        "3.0", "3.0, or 2.1, which openpi reads."
    )
    libero_keys: bool = setting(
        False, "Lay frames and state out as LeRobot's own LIBERO datasets do, which lerobot-eval expects."
    )

    def unused(self) -> dict[str, str]:
        names = () if self.format == "lerobot" else ("lerobot_version", "libero_keys")
        return dict.fromkeys(names, "without --format lerobot")


class WidowxHomeOptions(Command):
    """Set up the server, MOVE the arm to its start pose, and check its cameras."""

    address: Text = argument(..., "widowx://HOST:PORT")
    arm: Path | None = setting(None, ARM_HELP)
    picture: Path | None = setting(None, "Save what the cameras see, as a PNG file.")


class WidowxStandInOptions(Command):
    """Serve a stand-in arm on loopback, to rehearse on. It prints its address."""

    port: int = setting(0, "Port on 127.0.0.1. 0 takes any free one.", ge=0, le=65535)
    speed: float = setting(1.0, "How much faster than 5 Hz its clients may run.", ge=1, le=1000)
    fault: Fault | None = setting(
        None, "frozen-camera, stale-camera, silent-camera, silence, refusal, blocked, overload or nan-state."
    )
    fault_after: int = setting(3, "Steps before the fault. It lasts until the next run.", ge=0)
    log: Path | None = setting(None, "Append each command that it receives to this file, as a line of JSON.")


class DemoOptions(RunOptions):
    """Teach a small policy to close the microwave, start to finish."""

    obs: Literal["state", "pixels"] = setting("state", "What the policy reads: state or pixels.")

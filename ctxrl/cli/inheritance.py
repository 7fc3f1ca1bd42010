"""What `finetune` takes over from the artifacts that it starts from."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ctxrl.backends.vision import choose_encoder, encoders
from ctxrl.cli.wiring import Setup
from ctxrl.core.errors import UsageError
from ctxrl.core.protocols import CloneablePolicy, check_prompt
from ctxrl.core.rewards.svm import Discriminator
from ctxrl.core.settings import NO_ENCODER
from ctxrl.core.tensors import load_tensors
from ctxrl.core.transfer import Inheritance
from ctxrl.core.vision import Encoder, compact_for, has_frames
from ctxrl.datasets.artifact import Artifact
from ctxrl.datasets.lineage import frame_side, stream_episodes, training_stores
from ctxrl.datasets.prompt_files import POOL, read_prompts

if TYPE_CHECKING:
    from ctxrl.cli.finetune import Options

log = logging.getLogger(__name__)


def completed(options: "Options", stores: list[Artifact], discriminators: list[Artifact]) -> "Options":
    """With what the input implies."""
    implied: dict[str, Any] = {}
    if options.algo == "rlpd":
        if options.policy:
            raise UsageError("RLPD learns a new policy from demonstrations; leave out --policy")
        implied["policy"] = "random"  # For the opening round.
    reads_frames = options.algo == "rlpd" and options.image_encoder != NO_ENCODER
    if discriminators and options.reward == "svm":
        notes = load_tensors(discriminators[0].path / f"{Discriminator.family}.safetensors")[1]
        reads_frames |= bool(notes["situation"].get("encoder"))
        if options.timestep and not notes.get("timestep"):
            raise UsageError("this discriminator does not see the time; give --timestep to train-disc")
        if options.algo == "best-of-n" and notes.get("timestep"):
            raise UsageError("best-of-n cannot use a discriminator that was trained with --timestep")
    if reads_frames and (side := frame_side(stores)):
        implied |= {"obs": options.obs or "pixels", "image_size": options.image_size or side}
    return options.model_copy(update=implied)


def _pools(setup: Setup, stores: list[Artifact], given: Path | None) -> dict[str, list[str]]:
    names = [task.name for task in setup.tasks]
    sources = [(given, names)] if given else []
    for store in () if given else stores:
        searched = [name for name in names if name in store.manifest.settings.get("task", ())]
        if searched and store.manifest.command == "search-prompts":
            sources.append((store.require("store").path / POOL, searched))
    pools: dict[str, list[str]] = {}
    for path, tasks in sources:
        for task, prompts in read_prompts(path, tasks).items():
            pools[task] = list(dict.fromkeys(pools.get(task, []) + prompts))
            for prompt in prompts:
                check_prompt(setup.policy, prompt)
    if given and not any(pools.values()):
        raise UsageError(f"{given} holds no prompts; write one to a line")
    return pools


def inherit(
    setup: Setup, options: "Options", stores: list[Artifact], discriminators: list[Artifact]
) -> Inheritance:
    images, names = setup.view.obs == "pixels", {task.name for task in setup.tasks}
    episodes = [episode for episode in stream_episodes(stores, images) if episode.summary.task in names]
    if stores and not episodes:
        raise UsageError(f"{stores[0].path} holds no episodes of {setup.tasks[0].name}; leave out --task")
    blind = options.image_encoder == NO_ENCODER and setup.served_policy("be finetuned").view.obs == "state"
    if images and not blind and not all(has_frames(episode.obs) for episode in episodes):
        raise UsageError("this run reads the cameras, but a store has no frames; collect with --obs pixels")
    rehearsal = []
    if options.algo == "auto" and setup.policy_artifact and isinstance(setup.policy, CloneablePolicy):
        try:
            shown, seeing = training_stores(setup.policy_artifact), setup.policy.view.obs == "pixels"
            stream = stream_episodes(shown, seeing, successes_only=True)
            rehearsal = [replace(each, obs=compact_for(setup.policy, each.obs)) for each in stream]
        except UsageError as error:
            log.warning("%s; cloning rehearses the policy's own rollouts instead", error)
    # Failures under the original prompt are what cloning has to replace, so they are not rehearsed.
    own = [episode for episode in episodes if episode.summary.prompt != episode.summary.original_prompt]
    discriminator = None
    if discriminators and options.reward == "svm":
        discriminator = Discriminator.load(discriminators[0].path, encoders(options.device))
    return Inheritance(episodes, rehearsal or own, discriminator, _pools(setup, stores, options.pool))


def learners_encoder(setup: Setup, options: "Options", inherited: Inheritance) -> Encoder | None:
    """Unless one is named, the discriminator's or the policy's own, which has seen each frame already."""
    if setup.view.obs != "pixels" or (options.algo, options.reward) == ("ppo", "outcome"):
        return None
    readers = (inherited.discriminator and inherited.discriminator.situation, setup.policy)
    shared = [encoder for reader in readers if (encoder := getattr(reader, "encoder", None))]
    if shared and "image_encoder" not in options.model_fields_set:
        return shared[0]
    return choose_encoder(options.image_encoder, True, options.device)

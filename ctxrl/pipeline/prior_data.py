"""What `finetune` takes over from the artifacts that it starts from."""

import contextlib
import logging
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from ctxrl.backends.tasks import resolve_tasks
from ctxrl.backends.vision import choose_encoder, encoders
from ctxrl.core.episode import Episode
from ctxrl.core.errors import UsageError
from ctxrl.core.finetune.context import PriorData
from ctxrl.core.finetune.per_prompt import trainable_part
from ctxrl.core.methods.svm.reward import Discriminator
from ctxrl.core.nets.tensors import load_tensors
from ctxrl.core.nets.vision import compact_for, has_frames, learns_to_see
from ctxrl.core.protocols import CloneablePolicy, Encoder, Policy, Task, check_prompt, encoder_of
from ctxrl.core.settings import NO_ENCODER
from ctxrl.datasets.artifact import Artifact
from ctxrl.datasets.lineage import Listed, finetuning_stores, frame_side, learnable, training_stores
from ctxrl.datasets.prompt_files import POOL, read_prompts
from ctxrl.pipeline.commands import FinetuneOptions
from ctxrl.pipeline.setup import Setup
from ctxrl.pipeline.stores import read_episodes, require_frames_for

log = logging.getLogger(__name__)

MOST_EARLIER_EPISODES = 200


def completed(
    options: FinetuneOptions, stores: list[Artifact], discriminators: list[Artifact]
) -> FinetuneOptions:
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
        if shaping := {"disc_width", "disc_depth"} & options.model_fields_set:
            stored = {f"disc_{name}": notes.get(name) for name in ("width", "depth")}
            for name, value in options.model_dump(include=shaping).items():
                if value != stored[name]:
                    raise UsageError(f"--{name.replace('_', '-')} cannot change a trained discriminator")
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


def gather_prior_data(
    setup: Setup, options: FinetuneOptions, stores: list[Artifact], discriminators: list[Artifact]
) -> PriorData:
    tasks = {task.name: task for task in setup.tasks}
    given = [listed for listed in learnable(stores) if listed[1].task in tasks]
    if stores and not given:
        raise UsageError(f"{stores[0].path} holds no episodes of {setup.tasks[0].name}; leave out --task")
    earlier = finetuning_stores(setup.policy_artifact) if setup.policy_artifact else []
    earlier = [store for store in earlier if _is_about(store, setup)]
    listed = _newest([each for each in learnable([*earlier, *stores]) if each[1].task in tasks], given)
    pools = _pools(setup, [*stores, *earlier], options.pool)
    steps = sum(summary.steps for _, summary in listed)
    if options.learns_from_rounds_alone:
        return PriorData(pools=pools, steps=steps)

    images, policy = (
        setup.view.obs == "pixels",
        trainable_part(setup.served_policy("be finetuned"), setup.prompts),
    )
    episodes = []
    for episode in read_episodes(listed, images, options.proprioception):
        summary, wanted = episode.summary, tasks[episode.summary.task].instruction
        # Under another --prompt-source, the instruction that was sent then is today's.
        prompt = wanted if summary.prompt == summary.original_prompt else summary.prompt
        episodes.append(replace(episode, summary=replace(summary, prompt=prompt, original_prompt=wanted)))
    blind = options.image_encoder == NO_ENCODER and policy.view.obs == "state"
    if images and not blind:
        named = {summary.seed for _, summary in given}
        if not all(has_frames(each.obs) for each in episodes if each.summary.seed in named):
            raise UsageError(
                "this run reads the cameras, but a store has no frames; collect with --obs pixels"
            )
        episodes = [episode for episode in episodes if has_frames(episode.obs)]
    rehearsal = _rehearsal(setup, policy) if options.algo == "auto" else []
    # Failures under the original prompt are what cloning has to replace, so they are not rehearsed.
    own = [episode for episode in episodes if episode.summary.prompt != episode.summary.original_prompt]
    discriminator = None
    if discriminators and options.reward == "svm":
        discriminator = Discriminator.load(discriminators[0].path, encoders(options.device))
    return PriorData(
        episodes, rehearsal or own, discriminator, pools, steps, _rehearsed_tasks(setup, rehearsal)
    )


def _rehearsed_tasks(setup: Setup, rehearsal: list[Episode]) -> list[Task]:
    tasks: list[Task] = []
    for name in sorted({each.summary.task for each in rehearsal if setup.tasks[0].goals}):
        with contextlib.suppress(UsageError):  # An imported task may be unknown here.
            tasks += resolve_tasks([name])
    return tasks


def _is_about(store: Artifact, setup: Setup) -> bool:
    """An arm's labels hold only for the goal that they were given for."""
    return not setup.arm or store.manifest.settings.get("prompt") == setup.arm.task.instruction


def _newest(listed: list[Listed], given: list[Listed]) -> list[Listed]:
    """All that the user named, and of an earlier finetuning only the latest episodes of each task."""
    named, counts, kept = {summary for _, summary in given}, Counter[str](), []
    for store, summary in reversed(listed):
        counts[summary.task] += summary not in named
        if summary in named or counts[summary.task] <= MOST_EARLIER_EPISODES:
            kept.append((store, summary))
    return kept[::-1]


def _rehearsal(setup: Setup, policy: Policy) -> list[Episode]:
    if not (setup.policy_artifact and isinstance(policy, CloneablePolicy)):
        return []
    try:
        shown = learnable(training_stores(setup.policy_artifact), successes_only=True)
        stream = read_episodes(shown, policy.view.obs == "pixels", ())
        return [replace(each, obs=compact_for(policy, each.obs)) for each in stream]
    except UsageError as error:
        log.warning("%s; cloning rehearses the policy's own rollouts instead", error)
        return []


def learners_encoder(setup: Setup, options: FinetuneOptions, prior: PriorData) -> Encoder | None:
    """Unless one is named, the discriminator's or the policy's own, which has seen each frame already."""
    frames = setup.view.obs == "pixels" and not options.learns_from_rounds_alone
    require_frames_for(options, frames)
    if not frames:
        return None
    policy = trainable_part(setup.served_policy("be finetuned"), setup.prompts)
    # Where RL is all that learns, its networks get pretrained features, as in the papers.
    sees = options.algo == "auto" or not learns_to_see(policy)
    readers = (prior.discriminator and prior.discriminator.obs_encoder, sees and policy)
    shared = [encoder for reader in readers if (encoder := encoder_of(reader))]
    if shared and "image_encoder" not in options.model_fields_set:
        return shared[0]
    return choose_encoder(options.image_encoder, True, options.device)

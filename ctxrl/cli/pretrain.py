from typing import Annotated, Any, Literal

from ctxrl.cli.inputs import one_input
from ctxrl.cli.options import POSITIONAL, RunOptions, SensingOptions, Text
from ctxrl.core.errors import UsageError
from ctxrl.core.settings import Count, VisionSettings, setting

TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


class Options(VisionSettings, SensingOptions, RunOptions):
    stores: Annotated[list[Text], POSITIONAL] = setting(
        [], "Stores to clone. - reads paths from standard input."
    )
    policy: Text | None = setting(None, "Train this policy further, instead of a new diffusion transformer.")
    preset: Literal["small", "base", "paper"] | None = setting(
        None, "Size of a new policy: small (the default), base or paper."
    )
    text_encoder: Text | None = setting(
        None, f"Hub name or folder, for a new policy. By default, {TEXT_ENCODER}."
    )
    labels: Literal["both", "prompts", "captions"] = setting(
        "both", "The words to learn each step under: its episode's prompt, its sub-step's caption, or both."
    )
    updates: Count = setting(3000, "Gradient steps.")


def run(options: Options) -> dict[str, Any]:
    """Clone the successful episodes of stores into a policy."""
    from ctxrl.cli.stores import open_stores, read_episodes, require_frames_for

    if options.policy and (
        options.preset
        or options.text_encoder
        or {"image_encoder", "proprioception"} & options.model_fields_set
    ):
        raise UsageError(
            "--preset, --proprioception and the encoders describe a new policy, and cannot change --policy"
        )
    stores = open_stores(options.stores)
    spec = options.policy and one_input(options.policy)

    from ctxrl.backends.devices import choose_device
    from ctxrl.backends.policies import BUILT_IN, SAVED_IN, canonical_spec, load_policy, policy_artifact
    from ctxrl.backends.policies.dit.network import PRESETS
    from ctxrl.backends.policies.dit.policy import DitPolicy
    from ctxrl.backends.vision import choose_encoder
    from ctxrl.core.learners.cloning import Examples, clone
    from ctxrl.core.per_prompt import PerPromptPolicy
    from ctxrl.core.protocols import CloneablePolicy, View
    from ctxrl.core.vision import compact
    from ctxrl.datasets.artifact import produce
    from ctxrl.datasets.lineage import frame_side, learnable

    parent = policy_artifact(spec) if spec else None
    policy = load_policy(spec, [], options.device) if spec and spec not in BUILT_IN else None
    listed = learnable(stores, successes_only=True)
    while isinstance(policy, PerPromptPolicy):
        policy = policy.tuned
    if spec and not isinstance(policy, CloneablePolicy):
        raise UsageError(
            f"{spec} has no cloning loss; leave out --policy to train a new diffusion transformer"
        )
    if isinstance(policy, CloneablePolicy):
        encoder, images = getattr(policy, "encoder", None), policy.view.obs == "pixels"
    else:
        side = frame_side(stores)
        encoder = choose_encoder(options.image_encoder, bool(side), options.device)
        images = bool(encoder)
        require_frames_for(options, images)
    # Each episode's frames are dropped as soon as they are encoded.
    stream = read_episodes(listed, images, options.proprioception)
    episodes = [compact(episode, encoder) if encoder else episode for episode in stream]
    if not episodes:
        raise UsageError(
            "the stores hold no successful episodes to clone; try 'ctxrl collect --policy scripted'"
        )
    settings = options.recorded(
        policy=canonical_spec(spec) if spec and not parent else None,
        task=list(dict.fromkeys(episode.summary.task for episode in episodes)),
    )
    if not isinstance(policy, CloneablePolicy):
        settings |= {
            "preset": options.preset or "small",
            "text_encoder": options.text_encoder or TEXT_ENCODER,
        }
        shape, device = PRESETS[settings["preset"]], choose_device(options.device)
        policy = DitPolicy.untrained(
            shape, episodes, settings["text_encoder"], options.seed, device, encoder, side or View.image_size
        )
        settings["text_encoder"] = policy.interface.text_encoder  # With its commit.
        settings["image_encoder"] = encoder.name if encoder else options.image_encoder
    examples = Examples(episodes, policy, options.labels)

    parents = {"store": stores, "policy": [parent] if parent else []}
    with produce(options.out, "pretrain", "policy", settings, parents, "updates") as artifact:
        loss = clone(policy, [examples], options.updates, options.seed, artifact.path / "cloning.safetensors")
        policy.save(artifact.path / SAVED_IN)
        return artifact.finish({"policy": policy.identity, "episodes": len(episodes), "loss": loss})

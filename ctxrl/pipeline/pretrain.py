"""Clone the successful episodes of stores into a policy."""

from typing import Any

from ctxrl.backends.devices import choose_device
from ctxrl.backends.policies import BUILT_IN, SAVED_IN, canonical_spec, load_policy, policy_artifact
from ctxrl.backends.policies.dit.network import PRESETS
from ctxrl.backends.policies.dit.policy import DitPolicy
from ctxrl.backends.policies.python.policy import PythonPolicy
from ctxrl.backends.vision import choose_encoder
from ctxrl.core.errors import UsageError
from ctxrl.core.finetune.per_prompt import PerPromptPolicy
from ctxrl.core.methods.cloning.training import Examples, clone
from ctxrl.core.nets.vision import compact
from ctxrl.core.protocols import CloneablePolicy, View, encoder_of
from ctxrl.datasets.artifact import produce
from ctxrl.datasets.lineage import frame_side, learnable
from ctxrl.pipeline.commands import TEXT_ENCODER, PretrainOptions
from ctxrl.pipeline.store_import import open_or_import
from ctxrl.pipeline.stores import read_episodes, require_frames_for


def pretrain(options: PretrainOptions) -> dict[str, Any]:
    if options.policy and (
        options.preset
        or options.text_encoder
        or {"image_encoder", "proprioception"} & options.model_fields_set
    ):
        raise UsageError(
            "--preset, --proprioception and the encoders describe a new policy, and cannot change --policy"
        )
    stores = [open_or_import(path) for path in options.stores]
    spec = options.policy

    parent = policy_artifact(spec) if spec else None
    policy = load_policy(spec, [], options.device) if spec and spec not in BUILT_IN else None
    listed = learnable(stores, successes_only=True)
    while isinstance(policy, PerPromptPolicy):
        policy = policy.tuned
    if spec and not isinstance(policy, CloneablePolicy):
        raise UsageError(
            f"{spec} has no cloning loss; leave out --policy to train a new diffusion transformer"
        )
    if isinstance(policy, PythonPolicy) and listed:
        policy.adopt(View("pixels", side) if (side := frame_side(stores)) else View())
        policy.meet(listed[0][0].read(listed[0][1], "lazy").obs)
    if isinstance(policy, CloneablePolicy):
        encoder, images = encoder_of(policy), policy.view.obs == "pixels"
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
        policy=canonical_spec(spec, policy) if spec and not parent else None,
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
        loss = clone(
            policy, [examples], options.updates, options.seed, artifact.path / "cloning.safetensors", options
        )
        policy.save(artifact.path / SAVED_IN)
        return artifact.finish({"policy": policy.identity, "episodes": len(episodes), "loss": loss})

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from ctxrl.cli.inputs import FOR_TRAINING, one_input
from ctxrl.cli.options import POSITIONAL, RolloutOptions, Text
from ctxrl.core.errors import UsageError
from ctxrl.core.settings import FinetuneSettings, VlmSettings, setting

if TYPE_CHECKING:
    from ctxrl.cli.wiring import Setup
    from ctxrl.core.protocols import Policy
    from ctxrl.datasets.artifact import Artifact


class Options(VlmSettings, FinetuneSettings, RolloutOptions):
    artifact: Annotated[Text | None, POSITIONAL] = setting(
        None, "A discriminator, store or policy to start from. - reads its path from standard input."
    )
    pool: Path | None = setting(None, "A file of prompts to use instead of the search's pool.txt.")
    vlm: Text | None = setting(None, "Who judges progress for --reward gvl: openai:MODEL or hf:MODEL.")
    checkpoints: int = setting(5, "Policies to save along the way, for eval --checkpoints.", ge=0, le=1000)


def run(options: Options) -> dict[str, Any]:
    """Improve a policy under the original prompt, reusing earlier rollouts."""
    from ctxrl.cli.wiring import set_up
    from ctxrl.core import ranks
    from ctxrl.datasets.artifact import Artifact

    if ranks.count() > 1 and options.algo != "ppo":
        raise UsageError("only PPO runs on several processes; give --algo ppo, or leave out torchrun")
    out = None if ranks.is_helper() else options.out
    options = options.model_copy(update={"device": ranks.own_device(options.device), "out": out})
    source = Artifact.open(one_input(options.artifact, FOR_TRAINING)) if options.artifact else None
    kind = source and source.manifest.kind
    if kind in ("demo", "history") or (kind == "policy" and options.policy):
        raise UsageError(
            f"{options.artifact} is a {kind}; start from a store, a discriminator, or one policy"
        )
    if (options.reward == "gvl") != bool(options.vlm):
        raise UsageError("--reward gvl and --vlm go together: a VLM, such as openai:MODEL, judges progress")
    discriminators = [source.require("discriminator")] if source and kind == "discriminator" else []
    stores = [source] if source and kind == "store" else []
    stores += [store for discriminator in discriminators for store in discriminator.parents("store")]

    from ctxrl.cli.inheritance import completed

    setup = set_up(completed(options, stores, discriminators), source)
    policy = setup.served_policy("be finetuned")
    with ranks.joined(policy.identity):
        if not ranks.is_helper():
            return _finetune(policy, setup, options, stores, discriminators)
        _assist(policy, setup, options)
    sys.exit(0)


def _assist(policy: "Policy", setup: "Setup", options: Options) -> None:
    from ctxrl.core.flow import StochasticPolicy
    from ctxrl.core.learners.ppo import Ppo
    from ctxrl.core.rewards.outcome import Reward

    if isinstance(policy, StochasticPolicy):  # If not, rank 0 says so.
        Ppo(policy, Reward(), setup.tasks, {}, options).assist()


def _finetune(
    policy: "Policy",
    setup: "Setup",
    options: Options,
    stores: list["Artifact"],
    discriminators: list["Artifact"],
) -> dict[str, Any]:
    from ctxrl.backends.devices import choose_device
    from ctxrl.backends.policies import SAVED_IN
    from ctxrl.backends.vlms import load_judge
    from ctxrl.cli.inheritance import inherit, learners_encoder
    from ctxrl.core.finetuning import Finetuning
    from ctxrl.core.learners.choice import check_abilities
    from ctxrl.datasets.artifact import produce
    from ctxrl.datasets.checkpoints import CHECKPOINTS, numbered
    from ctxrl.datasets.curves import CurveLog

    inherited = inherit(setup, options, stores, discriminators)
    check_abilities(options.algo, policy, inherited.episodes)
    encoder = learners_encoder(setup, options, inherited)
    start_judge = load_judge(options.vlm, options, options.device)

    settings = (
        setup.settings | {"pool": inherited.pools} | ({"image_encoder": encoder.name} if encoder else {})
    )
    if options.algo != "auto":  # They shape no other result, so must not stop a run from resuming.
        del settings["clone_updates"], settings["reclone"], settings["move_layouts"]
    parents = setup.parents | {"store": stores, "discriminator": discriminators}
    with produce(options.out, "finetune", "policy", settings, parents, "steps") as artifact:
        if artifact.manifest.results is not None:
            return artifact.finish(artifact.manifest.results)
        folder, device = artifact.path, choose_device(options.device)

        def save(into: "Artifact", improved: "Policy", results: dict[str, Any]) -> dict[str, Any]:
            improved.save(into.path / SAVED_IN)
            return into.finish({"policy": improved.identity, **results})

        def save_checkpoint(improved: "Policy", results: dict[str, Any]) -> None:
            path = numbered(folder / CHECKPOINTS, results["env_steps"])
            # Without the budget, which may have grown since this round was first reached.
            with produce(
                path, "finetune", "policy", settings | {"steps": results["env_steps"]}, parents
            ) as into:
                if into.manifest.results is None:
                    save(into, improved, results)

        with setup.rollouts(artifact) as rollouts:
            run = (policy, setup.tasks, inherited, rollouts, options, options.seed, folder, device, encoder)
            logs = (CurveLog(folder).write, options.checkpoints, save_checkpoint)
            outcome = Finetuning(*run, start_judge(folder), *logs).run()
        return save(artifact, *outcome)

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from ctxrl.cli.options import POSITIONAL, RolloutOptions, Text
from ctxrl.core.errors import UsageError
from ctxrl.core.settings import FinetuneSettings, setting

if TYPE_CHECKING:
    from ctxrl.cli.wiring import Setup
    from ctxrl.core.finetuning import Inheritance
    from ctxrl.datasets.artifact import Artifact

log = logging.getLogger(__name__)


class Options(FinetuneSettings, RolloutOptions):
    artifact: Annotated[Text | None, POSITIONAL] = setting(
        None, "A discriminator, store or policy to start from. - reads its path from standard input."
    )
    pool: Path | None = setting(None, "A file of prompts to use instead of the search's pool.txt.")


def run(options: Options) -> dict[str, Any]:
    """Improve a policy under the original prompt, reusing earlier rollouts."""
    from ctxrl.backends.policies import SAVED_IN
    from ctxrl.cli.wiring import one_input, set_up
    from ctxrl.datasets.artifact import Artifact, produce

    source = Artifact.open(one_input(options.artifact)) if options.artifact else None
    kind = source and source.manifest.kind
    if kind == "demo" or (kind == "policy" and options.policy):
        raise UsageError(
            f"{options.artifact} is a {kind}; start from a store, a discriminator, or one policy"
        )
    setup = set_up(options, source)
    policy = setup.served_policy("be finetuned")
    discriminators = [source.require("discriminator")] if source and kind == "discriminator" else []
    stores = [source] if source and kind == "store" else []
    stores += [store for discriminator in discriminators for store in discriminator.parents("store")]
    inherited = _inherit(setup, stores, discriminators, _pools(setup, stores, options.pool))

    from ctxrl.core.finetuning import Finetuning, clone_successes
    from ctxrl.core.flow import StochasticPolicy

    if options.algo == "ppo" and not isinstance(policy, StochasticPolicy):
        raise UsageError("PPO needs log-probabilities, which this policy does not give; use --algo auto")
    settings = setup.settings | {"pool": inherited.pools}

    parents = setup.parents | {"store": stores, "discriminator": discriminators}
    with produce(options.out, "finetune", "policy", settings, parents, "steps") as artifact:
        if artifact.manifest.results is not None:
            return artifact.finish(artifact.manifest.results)
        cloned = clone_successes(policy, inherited, options, options.seed, artifact.path)
        with setup.rollouts(artifact) as rollouts:
            finetuning = Finetuning(
                policy, setup.tasks, inherited, rollouts, options, options.seed, artifact.path
            )
            improved, results = finetuning.run()
        improved.save(artifact.path / SAVED_IN)
        return artifact.finish({"policy": improved.identity, "cloned_episodes": cloned, **results})


def _pools(setup: "Setup", stores: list["Artifact"], given: Path | None) -> dict[str, list[str]]:
    from ctxrl.core.protocols import check_prompt
    from ctxrl.datasets.prompt_files import POOL, read_prompts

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
    return pools


def _inherit(
    setup: "Setup", stores: list["Artifact"], discriminators: list["Artifact"], pools: dict[str, list[str]]
) -> "Inheritance":
    from ctxrl.core.finetuning import Inheritance
    from ctxrl.core.rewards.svm import Discriminator
    from ctxrl.datasets.lineage import training_episodes, training_stores

    images = setup.served_policy("be finetuned").view.obs == "pixels"
    names = {task.name for task in setup.tasks}
    episodes = [episode for episode in training_episodes(stores, images) if episode.summary.task in names]
    if stores and not episodes:
        raise UsageError(f"{stores[0].path} holds no episodes of {setup.tasks[0].name}; leave out --task")
    rehearsal = []
    if setup.policy_artifact and any(episode.summary.success for episode in episodes):
        try:
            rehearsal = training_episodes(training_stores(setup.policy_artifact), images, successes_only=True)
        except UsageError as error:
            log.warning("%s; cloning rehearses the policy's own rollouts instead", error)
    # Failures under the original prompt are what cloning has to replace, so they are not rehearsed.
    own = [episode for episode in episodes if episode.summary.prompt != episode.summary.original_prompt]
    discriminator = Discriminator.load(discriminators[0].path) if discriminators else None
    return Inheritance(episodes, rehearsal or own, discriminator, pools)

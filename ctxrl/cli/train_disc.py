import logging
from typing import Annotated, Any

from ctxrl.cli.options import POSITIONAL, RunOptions, Text
from ctxrl.core.settings import DiscriminatorSettings, setting

log = logging.getLogger(__name__)


class Options(DiscriminatorSettings, RunOptions):
    stores: Annotated[list[Text], POSITIONAL] = setting(
        [], "Stores to learn from. - reads paths from standard input."
    )


def run(options: Options) -> dict[str, Any]:
    """Train the discriminator that turns successes and failures into a dense reward."""
    from ctxrl.cli.wiring import open_stores

    stores = open_stores(options.stores)

    from ctxrl.core.rewards.heldout import require_successes, train_discriminator
    from ctxrl.datasets.artifact import produce
    from ctxrl.datasets.lineage import training_episodes

    episodes = training_episodes(stores)
    require_successes(episodes)
    settings = options.recorded(task=list(dict.fromkeys(episode.summary.task for episode in episodes)))
    with produce(
        options.out, "train-disc", "discriminator", settings, {"store": stores}, "updates"
    ) as artifact:
        results = artifact.manifest.results
        if results is None:
            discriminator, results = train_discriminator(episodes, options, options.seed)
            discriminator.save(artifact.path)
        if results["heldout_auc"] is not None:
            log.info("AUC %.3f on %d held-out episodes", results["heldout_auc"], results["heldout_episodes"])
        return artifact.finish(results)

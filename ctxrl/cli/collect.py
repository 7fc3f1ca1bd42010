from typing import Any

from ctxrl.cli.options import EpisodeOptions
from ctxrl.core.settings import Count, setting


class Options(EpisodeOptions):
    episodes: Count = setting(10, "Episodes for each task.")


def run(options: Options) -> dict[str, Any]:
    """Record a policy's episodes on fresh layouts."""
    from ctxrl.cli.wiring import set_up
    from ctxrl.core.evaluation import plan_episodes, run_counted, tally, warn_of_one_start
    from ctxrl.datasets.artifact import produce

    setup = set_up(options)
    plans = plan_episodes(setup.tasks, options.episodes, options.seed, options.prompt, evaluation=False)
    setup.require_disk_for(options.episodes)
    with (
        produce(options.out, "collect", "store", setup.settings, setup.parents, "episodes") as artifact,
        setup.rollouts(artifact) as rollouts,
    ):
        summaries = run_counted(rollouts, plans, setup.policy)
        warn_of_one_start(rollouts.store, summaries, setup.tasks)
        return artifact.finish(tally(summaries))

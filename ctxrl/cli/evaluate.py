import logging
from typing import Annotated, Any

from ctxrl.cli.options import POLICY_HELP, POSITIONAL, Prompt, RolloutOptions, Text
from ctxrl.cli.output import score_cells, table
from ctxrl.core.errors import UsageError
from ctxrl.core.settings import Count, setting

log = logging.getLogger(__name__)


class Options(RolloutOptions):
    artifact: Annotated[Text | None, POSITIONAL] = setting(None, POLICY_HELP)
    episodes: Count = setting(50, "Episodes for each task.")
    prompt: Prompt | None = setting(None, "Send this instead of the task's instruction.")


def run(options: Options) -> dict[str, Any]:
    """Measure success on the official start states."""
    from ctxrl.cli.wiring import set_up
    from ctxrl.core.evaluation import plan_episodes, run_counted, score_by_task
    from ctxrl.datasets.artifact import produce

    if options.artifact and options.policy:
        raise UsageError("the policy is named twice: give it as the argument or with --policy")
    setup = set_up(options.model_copy(update={"policy": options.artifact or options.policy}))
    if any(0 < task.official_starts < options.episodes for task in setup.tasks):
        starts = setup.tasks[0].official_starts
        log.warning("a task has only %d official start states; further episodes reuse them in order", starts)
    plans = plan_episodes(setup.tasks, options.episodes, options.seed, options.prompt, evaluation=True)
    with (
        produce(options.out, "eval", "store", setup.settings, setup.parents, "episodes") as artifact,
        setup.rollouts(artifact) as rollouts,
    ):
        result = artifact.finish(score_by_task(run_counted(rollouts, plans, setup.policy)))

    scores = result["per_task"] | ({"all": result} if len(setup.tasks) > 1 else {})
    rows = [[name, *score_cells(scored)] for name, scored in scores.items()]
    for line in table([["task", "success", "episodes", "95% interval"], *rows]):
        log.info("%s", line)
    return result

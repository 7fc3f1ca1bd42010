import gc
import json
import logging
import sys
from typing import Annotated, Any

from ctxrl.cli.inputs import one_input
from ctxrl.cli.options import POLICY_HELP, POSITIONAL, EpisodeOptions, Text
from ctxrl.cli.output import score_cells, table
from ctxrl.core.errors import BusyError, UsageError
from ctxrl.core.settings import Count, setting

log = logging.getLogger(__name__)

HISTORY = "history.jsonl"


class Options(EpisodeOptions):
    artifact: Annotated[Text | None, POSITIONAL] = setting(None, POLICY_HELP)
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


def run(options: Options) -> dict[str, Any]:
    """Measure success on the official start states."""
    if options.artifact and options.policy:
        raise UsageError("the policy is named twice: give it as the argument or with --policy")
    options = options.model_copy(update={"policy": options.artifact or options.policy})
    result = _evaluate_checkpoints(options) if options.checkpoints else _evaluate(options)
    if options.min_success is not None:
        # A crash counts as a failure here, since the episodes that crash may be those that would fail.
        newest = result.get("history", [result])[-1]
        tried = newest["episodes"] + newest["errors"]
        result["passed"] = newest["successes"] / max(tried, 1) >= options.min_success
    return result


def _evaluate(options: Options) -> dict[str, Any]:
    from ctxrl.cli.wiring import set_up
    from ctxrl.core.evaluation import (
        plan_episodes,
        run_counted,
        score_by_task,
        score_by_tier,
        warn_of_one_start,
    )
    from ctxrl.datasets.artifact import produce

    setup = set_up(options)
    if any(0 < task.official_starts < options.episodes for task in setup.tasks):
        starts = setup.tasks[0].official_starts
        log.info("a task has only %d official start states, so intervals count those, not episodes", starts)
    base_rates = _base_rates(options.tiers, [task.name for task in setup.tasks]) if options.tiers else {}
    plans = plan_episodes(setup.tasks, options.episodes, options.seed, options.prompt, evaluation=True)
    setup.require_disk_for(options.episodes)
    with (
        produce(options.out, "eval", "store", setup.settings, setup.parents, "episodes") as artifact,
        setup.rollouts(artifact) as rollouts,
    ):
        summaries = run_counted(rollouts, plans, setup.policy)
        alike = warn_of_one_start(rollouts.store, summaries, setup.tasks)
        result = artifact.finish(score_by_task(summaries) | ({"single_start": alike} if alike else {}))
    if base_rates:
        result["tiers"] = score_by_tier(summaries, base_rates)

    scores = result["per_task"] | result.get("tiers", {}) | ({"all": result} if len(setup.tasks) > 1 else {})
    rows = [[name, *score_cells(scored)] for name, scored in scores.items()]
    for line in table([["task", "success", "episodes", "95% interval"], *rows]):
        log.info("%s", line)
    if result["errors"]:
        bounds = (f"{bound:.0%}" for bound in result["success_bounds"])
        log.info("with the %d errors, the rate is between %s and %s", result["errors"], *bounds)
    if result.get("aborted") or result.get("discarded"):
        log.info("not counted: %(aborted)d aborted, %(discarded)d discarded", result)
    return result


def _evaluate_checkpoints(options: Options) -> dict[str, Any]:
    """Each is an ordinary evaluation in a subfolder. The result is the newest one's, with the history."""
    from ctxrl.core.files import write_text
    from ctxrl.datasets.artifact import Artifact, produce
    from ctxrl.datasets.checkpoints import CHECKPOINTS, finished, numbered

    if not options.policy:
        raise UsageError("--checkpoints needs a finetune's folder")
    source = Artifact.open(one_input(options.policy))
    if not (checkpoints := finished(source.path / CHECKPOINTS)):
        if source.manifest.command == "finetune" and source.manifest.results is None:
            raise BusyError(f"{source.path} has saved no checkpoint yet")
        raise UsageError(f"{source.path} holds no checkpoints; finetune saves them, unless told not to")
    # Not as a parent, since a run that is under way keeps changing.
    settings = options.recorded(policy=None, finetune_id=source.manifest.id)
    with produce(options.out, "eval --checkpoints", "history", settings, {}, "episodes") as artifact:

        def write_history() -> list[dict[str, Any]]:
            history = [
                (evaluation.manifest.results or {}) | {"checkpoint": evaluation.path.name, "env_steps": steps}
                for steps, evaluation in finished(artifact.path).items()
            ]
            write_text(artifact.path / HISTORY, "".join(f"{json.dumps(entry)}\n" for entry in history))
            return history

        done = {
            steps
            for steps, evaluation in finished(artifact.path).items()
            if evaluation.manifest.settings["episodes"] == options.episodes
            and not (evaluation.manifest.results or {})["errors"]
        }
        for steps in sorted(checkpoints.keys() - done):
            log.info("the checkpoint at %d steps", steps)
            where = {"policy": str(checkpoints[steps].path), "out": numbered(artifact.path, steps)}
            _evaluate(options.model_copy(update=where))
            write_history()
            _unload_policy()
        history = write_history()
        errors = sum(entry["errors"] for entry in history)
        return artifact.finish(history[-1] | {"errors": errors, "history": history})


def _unload_policy() -> None:
    """The next one checks that the card has room."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def _base_rates(evaluations: list[str], tasks: list[str]) -> dict[str, float]:
    from ctxrl.datasets.artifact import Artifact

    rates: dict[str, float] = {}
    for path in evaluations:
        results = Artifact.open(path).require("store").manifest.results or {}
        rates |= {task: scored["success_rate"] for task, scored in results.get("per_task", {}).items()}
    for task in tasks:
        if rates.get(task) is None:
            raise UsageError(f"--tiers has no result for {task}; run 'ctxrl eval' on the base policy for it")
    return rates

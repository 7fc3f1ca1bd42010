"""Measure success on the official start states."""

import gc
import json
import logging
import sys
from typing import Any

from ctxrl.core.errors import BusyError, UsageError
from ctxrl.core.evaluation import score_by_task, score_by_tier
from ctxrl.core.files import write_text
from ctxrl.datasets.artifact import Artifact, produce
from ctxrl.datasets.checkpoints import CHECKPOINTS, finished, numbered
from ctxrl.pipeline.commands import EvaluateOptions
from ctxrl.pipeline.setup import set_up, split_code
from ctxrl.reports.tables import score_cells, table

log = logging.getLogger(__name__)

HISTORY = "history.jsonl"


def evaluate(options: EvaluateOptions) -> dict[str, Any]:
    code = split_code(options.artifact, options.policy) if options.artifact else None
    options = options.model_copy(update={"policy": options.artifact or options.policy})
    result = (_evaluate_checkpoints if options.checkpoints else _evaluate)(options, code)
    if options.min_success is not None:
        # A crash counts as a failure here, since the episodes that crash may be those that would fail.
        newest = result.get("history", [result])[-1]
        tried = newest["episodes"] + newest["errors"]
        result["passed"] = newest["successes"] / max(tried, 1) >= options.min_success
    return result


def _evaluate(options: EvaluateOptions, code: str | None) -> dict[str, Any]:
    setup = set_up(options, code=code)
    if any(0 < task.official_starts < options.episodes for task in setup.tasks):
        starts = setup.tasks[0].official_starts
        log.info("a task has only %d official start states, so intervals count those, not episodes", starts)
    base_rates = _base_rates(options.tiers, [task.name for task in setup.tasks]) if options.tiers else {}
    with setup.played("eval", options.episodes) as (artifact, summaries, alike):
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


def _evaluate_checkpoints(options: EvaluateOptions, code: str | None) -> dict[str, Any]:
    """Each is an ordinary evaluation in a subfolder. The result is the newest one's, with the history."""
    if not options.policy:
        raise UsageError("--checkpoints needs a finetune's folder")
    source = Artifact.open(options.policy)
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
            _evaluate(options.model_copy(update=where), code)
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

    rates: dict[str, float] = {}
    for path in evaluations:
        results = Artifact.open(path).require("store").manifest.results or {}
        rates |= {task: scored["success_rate"] for task, scored in results.get("per_task", {}).items()}
    for task in tasks:
        if rates.get(task) is None:
            raise UsageError(f"--tiers has no result for {task}; run 'ctxrl eval' on the base policy for it")
    return rates

"""Label an arm's stored episodes, or correct their labels. The arm is not needed."""

import contextlib
import dataclasses
import logging
from typing import Any

from ctxrl.backends.robots.hooks import VERDICTS
from ctxrl.backends.robots.operator import at_terminal, require_terminal
from ctxrl.core.episode import Label, Summary
from ctxrl.core.errors import UsageError
from ctxrl.core.evaluation import score_by_task, tally
from ctxrl.datasets.artifact import Artifact, lock
from ctxrl.datasets.lineage import open_store
from ctxrl.pipeline.commands import LabelOptions
from ctxrl.pipeline.robot import load_labeller

log = logging.getLogger(__name__)


def label(options: LabelOptions) -> dict[str, Any]:
    if options.outcome and (options.label_cmd or options.label_vlm or not options.episode):
        raise UsageError("--outcome takes --episode, and neither --label-cmd nor --label-vlm")
    artifact = Artifact.open(options.store)
    store, labeller = open_store(artifact), load_labeller(options, options.device)
    with contextlib.ExitStack() as stack:
        stack.enter_context(lock(artifact.path))
        chosen = _chosen(store.summaries(), options.episode)
        if chosen and not (labeller or options.outcome):
            require_terminal("--episode with --outcome, --label-cmd or --label-vlm")
            labeller = stack.enter_context(at_terminal())
        stack.callback(lambda: _recount(Artifact.open(artifact.path), store.summaries()))
        for summary in chosen:
            if labeller:
                label = labeller.label(store.read(summary, images=True), store, just_ended=False)
            else:
                label = Label(VERDICTS[str(options.outcome)], "operator")
            if dataclasses.astuple(label) != (summary.outcome, summary.labelled_by, summary.label_model):
                store.label(summary, label)
            log.info("episode %d: %s (was %s)", summary.index, label.outcome, summary.outcome)
    return {"path": str(artifact.path), **tally(store.summaries())}


def _chosen(summaries: list[Summary], indices: list[int]) -> list[Summary]:
    open_to_labels = [summary for summary in summaries if summary.labelled_by or summary.outcome == "unknown"]
    if not indices:
        return [summary for summary in open_to_labels if summary.outcome == "unknown"]
    chosen = []
    for index in dict.fromkeys(indices):
        found = [summary for summary in open_to_labels if summary.index == index]
        if not found:
            raise UsageError(
                f"the store has no episode {index} to label; an aborted or simulated one takes none"
            )
        if len(found) > 1:
            raise UsageError(
                f"{len(found)} tasks in the store have an episode {index}; label an arm's own store"
            )
        chosen += found
    return chosen


def _recount(artifact: Artifact, summaries: list[Summary]) -> None:
    """A finished run's results follow its labels. That also tells later stages that their input changed."""
    if results := artifact.manifest.results:
        recounts = {"collect": tally, "store import": tally, "eval": score_by_task}
        if recount := recounts.get(artifact.manifest.command):
            artifact.finish(results | recount(summaries))
        elif corrections := sum(summary.corrections for summary in summaries):
            artifact.finish(results | {"corrections": corrections})

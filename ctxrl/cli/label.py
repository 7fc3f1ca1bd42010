import contextlib
import dataclasses
import logging
from typing import TYPE_CHECKING, Annotated, Any, Literal

from ctxrl.cli.inputs import one_input
from ctxrl.cli.options import POSITIONAL, LabelOptions, RunOptions, Text
from ctxrl.core.errors import UsageError
from ctxrl.core.settings import setting

if TYPE_CHECKING:
    from ctxrl.core.episode import Summary
    from ctxrl.datasets.artifact import Artifact

log = logging.getLogger(__name__)


class Options(LabelOptions):
    store: Annotated[Text | None, POSITIONAL] = setting(
        None, "A store. - reads its path from standard input."
    )
    episode: list[int] = setting(
        [], "An episode to label or correct. Repeatable. By default, those without a label."
    )
    outcome: Literal["success", "failure", "discard"] | None = setting(
        None, "success, failure or discard, for each --episode, in place of a key."
    )
    device: Annotated[str, RunOptions.model_fields["device"]]


def run(options: Options) -> dict[str, Any]:
    """Label an arm's stored episodes, or correct their labels. The arm is not needed."""
    from ctxrl.backends.attendants.hooks import VERDICTS
    from ctxrl.backends.attendants.operator import at_terminal, require_terminal
    from ctxrl.cli.arm import load_labeller
    from ctxrl.core.episode import Label
    from ctxrl.core.evaluation import tally
    from ctxrl.datasets.artifact import Artifact, lock
    from ctxrl.datasets.lineage import open_store

    if not options.store:
        raise UsageError("name a store, or - to read its path from standard input")
    if options.outcome and (options.label_cmd or options.label_vlm or not options.episode):
        raise UsageError("--outcome takes --episode, and neither --label-cmd nor --label-vlm")
    artifact = Artifact.open(one_input(options.store))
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


def _chosen(summaries: list["Summary"], indices: list[int]) -> list["Summary"]:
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


def _recount(artifact: "Artifact", summaries: list["Summary"]) -> None:
    """A finished run's results follow its labels. That also tells later stages that their input changed."""
    from ctxrl.core.evaluation import score_by_task, tally

    if results := artifact.manifest.results:
        recounts = {"collect": tally, "store import": tally, "eval": score_by_task}
        if recount := recounts.get(artifact.manifest.command):
            artifact.finish(results | recount(summaries))
        elif corrections := sum(summary.corrections for summary in summaries):
            artifact.finish(results | {"corrections": corrections})

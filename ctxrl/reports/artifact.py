"""The page of a store, a discriminator or a policy."""

import logging
from collections.abc import Sequence

from ctxrl.core.episode import Summary
from ctxrl.core.errors import UsageError
from ctxrl.core.evaluation import score_by_task
from ctxrl.core.files import read_json
from ctxrl.datasets.artifact import HELDOUT, Artifact
from ctxrl.datasets.index import IndexedStore
from ctxrl.datasets.robomimic import usable
from ctxrl.reports import charts
from ctxrl.reports.render import render
from ctxrl.reports.videos import make_videos

log = logging.getLogger(__name__)


def artifact_page(artifact: Artifact, videos: int) -> str:
    manifest, store = artifact.manifest, IndexedStore(artifact.path)
    results, summaries = manifest.results or {}, store.summaries()
    # A finetuned policy's story includes the search and the discriminator that it started from.
    story = [artifact, *_parents(artifact, "discriminator"), *_parents(artifact, "store")]
    heldout = (source.path / HELDOUT for source in story)
    traces = [trace for path in heldout if path.is_file() for trace in read_json(path)]
    trained = bool(results.get("curve"))
    shown = _examples(summaries[::-1] if manifest.kind == "policy" else summaries)[:videos]
    return render(
        "report.html",
        name=artifact.path.name,
        manifest=manifest,
        figures={key: value for key, value in results.items() if not isinstance(value, list | dict)},
        scored=score_by_task(summaries),
        unlabelled=sum(not summary.labelled for summary in summaries),
        checkpoints={entry["checkpoint"]: entry for entry in results.get("history", [])},
        curve=trained and charts.address(charts.learning_curve(results)),
        learner_curves=trained and charts.address(charts.learner_curves(results)),
        tried=[trial for source in story for trial in (source.manifest.results or {}).get("tried", [])],
        traces=traces and charts.address(charts.reward_traces(traces)),
        videos=make_videos([(store, summary) for summary in shown]),
    )


def _parents(artifact: Artifact, role: str) -> list[Artifact]:
    try:
        return artifact.parents(role)
    except UsageError as error:
        log.warning("%s, so the page leaves it out", error)
        return []


def _examples(summaries: Sequence[Summary]) -> list[Summary]:
    """The first episode of each task and outcome, so that nothing is picked for its looks."""
    first: dict[tuple[str, str], Summary] = {}
    for summary in summaries:
        if usable(summary):
            first.setdefault((summary.task, summary.outcome), summary)
    return list(first.values())

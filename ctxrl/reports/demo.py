"""The demo's page: its stages as one story."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ctxrl.datasets.artifact import Artifact, Kind
from ctxrl.datasets.store import Store
from ctxrl.reports import charts
from ctxrl.reports.render import render
from ctxrl.reports.videos import make_videos

STAGES: dict[str, Kind] = {"before": "store", "search": "store", "finetuned": "policy", "after": "store"}
SMALLEST_PLOTTED_ROUND = 5  # The budget's last rounds may be an episode or two, which would say nothing.


def _results(folder: Path) -> list[dict[str, Any]]:
    return [
        Artifact.open(folder / name).require(kind).manifest.results or {} for name, kind in STAGES.items()
    ]


def demo_curve(folder: Path) -> Figure:
    before, _, finetuned, after = _results(folder)
    return charts.learning_curve(finetuned, [before, after], SMALLEST_PLOTTED_ROUND)


def demo_page(folder: Path, videos: int = 2) -> str:
    before, search, finetuned, after = _results(folder)
    ((task, scored),) = after["per_task"].items()
    stores = [Store(folder / name) for name in ("before", "after")]
    return render(
        "demo.html",
        task=task,
        instruction=scored["prompt"],
        scores={"Before": before, "After": after},
        search=search,
        finetuned=finetuned,
        curve=charts.address(demo_curve(folder)),
        videos=make_videos(
            [(store, store.summaries()[0]) for store in stores[:videos]]
        ),  # Whatever their outcomes.
    )

"""Count a store's episodes, steps and successes."""

from typing import Any

from ctxrl.core.evaluation import tally
from ctxrl.datasets.artifact import Artifact
from ctxrl.datasets.lineage import open_store
from ctxrl.pipeline.commands import StoreInfoOptions


def store_info(options: StoreInfoOptions) -> dict[str, Any]:
    store = open_store(Artifact.open(options.store))
    return {"path": str(store.directory.parent), **tally(store.summaries())}

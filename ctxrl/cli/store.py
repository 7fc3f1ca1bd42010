from typing import TYPE_CHECKING, Annotated, Any

from ctxrl.cli.inputs import one_input
from ctxrl.cli.options import POSITIONAL, Text
from ctxrl.cli.output import as_text, table
from ctxrl.core.errors import UsageError
from ctxrl.core.settings import Settings, setting

if TYPE_CHECKING:
    from ctxrl.datasets.store import Store


class InfoOptions(Settings):
    store: Annotated[Text | None, POSITIONAL] = setting(
        None, "A store. - reads its path from standard input."
    )


def info(options: InfoOptions) -> dict[str, Any]:
    """Count a store's episodes, steps and successes."""
    from ctxrl.core.evaluation import tally

    store = open_named_store(options.store)
    return {"path": str(store.directory.parent), **tally(store.summaries())}


def open_named_store(given: str | None) -> "Store":
    from ctxrl.datasets.artifact import Artifact
    from ctxrl.datasets.lineage import open_store

    if not given:
        raise UsageError("name a store, or - to read its path from standard input")
    return open_store(Artifact.open(one_input(given)))


def show(result: dict[str, Any]) -> str:
    rows = [[key, str(value)] for key, value in result.items() if key != "tasks"]
    return "\n".join(map(as_text, table(rows + [["task", name] for name in result["tasks"]])))

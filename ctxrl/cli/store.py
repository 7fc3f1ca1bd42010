from typing import Annotated, Any

from ctxrl.cli.options import POSITIONAL, Text
from ctxrl.cli.output import as_text, table
from ctxrl.core.errors import UsageError
from ctxrl.core.settings import Settings, setting


class InfoOptions(Settings):
    store: Annotated[Text | None, POSITIONAL] = setting(
        None, "A store. - reads its path from standard input."
    )


def info(options: InfoOptions) -> dict[str, Any]:
    """Count a store's episodes, steps and successes."""
    from ctxrl.cli.wiring import one_input
    from ctxrl.core.evaluation import tally
    from ctxrl.datasets.artifact import Artifact
    from ctxrl.datasets.lineage import open_store

    if not options.store:
        raise UsageError("name a store, or - to read its path from standard input")
    artifact = Artifact.open(one_input(options.store))
    return {"path": str(artifact.path), **tally(open_store(artifact).summaries())}


def show(result: dict[str, Any]) -> str:
    rows = [[key, str(value)] for key, value in result.items() if key != "tasks"]
    return "\n".join(map(as_text, table(rows + [["task", name] for name in result["tasks"]])))

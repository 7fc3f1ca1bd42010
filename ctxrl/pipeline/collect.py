"""Record a policy's episodes on fresh layouts."""

from typing import Any

from ctxrl.core.evaluation import tally
from ctxrl.pipeline.commands import CollectOptions
from ctxrl.pipeline.setup import set_up


def collect(options: CollectOptions) -> dict[str, Any]:
    with set_up(options).played("collect", options.episodes) as (artifact, summaries, _):
        return artifact.finish(tally(summaries))

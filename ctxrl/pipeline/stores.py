"""The stores that a command learns from, and their episodes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ctxrl.backends.sims.revisit import with_frames
from ctxrl.backends.workers.local import LocalWorkers
from ctxrl.core.episode import Episode
from ctxrl.core.errors import UsageError
from ctxrl.core.settings import NO_ENCODER, VisionSettings
from ctxrl.datasets.lineage import Listed, read_checked


def read_episodes(listed: Iterable[Listed], images: bool, proprioception: Sequence[str]) -> Iterator[Episode]:
    """Stored frames stay on disk until they are used. `proprioception` replaces what the episodes declare."""
    with LocalWorkers(1) as renderer:
        for store, summary in listed:
            episode = read_checked(store, summary, images)
            if proprioception:
                episode.summary = replace(summary, proprioception=",".join(proprioception))
            yield with_frames(episode, renderer) if images else episode


def require_frames_for(options: VisionSettings, frames: bool) -> None:
    """Options about cameras would otherwise be ignored where none is read."""
    given = {"image_encoder", "proprioception"} & options.model_fields_set
    if not frames and (
        given := given - ({"image_encoder"} if options.image_encoder == NO_ENCODER else set())
    ):
        raise UsageError(f"--{min(given).replace('_', '-')} has no effect where no frames are read")

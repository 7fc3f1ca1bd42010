"""A page's videos."""

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import imageio_ffmpeg
import numpy as np

from ctxrl.backends.tasks import resolve_tasks
from ctxrl.backends.workers.local import LocalWorkers
from ctxrl.core.episode import Episode, Summary
from ctxrl.core.errors import CtxrlError
from ctxrl.core.rollout.jobs import Workers
from ctxrl.core.rollout.video import own_frames, rendered
from ctxrl.datasets.store import Store
from ctxrl.reports.render import data_url

log = logging.getLogger(__name__)

STEPS_PER_FRAME = 4
FRAMES_PER_SECOND = 10


@dataclass
class Videos:
    clips: list[tuple[Summary, str]] = field(default_factory=list)  # With the address of each.
    problem: str = ""  # Why some are missing.


def make_videos(episodes: Sequence[tuple[Store, Summary]]) -> Videos:
    """A machine that cannot render still gets the rest of its page."""
    videos = Videos()
    with LocalWorkers(1) as renderer:  # A second one would double the peak memory.
        for store, summary in episodes:
            try:
                frames = _frames(store.read(summary, images=True), renderer)
            except CtxrlError as error:
                videos.problem = str(error)
                log.warning("the page lacks videos: %s", error)
                break
            videos.clips.append((summary, data_url("video/mp4", _mp4(frames))))
    return videos


def _frames(episode: Episode, renderer: Workers) -> np.ndarray:
    summary = episode.summary
    steps = np.arange(summary.steps)[::-STEPS_PER_FRAME][::-1]  # The ending matters most.
    if (frames := own_frames(episode, steps)) is not None:
        return frames
    return rendered(resolve_tasks([summary.task])[0], episode, steps, renderer)


def _mp4(frames: np.ndarray) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "clip.mp4")
        writer = imageio_ffmpeg.write_frames(
            str(path),
            frames.shape[2:0:-1],
            fps=FRAMES_PER_SECOND,
            macro_block_size=2,
            ffmpeg_log_level="error",
        )
        writer.send(None)
        writer.send(frames.tobytes())
        writer.close()
        return path.read_bytes()

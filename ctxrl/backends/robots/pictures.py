"""An episode in one picture, for whoever labels it."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from ctxrl.core.episode import Episode
from ctxrl.core.errors import UsageError
from ctxrl.core.protocols import is_image


def before_and_after(episode: Episode) -> np.ndarray:
    """The first frame beside the last, with a row for each camera that is not blank."""
    rows = [
        np.hstack([frames[0], episode.final_obs.get(key, frames[-1])])
        for key, frames in sorted(episode.obs.items())
        if is_image(key) and frames[0].any()
    ]
    if not rows:
        raise UsageError(f"episode {episode.summary.index} has no frames to judge; give its --outcome")
    return np.vstack(rows)


@contextlib.contextmanager
def picture_file(episode: Episode) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="ctxrl-") as folder:
        path = Path(folder, f"episode-{episode.summary.index}.png")
        Image.fromarray(before_and_after(episode)).save(path, compress_level=1)
        yield path

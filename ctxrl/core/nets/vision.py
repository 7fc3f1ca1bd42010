"""Frames as what networks read: a pretrained encoder's features, or thumbnails."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from ctxrl.core.episode import Episode
from ctxrl.core.protocols import Arrays, Encoder, encoder_of, is_image
from ctxrl.core.settings import THUMBNAIL

THUMBNAIL_SIDE = 64

Encoders = Callable[[str], Encoder]  # By name, for loading a network that was trained with one.


class Thumbnails:
    name = THUMBNAIL

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        size = THUMBNAIL_SIDE, THUMBNAIL_SIDE
        shrunk = [Image.fromarray(frame).resize(size, Image.Resampling.BOX) for frame in frames]
        return np.stack([np.ravel(np.asarray(each)) for each in shrunk])


THUMBNAILS = Thumbnails()


def learns_to_see(policy: object) -> bool:
    return encoder_of(policy) is THUMBNAILS


def is_proprioception(key: str, declared: Sequence[str] = ()) -> bool:
    """What a task or the user has declared, or else robosuite's and LeRobot's names for the robot's state."""
    usual = key.startswith("robot") or key == "agent_pos"
    return (key in declared if declared else usual) and not is_image(key)


def has_frames(obs: Arrays) -> bool:
    return any(map(is_image, obs))


def encoded(obs: Arrays, encoder: Encoder | None) -> Arrays:
    """With features in place of frames, or without an encoder no frames at all.

    Features take their frames' keys, and pass through unchanged the next time.
    """
    if not encoder:
        return {key: values for key, values in obs.items() if not is_image(key)}
    return {
        key: encoder(values[:]) if is_image(key) and values.ndim > 2 else values
        for key, values in obs.items()
    }


def without_frames(episode: Episode) -> Episode:
    """Its summary keeps their size, so that they can be drawn again from its states."""
    side = max((rows.shape[1] for rows in episode.obs.values() if rows.ndim == 4), default=0)
    summary = replace(episode.summary, dropped_frames=side or episode.summary.dropped_frames)
    return replace(episode, summary=summary, obs=encoded(episode.obs, None))


def compact(episode: Episode, encoder: Encoder | None) -> Episode:
    return replace(episode, obs=encoded(episode.obs, encoder))


def compact_for(policy: object, obs: Arrays) -> Arrays:
    """`obs` in the least memory that `policy` can act on."""
    return encoded(obs, encoder) if (encoder := encoder_of(policy)) else obs

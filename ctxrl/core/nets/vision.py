"""Frames as the features of a frozen, pretrained encoder."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ctxrl.core.episode import Episode
from ctxrl.core.protocols import Arrays, Encoder, encoder_of, is_image

Encoders = Callable[[str], Encoder]  # By name, for loading a network that was trained with one.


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
    side = max((rows.shape[1] for key, rows in episode.obs.items() if is_image(key)), default=0)
    summary = replace(episode.summary, dropped_frames=side or episode.summary.dropped_frames)
    return replace(episode, summary=summary, obs=encoded(episode.obs, None))


def compact(episode: Episode, encoder: Encoder | None) -> Episode:
    return replace(episode, obs=encoded(episode.obs, encoder))


def compact_for(policy: object, obs: Arrays) -> Arrays:
    """`obs` in the least memory that `policy` can act on."""
    return encoded(obs, encoder) if (encoder := encoder_of(policy)) else obs

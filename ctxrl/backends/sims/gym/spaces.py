"""Gymnasium's spaces as ctxrl's flat actions and named observations."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from PIL import Image

from ctxrl.core.errors import UsageError
from ctxrl.core.protocols import Arrays, is_image

Keys = tuple[str, ...]  # The way to a space through nested Dicts.

LARGEST_TABLE = 1024  # Numbers. Anything larger, with several axes, is a depth map or the like.


def _leaves(space: spaces.Space, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    if isinstance(space, spaces.Dict):
        for key, part in space.items():
            yield from _leaves(part, (*keys, key))
    else:
        yield keys, space


def _is_rgb(space: spaces.Space) -> bool:
    return (
        isinstance(space, spaces.Box)
        and space.dtype == np.uint8
        and (len(space.shape) == 3 or space.shape[:-3] == (1,))
        and 3 in (space.shape[-3], space.shape[-1])
    )


def _is_state(space: spaces.Space) -> bool:
    if isinstance(space, spaces.Box):
        return len(space.shape) < 2 or space.low.size <= LARGEST_TABLE
    return space.is_np_flattenable and not isinstance(space, spaces.Text)


def as_array(value: Any) -> np.ndarray:
    """ManiSkill gives torch's tensors, which may lie on a GPU."""
    return np.asarray(value.cpu() if hasattr(value, "cpu") else value)


def square(frame: Any, size: int) -> np.ndarray:
    image = as_array(frame).astype(np.uint8).reshape(np.shape(frame)[-3:])  # Without any batch axis of 1.
    channels_last = image if image.shape[2] == 3 else image.transpose(1, 2, 0)
    return np.asarray(Image.fromarray(channels_last).resize((size, size), Image.Resampling.BILINEAR))


class Actions:
    def __init__(self, name: str, space: spaces.Space) -> None:
        for _, part in _leaves(space):
            if not (isinstance(part, spaces.Box) and np.issubdtype(part.dtype, np.floating)):
                raise UsageError(f"{name} has {type(part).__name__} actions; ctxrl needs Boxes of floats")
            if not part.is_bounded():
                raise UsageError(f"{name} has unbounded actions; give its Box a finite low and high")
        flat: Any = spaces.flatten_space(space)
        self._name, self._space, self.size = name, space, flat.low.size
        self._low, self._high = flat.low.astype(float), flat.high.astype(float)

    def from_unit(self, action: np.ndarray) -> Any:
        """The environment's action for one in [-1, 1]. Beyond that range it stays at the bound."""
        if action.shape != (self.size,):
            raise UsageError(f"{self._name} takes {self.size} values, but the policy gave {action.size}")
        scaled = (self._high + self._low) / 2 + action * (self._high - self._low) / 2
        return spaces.unflatten(self._space, scaled.clip(self._low, self._high))


class Observations:
    def __init__(self, name: str, space: spaces.Space) -> None:
        self._parts: dict[str, tuple[Keys, spaces.Space]] = {}
        for keys, part in _leaves(space):
            key = "_".join(map(str, keys)).replace("/", "_") or "observation"  # HDF5 nests at a slash.
            if _is_rgb(part):
                key = f"{key.removesuffix('_image')}_image"
            elif not _is_state(part):
                continue
            elif is_image(key):
                key += "_values"
            if key in self._parts:
                raise UsageError(f"two observations of {name} would both be stored as {key!r}; rename one")
            self._parts[key] = keys, part
        if not self._parts:
            raise UsageError(f"{name} observes neither vectors nor RGB images of uint8")
        self.has_images = any(map(is_image, self._parts))
        self.has_state = not all(map(is_image, self._parts))

    def read(self, observation: Any, image_size: int | None) -> Arrays:
        """Copies, because environments reuse their buffers. Without a size, no images."""
        arrays = {}
        for key, (keys, space) in self._parts.items():
            value = functools.reduce(operator.getitem, keys, observation)
            if not is_image(key):
                arrays[key] = np.array(
                    spaces.flatten(space, as_array(value) if isinstance(space, spaces.Box) else value),
                    np.float32,
                )
                if not np.isfinite(arrays[key]).all():
                    raise RuntimeError(f"the observation {key!r} is not finite")
            elif image_size:
                arrays[key] = square(value, image_size)
        return arrays

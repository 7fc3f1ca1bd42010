"""Frames that stay on disk until they are indexed, so that memory does not grow with their number."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

Reader = Callable[[np.ndarray], np.ndarray]  # From row numbers to those frames.


class LazyFrames:
    """Stands in for a uint8 array [rows, height, width, 3], as far as taking rows goes."""

    ndim, dtype = 4, np.dtype(np.uint8)

    def __init__(self, parts: Sequence[tuple[Reader, int]], frame_shape: tuple[int, ...]) -> None:
        """`parts` follow each other, and each comes with its number of rows."""
        self.parts, self._starts = parts, np.cumsum([0, *(rows for _, rows in parts)])
        self.shape = (int(self._starts[-1]), *frame_shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> np.ndarray:
        wanted = np.arange(len(self))[index]
        rows = np.ravel(wanted)
        owners = np.searchsorted(self._starts, rows, "right") - 1
        frames = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for owner in np.unique(owners):
            frames[owners == owner] = self.parts[owner][0](rows[owners == owner] - self._starts[owner])
        return frames.reshape(*np.shape(wanted), *self.shape[1:])


def concatenate(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """As NumPy's, but frames that are on disk stay there."""
    if not any(isinstance(array, LazyFrames) for array in arrays):
        return np.concatenate(arrays)
    parts: list[tuple[Reader, int]] = []
    for array in arrays:
        parts += array.parts if isinstance(array, LazyFrames) else [(array.__getitem__, len(array))]
    return cast(np.ndarray, LazyFrames(parts, arrays[0].shape[1:]))


def select(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`array[rows]`, but frames that are on disk stay there."""
    if not isinstance(array, LazyFrames):
        return array[rows]
    return cast(np.ndarray, LazyFrames([(lambda wanted: array[rows[wanted]], len(rows))], array.shape[1:]))

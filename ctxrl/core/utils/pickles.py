"""Reading other programs' pickles of numbers and arrays, without running anything that they name."""

import io
import pickle
import re
from typing import Any

import numpy as np

DEEPEST = 8


class RefusedError(ValueError):
    pass


def load_arrays(content: bytes) -> Any:
    """Raises `RefusedError` for a pickle that is damaged, or holds anything but plain data and arrays."""
    try:
        return _with_arrays(_Unpickler(io.BytesIO(content)).load(), DEEPEST, {})
    except RefusedError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise RefusedError(f"it is not a whole pickle ({type(error).__name__})") from error


# NumPy's own constructors would build arrays of objects from raw pointers, so these stand in for them.


class _Dtype:
    def __init__(self, code: str, *flags: object) -> None:
        if not re.fullmatch(r"[biuf][1248]", code):
            raise RefusedError("it holds an array of something other than numbers")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, kind, fortran, content = state
        self.values = np.frombuffer(content, kind.dtype).reshape(shape, order="F" if fortran else "C")


def _from_buffer(shape: tuple[int, ...], code: str, content: bytes) -> np.ndarray:
    return np.frombuffer(content, _Dtype(code).dtype).reshape(shape)


def _scalar(kind: _Dtype, content: bytes) -> object:
    return np.frombuffer(content, kind.dtype).item()


def _vector(values: list[float]) -> np.ndarray:
    return np.array([float(value) for value in values])


ALLOWED = {
    "numpy.ndarray": _from_buffer,
    "numpy.dtype": _Dtype,
    "numpy.array": _vector,
    "numpy.core.multiarray._reconstruct": lambda kind, shape, code: _Array(),
    "numpy.core.multiarray.scalar": _scalar,
    "_codecs.encode": lambda text, encoding: text.encode("latin1"),  # How protocol 2 writes bytes.
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if allowed := ALLOWED.get(f"{module.replace('._core', '.core')}.{name}"):
            return allowed
        raise RefusedError(f"its pickle asks for {module[:80]}.{name[:80]}, which is refused and was not run")


def _with_arrays(value: Any, depth: int, done: dict[int, Any]) -> Any:
    """`done` keeps a container that is referred to many times from being walked as often."""
    if isinstance(value, _Array):
        return value.values
    if depth and isinstance(value, dict | list) and id(value) not in done:
        if isinstance(value, dict):
            done[id(value)] = {key: _with_arrays(item, depth - 1, done) for key, item in value.items()}
        else:
            done[id(value)] = [_with_arrays(item, depth - 1, done) for item in value]
    return done.get(id(value), value)

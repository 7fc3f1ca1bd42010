"""The server's messages: each is an LZ4 frame that holds a pickle."""

import io
import pickle
import re
from typing import Any

import lz4.frame
import numpy as np

from ctxrl.core.errors import CtxrlError

PROTOCOL = 4  # The server runs Python 3.8.
LARGEST_MESSAGE = 128 << 20
SUCCESS, EXECUTION_FAILURE, NOT_INITIALISED = 1, 2, 3
ACTION_KEYS = ["init", "move", "gripper", "reset", "step_action", "reboot_motor"]
OBSERVATION_KEYS = ["image", "state", "full_image"]
SPEED = "ctxrl_stand_in_speed"  # Only the stand-in's observations have this key.


class BadMessageError(CtxrlError):
    pass


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        """NumPy 2's own pickles name a module that NumPy 1.24 lacks. These forms load under any."""
        if not isinstance(value, np.ndarray):
            return NotImplemented
        if value.ndim == 1:
            return np.array, (value.tolist(),)
        return np.ndarray, (value.shape, value.dtype.str[1:], value.tobytes())


def pack(message: dict[str, Any]) -> bytes:
    content = io.BytesIO()
    _Pickler(content, PROTOCOL).dump(message)
    return lz4.frame.compress(content.getbuffer())


def unpack(frame: bytes) -> dict[str, Any]:
    try:
        decompressor = lz4.frame.LZ4FrameDecompressor()
        content = decompressor.decompress(frame, LARGEST_MESSAGE)
        message = _with_arrays(_Unpickler(io.BytesIO(content)).load())
    except BadMessageError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise BadMessageError(f"it is not an LZ4 frame of a whole pickle ({type(error).__name__})") from error
    if not isinstance(message, dict):
        raise BadMessageError("it is not a dictionary")
    return message


# NumPy's own constructors would build arrays of objects from raw pointers, so these stand in for them.


class _Dtype:
    def __init__(self, code: str, *flags: object) -> None:
        if not re.fullmatch(r"[biuf][1248]", code):
            raise BadMessageError("it holds an array of something other than numbers")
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
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if allowed := ALLOWED.get(f"{module.replace('._core', '.core')}.{name}"):
            return allowed
        raise BadMessageError(
            f"its pickle asks for {module[:80]}.{name[:80]}, which is refused and was not run"
        )


def _with_arrays(value: object, depth: int = 2) -> object:
    if isinstance(value, dict) and depth:
        return {key: _with_arrays(item, depth - 1) for key, item in value.items()}
    return value.values if isinstance(value, _Array) else value

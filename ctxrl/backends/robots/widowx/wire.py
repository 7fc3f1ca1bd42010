"""The server's messages: each is an LZ4 frame that holds a pickle."""

import io
import pickle
from typing import Any

import lz4.frame
import numpy as np

from ctxrl.core.errors import CtxrlError
from ctxrl.core.utils.pickles import RefusedError, load_arrays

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
        message = load_arrays(content)
    except RefusedError as error:
        raise BadMessageError(str(error)) from error
    except RuntimeError as error:
        raise BadMessageError("it is not an LZ4 frame") from error
    if not isinstance(message, dict):
        raise BadMessageError("it is not a dictionary")
    return message

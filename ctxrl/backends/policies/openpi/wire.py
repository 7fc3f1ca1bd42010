"""openpi's messages: msgpack maps, in which arrays are maps with byte keys."""

import os
from typing import Any

import msgpack
import numpy as np

from ctxrl.core.errors import UsageError

KEY_VARIABLE = "OPENPI_API_KEY"


def authorization() -> str | None:
    """The header's value, if the environment holds a key."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{KEY_VARIABLE} must be printable ASCII")
    return f"Api-Key {key}" if key else None


def pack(message: dict[str, Any]) -> bytes:
    return msgpack.packb(message, default=_flatten)


def unpack(frame: bytes | str) -> dict[str, Any]:
    try:
        message = msgpack.unpackb(frame, object_hook=_restore)
    except (ValueError, TypeError, KeyError, OverflowError, SyntaxError) as error:
        raise UsageError(f"the message is not openpi's msgpack: {error!r:.200}") from error
    if not isinstance(message, dict):
        raise UsageError("the message is not a msgpack map")
    return message


def _flatten(array: np.ndarray) -> dict[bytes, Any]:
    return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}


def _restore(item: dict[Any, Any]) -> Any:
    if b"__npgeneric__" in item:
        return item[b"data"]
    if b"__ndarray__" not in item:
        return item
    dtype = np.dtype(item[b"dtype"])
    if dtype.kind not in "biufSU":  # Objects would be raw pointers.
        raise ValueError(f"arrays of {dtype} are not accepted")
    return np.frombuffer(item[b"data"], dtype).reshape(item[b"shape"])

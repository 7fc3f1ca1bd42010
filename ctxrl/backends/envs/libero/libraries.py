"""Importing LIBERO and robosuite without their prompts, shared log file or tracebacks."""

import contextlib
import ctypes.util
import importlib
import importlib.util
import io
import os
import sys
from collections.abc import Iterator
from types import ModuleType

from ctxrl.core.errors import UsageError

APT_LINE = "sudo apt-get install libgl1 libglib2.0-0 libegl1 libegl-mesa0 libgl1-mesa-dri"


@contextlib.contextmanager
def unattended() -> Iterator[None]:
    """Drop LIBERO's chatter, and decline upstream's first-run question about a custom data folder."""
    stdin, sys.stdin = sys.stdin, io.StringIO("n\n")
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        sys.stdin = stdin


def import_benchmark() -> ModuleType:
    if not all(importlib.util.find_spec(name) for name in ("libero", "robosuite", "mujoco")):
        raise UsageError("LIBERO is not installed; in ctxrl's checkout, run: pip install '.[libero]'")
    with unattended():
        return importlib.import_module("libero.libero.benchmark")


def import_simulator() -> ModuleType:
    import_benchmark()
    # Without this module robosuite opens /tmp/robosuite.log, which on a shared box is someone else's.
    sys.modules.setdefault("robosuite.macros_private", ModuleType("robosuite.macros_private"))
    if sys.platform == "linux" and not ctypes.util.find_library("EGL"):
        # robosuite loads its renderer at import. This one loads anywhere, so state needs no EGL.
        os.environ.setdefault("MUJOCO_GL", "glx")
    try:
        with unattended():
            return importlib.import_module("libero.libero.envs.env_wrapper")
    except (ImportError, OSError, AttributeError) as error:
        raise UsageError(f"the simulator cannot load ({error}); on a bare server, run: {APT_LINE}") from error

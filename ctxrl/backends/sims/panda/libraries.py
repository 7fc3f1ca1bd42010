"""Importing robosuite, and what is built on it, without their prompts, shared log file or tracebacks."""

import contextlib
import ctypes.util
import functools
import importlib
import importlib.util
import io
import os
import sys
import warnings
from collections.abc import Iterator
from importlib.metadata import version
from types import ModuleType

from packaging.specifiers import SpecifierSet

from ctxrl.core.episode import BENCHMARK_MUJOCO
from ctxrl.core.errors import UsageError, missing_extra

APT_LINE = "sudo apt-get install libgl1 libglib2.0-0 libegl1 libegl-mesa0 libgl1-mesa-dri"
CORRECTABLE = SpecifierSet(">=3.17,<4")  # The correction writes into MuJoCo's own structures.


@contextlib.contextmanager
def unattended() -> Iterator[None]:
    """Drop LIBERO's chatter, and decline upstream's first-run question about a custom data folder."""
    stdin, sys.stdin = sys.stdin, io.StringIO("n\n")
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        sys.stdin = stdin


def require(name: str, *modules: str) -> None:
    if not all(importlib.util.find_spec(module) for module in (*modules, "robosuite", "mujoco")):
        raise missing_extra(name, "libero")


@functools.cache
def physics() -> str:
    """What episodes record. Refuses a MuJoCo whose contacts cannot be made the benchmark's."""
    installed = version("mujoco")
    if installed not in CORRECTABLE:
        raise UsageError(
            f"cannot give MuJoCo {installed} the benchmark's physics; "
            f"install 'mujoco{CORRECTABLE}', as ctxrl's 'libero' extra does"
        )
    return f"mujoco {installed} with the contacts of {BENCHMARK_MUJOCO}"


def import_quietly(module: str) -> ModuleType:
    """Import a module that imports robosuite."""
    physics()
    # Without this module robosuite opens /tmp/robosuite.log, which on a shared box is someone else's.
    sys.modules.setdefault("robosuite.macros_private", ModuleType("robosuite.macros_private"))
    if sys.platform == "linux" and not ctypes.util.find_library("EGL"):
        # robosuite loads its renderer at import. This one loads anywhere, so state needs no EGL.
        os.environ.setdefault("MUJOCO_GL", "glx")
    # robosuite takes CUDA's numbers for EGL's, and refuses at import an EGL device that is not among them.
    cards = os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    try:
        with unattended(), warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            from ctxrl.backends.sims.panda.compatibility import adapt_robosuite

            adapt_robosuite()
            return importlib.import_module(module)
    except ModuleNotFoundError as error:  # A checkout of LIBERO does not bring what it imports.
        raise UsageError(f"the simulator needs the module {error.name}; install it") from error
    except (ImportError, OSError, AttributeError) as error:
        raise UsageError(f"the simulator cannot load ({error}); on a bare server, run: {APT_LINE}") from error
    finally:
        if cards is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = cards

"""Importing LIBERO."""

import importlib
from types import ModuleType

from ctxrl.backends.sims.panda.libraries import import_quietly, require, unattended


def import_benchmark() -> ModuleType:
    require("LIBERO", "libero")
    with unattended():
        return importlib.import_module("libero.libero.benchmark")


def import_simulator() -> ModuleType:
    import_benchmark()
    return import_quietly("libero.libero.envs.env_wrapper")

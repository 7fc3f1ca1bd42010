"""Importing LIBERO."""

import importlib
from types import ModuleType

from ctxrl.backends.envs.panda.libraries import import_quietly, require, unattended


def import_benchmark() -> ModuleType:
    require("LIBERO", "libero")
    with unattended():
        return importlib.import_module("libero.libero.benchmark")


def import_simulator() -> ModuleType:
    import_benchmark()
    return import_quietly("libero.libero.envs.env_wrapper")


def correct_stock_libero() -> None:
    import_simulator()
    from libero.libero.envs.bddl_base_domain import BDDLBaseDomain
    from robosuite.environments.base import REGISTERED_ENVS

    from ctxrl.backends.envs.libero.env import LiberoStage
    from ctxrl.backends.envs.panda.physics import correct_contacts, correct_on_compiling, install_collider
    from ctxrl.backends.envs.robosuite.backend import TASKS

    install_collider()  # Now, so that a refusal comes from this call.
    correct_on_compiling(BDDLBaseDomain, LiberoStage.correct)
    for name, *_ in TASKS.values():
        correct_on_compiling(REGISTERED_ENVS[name], correct_contacts)

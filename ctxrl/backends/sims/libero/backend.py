"""LIBERO's entry in the table of environment backends."""

import contextlib
from collections.abc import Sequence

from ctxrl.backends.sims.libero.catalog import resolve
from ctxrl.backends.sims.libero.catalog import standard_instructions as instructions
from ctxrl.backends.sims.libero.libraries import import_simulator
from ctxrl.backends.sims.libero.scripted import Scripted, refusal
from ctxrl.core.errors import UsageError
from ctxrl.core.protocols import Demonstrator, Env, Task, View

__all__ = ["demonstrator", "instructions", "make", "resolve"]


def make(task: Task, view: View) -> Env:
    import_simulator()
    from ctxrl.backends.sims.libero.env import LiberoEnv

    return LiberoEnv(task, view)


def demonstrator(tasks: Sequence[Task]) -> Demonstrator:
    for task in tasks:
        if reason := refusal(task):
            raise UsageError(
                f"the scripted demonstrator cannot do {task.name}: {reason}; "
                "'ctxrl tasks --scripted' lists those it can"
            )
    return Scripted()


def correct_stock_libero() -> None:
    # torch would import it later, which crashes once the caller has rendered.
    with contextlib.suppress(ImportError):
        import triton  # noqa: F401
    import_simulator()
    from libero.libero.envs.bddl_base_domain import BDDLBaseDomain
    from robosuite.environments.base import REGISTERED_ENVS

    from ctxrl.backends.sims.libero.env import LiberoStage
    from ctxrl.backends.sims.panda.physics import correct_contacts, correct_on_compiling, install_collider
    from ctxrl.backends.sims.robosuite.backend import TASKS

    install_collider()  # Now, so that a refusal comes from this call.
    correct_on_compiling(BDDLBaseDomain, LiberoStage.correct)
    for name, *_ in TASKS.values():
        correct_on_compiling(REGISTERED_ENVS[name], correct_contacts)

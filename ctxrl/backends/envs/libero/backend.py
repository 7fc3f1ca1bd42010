"""LIBERO's entry in the table of environment backends."""

from ctxrl.backends.envs.libero.catalog import resolve
from ctxrl.backends.envs.libero.catalog import standard_instructions as instructions
from ctxrl.backends.envs.libero.libraries import import_simulator
from ctxrl.core.protocols import Env, Task, View

__all__ = ["instructions", "make", "resolve"]


def make(task: Task, view: View) -> Env:
    import_simulator()
    from ctxrl.backends.envs.libero.env import LiberoEnv

    return LiberoEnv(task, view)

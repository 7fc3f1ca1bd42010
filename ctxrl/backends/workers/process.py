"""A worker's main program: take jobs from the parent, and run them in cached environments."""

import gc
import logging
import sys
from multiprocessing.connection import Connection

import numpy as np

from ctxrl.backends.tasks import make_env
from ctxrl.core.errors import CtxrlError
from ctxrl.core.protocols import Arrays, Env, Task, View
from ctxrl.core.rollout.jobs import Crash, Request

COST = {"state": 1, "pixels": 8}  # In memory, roughly.
KEPT_COST = 10


class _Forward(logging.Handler):
    def __init__(self, parent: Connection) -> None:
        super().__init__(logging.WARNING)
        self._parent = parent

    def emit(self, record: logging.LogRecord) -> None:
        self._parent.send(record.getMessage())


def work(parent: Connection) -> None:
    environments: dict[tuple[Task, View], Env] = {}  # Least recently used first.

    def ask(obs: Arrays) -> np.ndarray:
        parent.send(Request(obs))
        return parent.recv()

    while True:
        job = parent.recv()
        key = job.task, job.view
        try:
            env = environments.pop(key, None)
            while sum(COST[view.obs] for _, view in (key, *environments)) > KEPT_COST:
                environments.pop(next(iter(environments))).close()
                gc.collect()  # A simulator is full of reference cycles.
            environments[key] = env or make_env(*key)
            parent.send(job.run(environments[key], ask))
        except CtxrlError as error:
            parent.send(error)
        except Exception as error:
            parent.send(Crash(f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    connection = Connection(int(sys.argv[1]))
    logging.getLogger("ctxrl").addHandler(_Forward(connection))
    work(connection)

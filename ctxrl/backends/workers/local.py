"""Workers as processes on this machine."""

import contextlib
import functools
import logging
import math
import os
import re
import socket
import struct
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any, Self

from ctxrl.backends.children import tethered
from ctxrl.core.errors import CtxrlError
from ctxrl.core.rollout.jobs import Crash

log = logging.getLogger(__name__)

NEVER = 1e6  # Seconds, and nearly the most that `wait` takes.


def warn_once() -> Callable[[str], None]:
    """Every worker finds the same things to say."""
    return functools.cache(lambda message: log.warning("%s", message))


def _environment() -> dict[str, str]:
    # The matrices are tiny and the cores are taken: BLAS threads would only spin.
    variables = dict(os.environ, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    if not re.fullmatch(r"\d+(,\d+)*", variables.get("CUDA_VISIBLE_DEVICES", "0")):
        del variables["CUDA_VISIBLE_DEVICES"]  # robosuite crashes on an empty list or on UUIDs.
    return variables


class _Process:
    def __init__(self, timeout: float) -> None:
        self.deadline = math.inf  # For the answer that it owes.
        near, far = socket.socketpair()
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):  # It may hang halfway through a message.
            near.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", math.ceil(timeout), 0))
        command = [sys.executable, "-P", "-m", "ctxrl.backends.workers.process", str(far.fileno())]
        with far, contextlib.ExitStack() as held:
            self.connection = held.enter_context(Connection(near.detach()))
            self._chatter = chatter = held.enter_context(tempfile.TemporaryFile())
            self._process = held.enter_context(
                tethered(command, pass_fds=[far.fileno()], stdout=chatter, stderr=chatter, env=_environment())
            )
            self.stop = held.pop_all().close

    def last_words(self) -> str:
        self._process.kill()
        status = self._process.wait()
        self._chatter.seek(max(0, self._chatter.seek(0, os.SEEK_END) - 500))
        last_line = self._chatter.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"the worker died with status {status}" + (f": {last_line}" if last_line else "")


class LocalWorkers:
    """Each process starts when it is first needed, and again after a crash or `timeout` silent seconds."""

    def __init__(self, size: int, timeout: float = NEVER, warn: Callable[[str], None] | None = None) -> None:
        self.size, self._timeout, self._warn = size, timeout, warn or warn_once()
        self._processes: dict[int, _Process] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        while self._processes:
            self._processes.popitem()[1].stop()

    def send(self, worker: int, message: object) -> None:
        if worker not in self._processes:
            self._processes[worker] = _Process(self._timeout)
        self._processes[worker].deadline = time.monotonic() + self._timeout
        with contextlib.suppress(ConnectionError, BlockingIOError):  # `receive` reports either.
            self._processes[worker].connection.send(message)

    def receive(self) -> list[tuple[int, Any]]:
        messages: list[tuple[int, Any]] = []
        while not messages:
            processes = self._processes.values()
            now, soonest = time.monotonic(), min(process.deadline for process in processes)
            ready = wait([process.connection for process in processes], min(soonest - now, NEVER))
            for worker, process in list(self._processes.items()):
                if process.connection in ready:
                    message = self._read(process)
                elif process.deadline <= now:
                    message = self._hung()
                else:
                    continue
                if isinstance(message, str):
                    self._warn(message)
                    continue
                process.deadline = math.inf
                if isinstance(message, CtxrlError):
                    raise message
                if isinstance(message, Crash):
                    self._processes.pop(worker).stop()  # Its simulator is in an unknown state.
                messages.append((worker, message))
        return messages

    def _read(self, process: _Process) -> object:
        try:
            return process.connection.recv()
        except BlockingIOError:
            return self._hung()
        except (EOFError, OSError):
            return Crash(process.last_words())

    def _hung(self) -> Crash:
        reason = f"a worker hung for {self._timeout:g} seconds (--worker-timeout), and was replaced"
        self._warn(reason)
        return Crash(reason)

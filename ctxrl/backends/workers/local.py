"""Workers as processes on this machine."""

import contextlib
import logging
import os
import re
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, Self

from ctxrl.core.errors import CtxrlError
from ctxrl.core.jobs import Crash

log = logging.getLogger(__name__)


def _environment() -> dict[str, str]:
    # The matrices are tiny and the cores are taken: BLAS threads would only spin.
    variables = dict(os.environ, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    if not re.fullmatch(r"\d+(,\d+)*", variables.get("CUDA_VISIBLE_DEVICES", "0")):
        del variables["CUDA_VISIBLE_DEVICES"]  # robosuite crashes on an empty list or on UUIDs.
    return variables


class _Process:
    def __init__(self) -> None:
        self.connection, far_end = Pipe()
        self._chatter = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `stop`)
        with far_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "ctxrl.backends.workers.process", str(far_end.fileno())],
                pass_fds=[far_end.fileno()],
                stdin=subprocess.PIPE,  # Never written: the worker exits when it closes.
                stdout=self._chatter,
                stderr=self._chatter,
                env=_environment(),
                process_group=0,  # Ctrl-C is for the parent, and must not look like a crashed episode.
            )

    def stop(self) -> str:
        """End the process, and say how it ended."""
        with self._process, self._chatter, self.connection:
            self._process.kill()
            status = self._process.wait()
            self._chatter.seek(max(0, self._chatter.seek(0, os.SEEK_END) - 500))
            last_line = self._chatter.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"the worker died with status {status}" + (f": {last_line}" if last_line else "")


class LocalWorkers:
    """Each process starts when it is first needed, and again after a crash."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._processes: dict[int, _Process] = {}
        self._said: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        while self._processes:
            self._processes.popitem()[1].stop()

    def send(self, worker: int, message: object) -> None:
        if worker not in self._processes:
            self._processes[worker] = _Process()
        with contextlib.suppress(ConnectionError):  # `receive` reports the death.
            self._processes[worker].connection.send(message)

    def receive(self) -> list[tuple[int, Any]]:
        messages: list[tuple[int, Any]] = []
        while not messages:
            ready = wait([process.connection for process in self._processes.values()])
            for worker, process in list(self._processes.items()):
                if (
                    process.connection in ready
                    and (message := self._read(worker, process.connection)) is not None
                ):
                    messages.append((worker, message))
        return messages

    def _read(self, worker: int, connection: Connection) -> object:
        try:
            message = connection.recv()
        except (EOFError, OSError):
            return Crash(self._processes.pop(worker).stop())
        if isinstance(message, CtxrlError):
            raise message
        if isinstance(message, Crash):
            self._processes.pop(worker).stop()  # Its simulator is in an unknown state.
        if isinstance(message, str):
            if message not in self._said:
                log.warning("%s", message)
            self._said.add(message)
            return None
        return message

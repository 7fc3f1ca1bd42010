"""Workers on a Ray cluster. Each is an ordinary local worker, behind an actor that relays its messages."""

import functools
import importlib.util
import logging
import os
import pickle
import signal
import socket
from typing import Any, Self

from ctxrl.backends.workers.local import LocalWorkers, warn_once
from ctxrl.core.errors import BusyError, CtxrlError, UsageError, missing_extra
from ctxrl.core.rollout.jobs import Crash, Request

CONNECTING_SECONDS = 5
SPARE_STARTS = 3  # Failures in a row, beyond one for each worker, that show the cluster to be unfit.


@functools.cache
def connect(address: str) -> list[int]:
    """Join the cluster whose head is at HOST:PORT, and return the CPUs of each node. It never starts one."""
    if not importlib.util.find_spec("ray"):
        raise missing_extra("Ray", "ray")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    host, _, port = address.rpartition(":")
    on_termination = signal.getsignal(signal.SIGTERM)
    try:
        socket.create_connection((host, int(port)), CONNECTING_SECONDS).close()  # Ray would try for minutes.
    except OSError as error:
        raise BusyError(f"cannot reach Ray at {address} ({error}); has 'ray start --head' run?") from None
    import ray

    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise UsageError(
            f"cannot join Ray at {address}; this machine must be one of its nodes, with its token: {error}"
        ) from None
    signal.signal(signal.SIGTERM, on_termination)  # Ray's own handler exits with another status.
    return [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]


class Relay:
    """Runs on a node. Messages travel as bytes, or Ray would hand over read-only views of its own memory."""

    def __init__(self, timeout: float) -> None:
        self._warnings: list[str] = []
        self._worker = LocalWorkers(1, timeout, self._warnings.append)

    def ping(self) -> None:
        pass

    def exchange(self, message: bytes) -> bytes:
        self._warnings.clear()
        self._worker.send(0, pickle.loads(message))
        try:
            ((_, reply),) = self._worker.receive()
        except CtxrlError as error:
            reply = error
        return pickle.dumps((reply, self._warnings))


class RayWorkers:
    """Each relay takes a CPU. Where the cluster has fewer than `size` free, the workers share the relays."""

    def __init__(self, size: int, timeout: float) -> None:
        import ray

        self.size, self._timeout, self._ray, self._warn = size, timeout, ray, warn_once()
        self._actor: Any = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(Relay)
        self._relays: dict[int, Any] = {}  # By worker.
        self._busy: set[int] = set()  # Workers in the middle of a job.
        self._unplaced: dict[int, object] = {}  # The jobs of workers that have no relay.
        self._pings: dict[Any, Any] = {}  # Relays that have no worker, by their awaited answer.
        self._replies: dict[Any, int] = {}  # Workers, likewise.
        self._failed_pings = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for relay in (*self._relays.values(), *self._pings.values()):
            self._ray.kill(relay)

    def send(self, worker: int, message: object) -> None:
        if worker in self._relays:
            self._busy.add(worker)
            self._replies[self._relays[worker].exchange.remote(pickle.dumps(message))] = worker
        else:
            self._unplaced[worker] = message

    def receive(self) -> list[tuple[int, Any]]:
        messages: list[tuple[int, Any]] = []
        while not messages:
            self._seek_relays()
            awaited = [*self._replies, *self._pings]
            if not self._ray.wait(awaited, timeout=self._timeout)[0] and not self._replies:
                raise BusyError(f"the Ray cluster has had no free CPU for {self._timeout:g} seconds")
            for answer in self._ray.wait(awaited, num_returns=len(awaited), timeout=0)[0]:
                if answer in self._pings:
                    self._place(self._pings.pop(answer), answer)
                else:
                    worker = self._replies.pop(answer)
                    messages.append((worker, self._read(worker, answer)))
        return messages

    def _seek_relays(self) -> None:
        """An idle relay may have gone with its node, so it too must answer before it is given a job."""
        if not self._unplaced:
            return
        relays = [self._relays.pop(worker) for worker in self._relays.keys() - self._busy]
        missing = len(self._unplaced) - len(self._pings) - len(relays)
        relays += [self._actor.remote(self._timeout) for _ in range(missing)]
        self._pings |= {relay.ping.remote(): relay for relay in relays}

    def _place(self, relay: Any, answer: Any) -> None:
        try:
            self._ray.get(answer)
        except self._ray.exceptions.RayError as error:
            self._failed_pings += 1
            if self._failed_pings > self.size + SPARE_STARTS:
                raise CtxrlError(f"workers cannot start on the Ray cluster: {_cause(error)}") from None
            return
        self._failed_pings = 0
        if self._unplaced:
            worker, job = self._unplaced.popitem()
            self._relays[worker] = relay
            self.send(worker, job)
        else:
            self._relays[min(set(range(self.size)) - self._relays.keys())] = relay

    def _read(self, worker: int, answer: Any) -> object:
        try:
            reply, warnings = pickle.loads(self._ray.get(answer))
        except self._ray.exceptions.RayError as error:
            self._ray.kill(self._relays.pop(worker))
            reply, warnings = (
                Crash(f"Ray lost the worker: {_cause(error)}"),
                ["Ray lost a worker or its node"],
            )
        for warning in warnings:
            self._warn(warning)
        if isinstance(reply, CtxrlError):
            raise reply
        if not isinstance(reply, Request):
            self._busy.remove(worker)
        return reply


def _cause(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2].strip()

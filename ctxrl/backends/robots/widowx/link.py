"""The connection to an arm's server, and the lock that keeps other runs off it."""

import contextlib
import fcntl
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import zmq

from ctxrl.backends.robots.widowx import wire
from ctxrl.core.errors import BusyError, CtxrlError, UsageError

LOCKS = Path("/tmp")  # Not $TMPDIR, which two users or two jobs need not share.
HANDSHAKE_SECONDS = 3
# It answers nothing when a step passes the effort limit or a camera goes silent.
REBUILDING = "stand clear: after a fault its server opens the gripper and moves the arm to its neutral pose"
STATUS = {
    wire.EXECUTION_FAILURE: "it failed to execute",
    wire.NOT_INITIALISED: "it is not initialised, so it may have restarted",
}


STOCK_PORT = 5556


def address(spec: str) -> tuple[str, int]:
    try:
        parts = urlsplit(spec)
        host, port = parts.hostname, STOCK_PORT if parts.port is None else parts.port
        rest = parts.path.strip("/") or parts.query or parts.fragment or "@" in spec
        if parts.scheme == "widowx" and host and ":" not in host and port and not rest:
            return host, port
    except ValueError:
        pass
    raise UsageError(f"name an arm as widowx://HOST:PORT, with a host name or an IPv4 address, not {spec!r}")


class NoReplyError(CtxrlError):
    pass


class Link:
    """Sends each request once. After one that goes unanswered, nothing is sent until `connect`."""

    def __init__(self, name: str) -> None:
        self.name, (host, self._port) = name, address(name)
        try:
            self._host = socket.gethostbyname(host)  # The server listens on IPv4 alone.
        except (OSError, UnicodeError) as error:
            raise UsageError(f"cannot find the host of {name}: {error}") from None
        self._socket: zmq.Socket[bytes] | None = None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        # A folder, since every user may open and lock it, whoever made it.
        path = LOCKS / f"ctxrl-widowx-{'here' if _is_here(self._host) else self._host}-{self._port}.lock"
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            path.chmod(0o755)
        lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise BusyError(f"another run is using {self.name}") from None
            yield
        finally:
            self.close()
            os.close(lock)

    def connect(self) -> None:
        self.close()
        connection: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.REQ)
        # Left alone, ZeroMQ would queue a step for a server that is down, and deliver it when one is back.
        connection.linger, connection.immediate, connection.reconnect_ivl = 0, True, -1
        connection.maxmsgsize = wire.LARGEST_MESSAGE
        connection.connect(f"tcp://{self._host}:{self._port}")
        self._socket = connection
        try:
            config = self._ask({"type": "hash"}, "the handshake", HANDSHAKE_SECONDS).get("payload")
        except NoReplyError as error:
            raise BusyError(f"{error}; is its server running?") from None
        if not (isinstance(config, str) and '"step_action"' in config):
            raise UsageError(f"{self.name} answers, but is not a bridge_data_robot server")

    def observe(self, seconds: float) -> dict[str, Any]:
        return self._ask({"type": "obs", "keys": wire.OBSERVATION_KEYS}, "a request for its cameras", seconds)

    def act(self, key: str, payload: dict[str, Any], seconds: float, tolerated: int = wire.SUCCESS) -> int:
        status = self._ask({"type": "act", "key": key, "payload": payload}, key, seconds).get("status")
        if not isinstance(status, int):
            raise CtxrlError(f"{self.name} answered {key} without a status")
        if status not in (wire.SUCCESS, tolerated):
            raise CtxrlError(f"{self.name} refused {key}: {STATUS.get(status, f'status {status}')}")
        return status

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None

    def _ask(self, request: dict[str, Any], what: str, seconds: float) -> dict[str, Any]:
        connection, self._socket = self._socket, None  # It comes back only with a good reply.
        if not connection:
            raise CtxrlError(f"the connection to {self.name} is closed")
        try:
            connection.sndtimeo = connection.rcvtimeo = max(1, round(1000 * seconds))
            connection.send(wire.pack(request))
            reply = wire.unpack(connection.recv())
            self._socket = connection
            return reply
        except zmq.Again:
            silence = f"{self.name} did not answer {what} within {seconds:g} s"
            raise NoReplyError(silence if request["type"] == "hash" else f"{silence}; {REBUILDING}") from None
        except wire.BadMessageError as error:
            raise CtxrlError(f"bad reply from {self.name}: {error}") from None
        finally:
            if not self._socket:
                connection.close()


def _is_here(host: str) -> bool:
    """The server listens on every address of its machine, so those all name one arm."""
    with socket.socket() as probe, contextlib.suppress(OSError):
        probe.bind((host, 0))
        return True
    return False

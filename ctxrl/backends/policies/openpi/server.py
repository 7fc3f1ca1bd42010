"""The websocket server. Connections feed one queue, and the policy takes whatever waits there as a batch."""

import asyncio
import contextlib
import errno
import hmac
import logging
import socket
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus

from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response

from ctxrl.backends.policies.openpi import wire
from ctxrl.backends.policies.openpi.service import Answer, Query, Service
from ctxrl.core.errors import BusyError, CtxrlError, UsageError

log = logging.getLogger(__name__)

GATHERING_SECONDS = 0.002  # How long a batch waits for one more request.
MOST_CLIENTS = 512


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise BusyError(f"port {port} is in use; choose another with --port") from error
        raise UsageError(f"cannot listen on {host}:{port}: {error}") from error


class Server:
    def __init__(self, service: Service, largest_batch: int, largest_message: int) -> None:
        self._service, self._largest_batch, self._largest_message = service, largest_batch, largest_message
        self.key = wire.authorization()
        self._waiting: asyncio.Queue[tuple[Query, asyncio.Future[Answer]]] = asyncio.Queue()

    async def run(self, listener: socket.socket) -> None:
        """Until cancelled."""
        quiet = logging.Logger("websockets", logging.CRITICAL)  # It logs a traceback for every port probe.
        async with serve(
            self._converse,
            sock=listener,
            compression=None,
            max_size=self._largest_message,
            origins=[None],  # Otherwise any web page could reach a loopback server.
            ping_interval=None,
            close_timeout=1,
            process_request=self._admit,
            logger=quiet,
        ):
            await self._infer()

    def _admit(self, connection: ServerConnection, request: Request) -> Response | None:
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        offered = ",".join(request.headers.get_all("Authorization")).encode(errors="replace")
        if self.key and not hmac.compare_digest(offered, self.key.encode()):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "This server needs its key.\n")
        if len(connection.server.connections) >= MOST_CLIENTS:
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, "Too many clients.\n")
        return None

    async def _converse(self, connection: ServerConnection) -> None:
        """A client may send several requests before it reads; the replies keep their order."""
        owed: asyncio.Queue[asyncio.Future[Answer]] = asyncio.Queue(self._largest_batch)
        tasks = [asyncio.create_task(part(connection, owed)) for part in (self._reply, self._receive)]
        try:
            await connection.wait_closed()
        finally:
            for task in tasks:
                task.cancel()

    async def _receive(
        self, connection: ServerConnection, owed: asyncio.Queue[asyncio.Future[Answer]]
    ) -> None:
        with contextlib.suppress(ConnectionClosed):
            async for frame in connection:
                answer: asyncio.Future[Answer] = asyncio.Future()
                await owed.put(answer)
                try:
                    self._waiting.put_nowait((self._service.parse(wire.unpack(frame)), answer))
                except Exception as error:
                    answer.set_result(error)

    async def _reply(self, connection: ServerConnection, owed: asyncio.Queue[asyncio.Future[Answer]]) -> None:
        with contextlib.suppress(ConnectionClosed):
            await connection.send(wire.pack({"ctxrl": self._service.announcement.model_dump()}))
            while not isinstance(answer := await (await owed.get()), Exception):
                await connection.send(wire.pack(answer))
            reason = str(answer) if isinstance(answer, CtxrlError) else f"{type(answer).__name__}: {answer}"
            log.warning("refused a request: %s", reason)
            await connection.send(reason)  # A text frame is how openpi reports an error.
            await connection.close(CloseCode.INTERNAL_ERROR)

    async def _infer(self) -> None:
        loop = asyncio.get_running_loop()
        with ThreadPoolExecutor(1) as thread:  # Always the same thread, for CUDA graphs and compiled code.
            while True:
                batch = [await self._waiting.get()]
                with contextlib.suppress(TimeoutError):
                    while len(batch) < self._largest_batch:
                        async with asyncio.timeout(GATHERING_SECONDS):
                            batch.append(await self._waiting.get())
                answers = await loop.run_in_executor(
                    thread, self._service.answer, [query for query, _ in batch]
                )
                for (_, future), answer in zip(batch, answers, strict=True):
                    if not future.cancelled():
                        future.set_result(answer)

"""`openpi://HOST:PORT`: a policy that lives in a stock openpi server, or in `ctxrl serve`."""

import contextlib
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from pydantic import ConfigDict, Field
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.frames import CloseCode
from websockets.sync.client import ClientConnection, connect

from ctxrl.backends import openpi_keys
from ctxrl.backends.policies.openpi import wire
from ctxrl.backends.policies.specs import split_spec, validated
from ctxrl.backends.robots.widowx.config import Convention
from ctxrl.backends.sims.panda import ACTION_CONVENTION
from ctxrl.core.errors import BusyError, CtxrlError, UsageError
from ctxrl.core.files import write_json
from ctxrl.core.nets import flow
from ctxrl.core.protocols import Arrays, ObsMode, View, is_image
from ctxrl.core.settings import Settings

DEFAULT_PORT = 8000
OPENING_SECONDS = 10


class Options(Settings):
    replan: int | None = Field(default=None, ge=1, le=1000)
    timeout: float = Field(default=300, gt=0, le=3600)  # A JAX server compiles on its first request.
    retries: int = Field(default=3, ge=0, le=20)
    # What a stock server's policy was trained on, if not LIBERO.
    convention: Convention | None = None
    state_size: int = Field(default=openpi_keys.STATE_SIZE, ge=1, le=openpi_keys.STATE_SIZE)


class Announcement(Settings):
    """What `ctxrl serve` puts under `ctxrl` in its metadata. The defaults describe a stock LIBERO server."""

    model_config = ConfigDict(extra="ignore")

    identity: str | None = None
    obs: ObsMode = "pixels"
    image_size: int = Field(default=256, ge=16, le=1024)
    obs_keys: list[str] | None = None  # None asks for every key.
    action_convention: str | None = ACTION_CONVENTION
    instructions: list[str] = Field(default_factory=list)
    replan: int | None = Field(default=5, ge=1)  # None executes the whole reply.
    noise_shape: tuple[int, ...] | None = None


class Link:
    """A connection that is opened again, a bounded number of times, when it is lost."""

    def __init__(self, spec: str) -> None:
        self.spec = spec
        address, self.options = split_spec(spec, Options)
        try:
            parts = urlsplit(address)
            host, port = parts.hostname, parts.port or DEFAULT_PORT
        except ValueError:
            host = None
        if not host or "@" in address or parts.path.strip("/"):
            raise UsageError(f"name a server as openpi://HOST:PORT; its key goes in {wire.KEY_VARIABLE}")
        self.name = f"openpi://{f'[{host}]' if ':' in host else host}:{port}"
        self._connection: ClientConnection | None = None
        self._opened = contextlib.ExitStack()
        weakref.finalize(self, self._opened.close)
        self._first_heard: Announcement | None = None
        self.exchange([])
        assert self._first_heard
        self.announcement: Announcement = self._first_heard

    def exchange(self, requests: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """All are sent before any reply is read: a stock server answers in turn, and ours as a batch."""
        for attempt in range(self.options.retries + 1):
            time.sleep(min(2**attempt / 4, 10) if attempt else 0)
            try:
                self._connection = connection = self._connection or self._open()
                with contextlib.suppress(ConnectionClosed):  # The reason may be waiting to be read.
                    for request in requests:
                        connection.send(wire.pack(request))
                return [self._read(connection) for _ in requests]
            except (OSError, WebSocketException) as error:
                self._close()
                self._stop_if_lasting(error)
                reason = str(error) or type(error).__name__
            except BaseException:
                self._close()  # Replies that are still to come would answer the wrong requests.
                raise
        raise BusyError(f"no answer from {self.name} in {self.options.retries + 1} tries: {reason}")

    def _open(self) -> ClientConnection:
        key = wire.authorization()
        connection = self._opened.enter_context(
            connect(
                self.name.replace("openpi", "ws", 1),
                additional_headers={"Authorization": key} if key else None,
                compression=None,
                proxy=None,
                ping_interval=None,  # A stock server cannot answer pings while it computes.
                open_timeout=min(OPENING_SECONDS, self.options.timeout),
                close_timeout=1,
                max_queue=None,
            )
        )
        heard = validated(
            Announcement, self._read(connection).get("ctxrl", {}), f"{self.name} announces a bad"
        )
        if self._first_heard not in (None, heard):
            raise CtxrlError(f"{self.name} came back with another policy")
        self._first_heard = heard
        return connection

    def _read(self, connection: ClientConnection) -> dict[str, Any]:
        frame = connection.recv(self.options.timeout)
        if isinstance(frame, str):  # A traceback, whose last line is the cause.
            raise CtxrlError(f"{self.name} failed: {frame.strip().rpartition(chr(10))[2][:500]}")
        return wire.unpack(frame)

    def _stop_if_lasting(self, error: Exception) -> None:
        if isinstance(error, InvalidStatus) and error.response.status_code in (401, 403):
            raise UsageError(f"{self.name} refuses the key; set {wire.KEY_VARIABLE} to the server's")
        if isinstance(error, InvalidStatus) and error.response.status_code in (200, 400, 404, 405):
            raise UsageError(
                f"{self.name} answers HTTP {error.response.status_code}, so it is no openpi server"
            )
        if (
            isinstance(error, ConnectionClosed)
            and error.rcvd
            and error.rcvd.code == CloseCode.MESSAGE_TOO_BIG
        ):
            raise UsageError(f"a request is over the size limit of {self.name}: {error.rcvd.reason}")

    def _close(self) -> None:
        self._connection = None
        self._opened.close()


class RemotePolicy:
    """Takes no noise: a stock server would ignore it without a word."""

    batch_size: int | None = None

    def __init__(self, link: Link) -> None:
        self._link, self._server = link, link.announcement
        self.identity = self._server.identity or link.name
        self.view = View(self._server.obs, self._server.image_size)
        self.action_convention = link.options.convention or self._server.action_convention
        if self._server.identity and link.options.model_fields_set & {"convention", "state_size"}:
            raise UsageError(
                f"{link.name} announces what its policy takes; leave out convention and state_size"
            )
        self.instructions: Sequence[str] = self._server.instructions

    def act(self, obs: Arrays, prompts: Sequence[str], rngs: Sequence[np.random.Generator]) -> Arrays:
        seeds = [{"seed": int(rng.integers(2**63))} if self._server.identity else {} for rng in rngs]
        return {"actions": self._ask(obs, prompts, seeds)}

    def save(self, directory: Path) -> None:
        description = {"family": "openpi", "spec": self._link.spec, "identity": self._server.identity}
        write_json(directory / "policy.json", description)

    def _ask(self, obs: Arrays, prompts: Sequence[str], extras: Sequence[dict[str, Any]]) -> np.ndarray:
        if self._server.identity:
            wanted = self._server.obs_keys or [
                key for key in obs if self.view.obs == "pixels" or not is_image(key)
            ]
            obs = {key: obs[key] for key in wanted if key in obs}
        else:
            is_libero = self.action_convention == ACTION_CONVENTION
            obs = openpi_keys.to_openpi(obs, is_libero, self._link.options.state_size)
        requests = [
            {key: values[row] for key, values in obs.items()} | {"prompt": prompt} | extras[row]
            for row, prompt in enumerate(prompts)
        ]
        return np.stack([self._executed(reply.get("actions")) for reply in self._link.exchange(requests)])

    def _executed(self, actions: object) -> np.ndarray:
        name, replan = self._link.name, self._link.options.replan or self._server.replan
        if (
            not isinstance(actions, np.ndarray)
            or actions.ndim != 2
            or actions.dtype.kind != "f"
            or not actions.size
        ):
            raise CtxrlError(f"{name} did not answer with actions [steps, size]")
        if self.action_convention == ACTION_CONVENTION and actions.shape[1] != openpi_keys.ACTION_SIZE:
            raise UsageError(
                f"{name} gives actions of size {actions.shape[1]}, so it serves no LIBERO policy"
            )
        if replan and len(actions) < replan:
            raise UsageError(
                f"{name} gives only {len(actions)} actions at a time; add ?replan={len(actions)}"
            )
        return actions[:replan]


class RemoteNoisePolicy(RemotePolicy):
    """Draws the noise here, so that episodes are those of the same policy run locally."""

    def __init__(self, link: Link, noise_shape: tuple[int, ...]) -> None:
        super().__init__(link)
        self.noise_shape = noise_shape

    def act(self, obs: Arrays, prompts: Sequence[str], rngs: Sequence[np.random.Generator]) -> Arrays:
        noise = flow.draw_noise(rngs, self.noise_shape)
        return {"actions": self.decode(obs, prompts, noise), "noise": noise}

    def decode(self, obs: Arrays, prompts: Sequence[str], noise: np.ndarray) -> np.ndarray:
        return self._ask(obs, prompts, [{"noise": row} for row in noise])


def connect_policy(spec: str, identity: str | None = None) -> RemotePolicy:
    """`identity` is that of the policy which a saved learner was trained on."""
    link = Link(spec)
    noise_shape = link.announcement.noise_shape
    policy = RemoteNoisePolicy(link, noise_shape) if noise_shape else RemotePolicy(link)
    if identity not in (None, policy.identity):
        raise UsageError(f"{link.name} serves {policy.identity}, but this policy was trained on {identity}")
    return policy

"""The way to a user's policy: in a process of its own, or in this one for an object that was passed."""

import contextlib
import copy
import os
import socket
import tempfile
import weakref
from abc import ABC, abstractmethod
from multiprocessing.connection import Connection
from typing import Any

from ctxrl.backends import gpus
from ctxrl.backends.children import tethered
from ctxrl.backends.policies.python.guest import main as guest
from ctxrl.core.errors import UsageError

STANDARD_ERROR = 2


class MissingKeyError(UsageError):
    def __init__(self, message: str, key: str) -> None:
        super().__init__(message)
        self.key = key


class Link(ABC):
    """`name` is what messages call the policy."""

    def __init__(self, name: str) -> None:
        self.name, self._held = name, contextlib.ExitStack()
        weakref.finalize(self, self._held.close)
        self.shared_memory = self._held.enter_context(tempfile.TemporaryFile()).fileno()  # noqa: SIM115

    def call(self, method: str, **arguments: Any) -> Any:
        reply = self._exchange(method, arguments)
        if "fault" not in reply:
            return reply["result"]
        message = f"{self.name}: {' '.join(reply['fault'].split())[:500]}"
        raise MissingKeyError(message, reply["key"]) if reply.get("key") else UsageError(message)

    @abstractmethod
    def _exchange(self, method: str, arguments: dict[str, Any]) -> dict[str, Any]: ...


class ObjectLink(Link):
    def __init__(self, name: str, policy: Any) -> None:
        super().__init__(name)
        # The caller's object is never trained or left in the middle of an episode.
        changes = hasattr(policy, "reset") or hasattr(policy, "cloning_loss")
        self._guest = guest.Guest(
            policy if isinstance(policy, type) else lambda: copy.deepcopy(policy) if changes else policy
        )

    def _exchange(self, method: str, arguments: dict[str, Any]) -> dict[str, Any]:
        return self._guest.answer(method, copy.deepcopy(arguments))  # It may write into what it is given.


class ProcessLink(Link):
    def __init__(self, name: str, interpreter: str, device: str) -> None:
        super().__init__(name)
        if not os.access(interpreter, os.X_OK) or os.path.isdir(interpreter):  # noqa: PTH112
            raise UsageError(f"{name}: there is no interpreter at {interpreter}")
        near, far = socket.socketpair()
        self._interpreter, self._connection = interpreter, self._held.enter_context(Connection(near.detach()))
        with far:
            command, passed = (
                [interpreter, guest.__file__, str(far.fileno())],
                [far.fileno(), self.shared_memory],
            )
            self._process = self._held.enter_context(
                tethered(command, pass_fds=passed, stdout=STANDARD_ERROR, env=os.environ | _card(device))
            )

    def _exchange(self, method: str, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            guest.send(self._connection, (method, arguments))
            return guest.receive(self._connection)
        except (EOFError, ConnectionError):
            return {
                "fault": f"its process, under {self._interpreter}, ended with status {self._process.wait()}"
            }


def _card(device: str) -> dict[str, str]:
    """The policy sees only the card that `--device` leads to."""
    if gpus.parse(device).name == "cpu":
        return {"CUDA_VISIBLE_DEVICES": ""}
    card = gpus.claim(device, 0)
    return {} if card is None else {"CUDA_VISIBLE_DEVICES": gpus.visible()[card]}

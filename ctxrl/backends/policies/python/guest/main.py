"""Calls a user's policy on ctxrl's behalf. As a program, it answers over a socket."""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
import importlib.util
import json
import mmap
import random
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Callable, Iterator

import numpy as np

TRAITS = ("obs", "image_size", "obs_keys", "action_convention", "instructions", "noise_shape")
CLONING_TRAITS = ("horizon", "history", "cloning_batch", "cloning_rate")
STORED = -1  # The player of an episode that is only being gone over again.


class Fault(Exception):
    """The policy broke its contract."""


def send(connection: Connection, message: Any) -> None:
    """As JSON and raw arrays, since a pickle would tie both sides to one NumPy."""
    arrays: list[np.ndarray] = []

    def set_aside(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        arrays.append(np.asarray(value))
        return {"__array__": [arrays[-1].dtype.str, arrays[-1].shape]}

    connection.send_bytes(json.dumps(message, default=set_aside).encode())
    for array in arrays:
        connection.send_bytes(array.tobytes())


def receive(connection: Connection) -> Any:
    def restore(item: dict[str, Any]) -> Any:
        if "__array__" not in item:
            return item
        dtype, shape = item["__array__"]
        return np.frombuffer(bytearray(connection.recv_bytes()), dtype).reshape(shape)

    return json.loads(connection.recv_bytes(), object_hook=restore)


class Guest:
    """A policy that has `reset` is made once for each player, so that episodes never share its memory."""

    def __init__(self, factory: Callable[[], Any] | None = None) -> None:
        self._factory, self._file = factory, ""
        self._players: dict[int, Any] = {}
        self._shared: np.ndarray | None = None  # The weights that ctxrl trains, and their gradients.

    def answer(self, method: str, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            return {"result": getattr(self, method)(**arguments)}
        except Fault as fault:
            return {"fault": str(fault)}
        except (Exception, SystemExit) as error:
            lines = [
                each.lineno
                for each in traceback.extract_tb(error.__traceback__)
                if each.filename == self._file
            ]
            return {
                "fault": f"{type(error).__name__}: {error}" + (f" (line {lines[-1]})" if lines else ""),
                "key": str(error.args[0]) if isinstance(error, KeyError) and error.args else None,
            }

    def locate(self, module: str, folder: str | None) -> str:
        """A module's file, found without running any of it."""
        sys.path[:0] = [folder] if folder else []
        first, *rest = module.split(".")
        found = importlib.util.find_spec(first)
        for name in rest:
            found = found and importlib.machinery.PathFinder.find_spec(
                name, found.submodule_search_locations or []
            )
        if not (found and found.origin):
            raise Fault(f"{sys.executable} finds no module {module}")
        return found.origin

    def load(self, file: str, module: str | None, name: str, arguments: list[Any]) -> None:
        self._file = file
        if module:
            loaded = importlib.import_module(module)
        else:
            sys.path.insert(0, str(Path(file).parent))
            spec: Any = importlib.util.spec_from_file_location("users_policy", file)
            loaded = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(loaded)
        if not callable(getattr(loaded, name, None)):
            raise Fault(f"it defines no class or function {name}")
        self._factory = functools.partial(getattr(loaded, name), *arguments)

    def describe(self) -> dict[str, Any]:
        policy = self._player(0)
        if not hasattr(policy, "infer"):
            raise Fault(f"{type(policy).__name__} has no method infer(obs)")
        clones = hasattr(policy, "cloning_loss")
        for name in ("parameters", "horizon") if clones else ():
            if not hasattr(policy, name):
                raise Fault(f"it has cloning_loss, but no {name}")
        names = TRAITS + CLONING_TRAITS * clones
        stated = {name: getattr(policy, name) for name in names if getattr(policy, name, None) is not None}
        return {**stated, "has_memory": hasattr(policy, "reset")}

    def infer(
        self, obs: dict[str, Any], prompts: list[str], seeds: list[int], noise: Any, turns: Any
    ) -> np.ndarray:
        """`turns` holds each row's player, and how many decisions its episode has had."""
        first = self._player(0)
        if hasattr(first, "infer_batch") and not hasattr(first, "reset"):
            _seed(seeds[0])
            given = {} if noise is None else {"noise": noise}
            actions = _actions(first.infer_batch({**obs, "prompt": prompts}, **given), "[batch, steps, size]")
            if len(actions) != len(prompts):
                raise Fault(
                    f"infer_batch gave {len(actions)} rows of actions for {len(prompts)} observations"
                )
            return actions
        chunks = []
        for row, prompt in enumerate(prompts):
            player, decisions = (STORED, row) if turns is None else turns[row]
            policy = self._player(int(player)) if hasattr(first, "reset") else first
            _seed(seeds[row])
            if hasattr(policy, "reset") and not decisions:
                policy.reset()
            seen = {**{key: values[row] for key, values in obs.items()}, "prompt": prompt}
            given = {} if noise is None else {"noise": noise[row]}
            chunks.append(_actions(policy.infer(seen, **given), "[steps, size]"))
        if len({chunk.shape for chunk in chunks}) > 1:
            raise Fault("infer must give the same number of actions every time")
        return np.stack(chunks)

    def share_weights(self, descriptor: int) -> int:
        """Lay the weights out in that file, with room for their gradients. Returns their number."""
        count = sum(weight.numel() for weight, _ in self._weights(self._player(0)))
        if not count:
            raise Fault("parameters() holds nothing that requires a gradient")
        with open(descriptor, "r+b", closefd=False) as file:
            file.truncate(8 * count)
        self._shared = np.frombuffer(mmap.mmap(descriptor, 0), np.float32).reshape(2, count)
        for weight, (value, _) in self._weights(self._player(0)):
            value.copy_(weight.detach())
        return count

    def take_weights(self) -> None:
        distinct = {
            id(weight): (weight, shared)
            for each in self._players.values()
            for weight, shared in self._weights(each)
        }
        for weight, (value, _) in distinct.values():
            weight.detach().copy_(value)

    def cloning_loss(self, obs: dict[str, Any], prompts: list[str], actions: np.ndarray, seed: int) -> float:
        """It leaves the gradients beside the shared weights."""
        policy = self._player(0)
        _seed(seed)
        loss = policy.cloning_loss({**obs, "prompt": prompts}, actions)
        loss.backward()
        for weight, (_, gradient) in self._weights(policy):
            gradient.zero_() if weight.grad is None else gradient.copy_(weight.grad)
            weight.grad = None
        return float(loss.detach())

    def export(self, folder: str) -> None:
        self._player(0).save_pretrained(folder)

    def _player(self, number: int) -> Any:
        if number not in self._players:
            assert self._factory
            _seed(0)  # Any weights that it draws must be the same each time.
            self._players[number] = self._factory()
            if self._shared is not None:
                self.take_weights()
        return self._players[number]

    def _weights(self, policy: Any) -> Iterator[tuple[Any, Any]]:
        """Each trainable tensor, with its shared value and gradient once there are any."""
        import torch

        start = 0
        for weight in (each for each in policy.parameters() if each.requires_grad):
            end = start + weight.numel()
            shared = None if self._shared is None else torch.from_numpy(self._shared[:, start:end])
            yield weight, shared if shared is None else shared.view(2, *weight.shape)
            start = end


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)


def _actions(reply: Any, shape: str) -> np.ndarray:
    if not (isinstance(reply, dict) and "actions" in reply):
        raise Fault(f'infer must return {{"actions": {shape}}}, but returned {reply!r:.60}')
    given = reply["actions"]
    actions = np.array(given.detach().cpu().float().numpy() if hasattr(given, "detach") else given, float)
    if actions.ndim != shape.count(",") + 1 or not actions.size:
        raise Fault(f"the actions must have the shape {shape}, not {list(actions.shape)}")
    if not np.isfinite(actions).all():
        raise Fault("the actions are not finite")
    return actions


if __name__ == "__main__":
    del sys.path[0]  # This folder, whose modules would hide the user's.
    parent, guest = Connection(int(sys.argv[1])), Guest()
    while True:
        send(parent, guest.answer(*receive(parent)))

"""The `random` policy."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ctxrl.core.files import write_json
from ctxrl.core.protocols import Arrays, View

CHUNK = 5


class RandomPolicy:
    identity = "random"
    view = View("state")
    action_convention: str | None = None
    instructions: Sequence[str] = ()
    batch_size: int | None = None

    def __init__(self, action_size: int) -> None:
        self._action_size = action_size

    def act(self, obs: Arrays, prompts: Sequence[str], rngs: Sequence[np.random.Generator]) -> Arrays:
        return {"actions": np.stack([rng.uniform(-1, 1, (CHUNK, self._action_size)) for rng in rngs])}

    def save(self, directory: Path) -> None:
        write_json(directory / "policy.json", {"family": "random", "action_size": self._action_size})

"""A policy to act with and a store to read, for a user's own code."""

from pathlib import Path
from typing import cast

import numpy as np

from ctxrl.backends.policies import load_policy
from ctxrl.backends.sims.revisit import with_frames
from ctxrl.backends.workers.local import LocalWorkers
from ctxrl.core.episode import Episode
from ctxrl.core.protocols import TURN, Arrays, Policy, check_prompt, has_memory
from ctxrl.datasets.artifact import Artifact
from ctxrl.datasets.lineage import open_store
from ctxrl.pipeline.options import RunOptions


class LoadedPolicy:
    def __init__(self, spec: str, options: RunOptions) -> None:
        self.batched = cast(
            Policy, load_policy(spec, [], options.device)
        )  # Without a task, `scripted` is refused.
        self._rng, self._decisions = np.random.default_rng(options.seed), 0

    def reset(self) -> None:
        """Begin a new episode, which matters to a policy with memory."""
        self._decisions = 0

    def act(self, obs: Arrays, prompt: str) -> np.ndarray:
        """One observation to the actions [steps, size] that should be executed before the next."""
        check_prompt(self.batched, prompt)
        batch = {key: np.asarray(values)[None] for key, values in obs.items()}
        batch |= {TURN: np.array([[0, self._decisions]])} if has_memory(self.batched) else {}
        self._decisions += 1
        return self.batched.act(batch, [prompt], [self._rng])["actions"][0]


class OpenStore:
    """A sequence of episodes, each read from disk when it is asked for."""

    def __init__(self, path: Path) -> None:
        self._store = open_store(Artifact.open(path))
        self.summaries = self._store.summaries()

    def __len__(self) -> int:
        return len(self.summaries)

    def __getitem__(self, number: int) -> Episode:
        with LocalWorkers(1) as renderer:  # It starts only for frames that were not kept.
            return with_frames(self._store.read(self.summaries[number], images=True), renderer)

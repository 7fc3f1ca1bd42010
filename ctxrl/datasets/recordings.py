"""What `store import` needs of a file or a folder of episodes."""

from pathlib import Path
from typing import Protocol

import numpy as np

from ctxrl.core.episode import Episode, Outcome, Summary
from ctxrl.core.protocols import Arrays
from ctxrl.datasets.dialects import Header

LARGEST_EPISODE = 8 * 2**30  # Bytes, uncompressed. An episode is held in memory.


class Recording(Protocol):
    """Opening one checks its whole layout, so that a bad one is refused before anything is written."""

    path: Path
    digest: str
    header: Header
    action_size: int
    summaries: dict[str, Summary]  # By each episode's name there.
    left_out: set[str]  # Observations that are neither vectors nor colour frames.

    def read(self, name: str, summary: Summary) -> Episode: ...


def imported_summary(
    task: str, index: int, prompt: str, outcome: Outcome, steps: int, convention: str
) -> Summary:
    return Summary(
        task=task,
        index=index,
        prompt=prompt,
        original_prompt=prompt,
        outcome=outcome,
        steps=steps,
        seed=0,
        policy="imported",
        action_convention=convention,
        evaluation=False,
        official_start=None,
        labelled_by="" if outcome == "unknown" else "file",
    )


def stateless_episode(summary: Summary, actions: np.ndarray, obs: Arrays) -> Episode:
    """One that was observed at every step, and holds nothing that a simulator could load."""
    return Episode(summary, np.empty(0), actions, np.empty((len(actions), 0)), np.arange(len(actions)), obs)

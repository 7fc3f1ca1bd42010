"""What a learner or a reward is made from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from ctxrl.core.episode import Episode, Summary
from ctxrl.core.nets.saved import Saved
from ctxrl.core.protocols import Encoder, Policy, ProgressJudge, Supervisor, Task, View


@dataclass(frozen=True)
class PriorData:
    """What earlier stages have paid for already."""

    episodes: Sequence[Episode] = ()  # Of the tasks being learned, under any prompt.
    rehearsal: Sequence[Episode] = ()  # What the policy must not forget.
    discriminator: Saved | None = None
    pools: Mapping[str, Sequence[str]] = field(default_factory=dict)  # By task, best first.
    steps: int = 0  # Of all their episodes of these tasks.
    rehearsed_tasks: Sequence[Task] = ()  # Those whose successes could be replayed.

    def worth_cloning(self, summary: Summary) -> bool:
        """Successes are, unless the user has struck their prompt from the pool."""
        wanted = [summary.original_prompt, *self.pools.get(summary.task, [summary.prompt])]
        return summary.success and summary.prompt in wanted


@dataclass(frozen=True)
class Context[Settings]:
    settings: Settings
    base: Policy
    tasks: Sequence[Task]
    view: View
    device: torch.device
    prior: PriorData = field(default_factory=PriorData)
    encoder: Encoder | None = None
    judge: ProgressJudge | None = None
    proposer: Supervisor | None = None
    # The loop fills these in after the first round.
    episodes: Sequence[Episode] = ()  # The prior ones and that round's. They give the normalisation.
    steps: int = 0  # The run's budget.
    frames_at: Callable[[Episode, np.ndarray], np.ndarray] | None = (
        None  # Of some of an episode's observations.
    )

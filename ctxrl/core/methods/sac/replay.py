"""Decisions to learn from again. A state is held once, and a reward never: it is worked out when drawn."""

import numpy as np
import torch

from ctxrl.core.episode import Episode
from ctxrl.core.finetune.reward import Reward
from ctxrl.core.methods.sac.updates import Transitions
from ctxrl.core.utils.rows import Rows


class Replay:
    def __init__(self, reward: Reward) -> None:
        self._reward = reward
        self.decisions = Rows()  # In order, so that the next row holds the next state.
        self._reward_rows = Rows()

    def add(
        self, episode: Episode, rows: np.ndarray, reward_rows: torch.Tensor, **columns: torch.Tensor
    ) -> torch.Tensor:
        """`rows` are the observations at which decisions began. Returns the numbers of those to draw."""
        numbers = len(self.decisions) + torch.arange(len(rows))
        self.decisions.extend(
            first=torch.from_numpy(rows) + len(self._reward_rows),
            count=torch.from_numpy(np.diff(rows, append=len(reward_rows))),
            next=(numbers + 1).clamp(max=numbers[-1]),
            **columns,
        )
        self._reward_rows.extend(rows=reward_rows)
        # The last decision of a failure has no next observation to bootstrap from.
        return numbers if episode.summary.success else numbers[:-1]

    def transitions(self, numbers: torch.Tensor) -> Transitions:
        """The reward is −1 until the decision that succeeds, plus the bonus."""
        held, following = self.decisions, self.decisions["next"][numbers]
        continues = (following != numbers).float()
        reward = self.bonus(numbers) - continues
        return Transitions(
            held["state"][numbers], held["action"][numbers], reward, held["state"][following], continues
        )

    def bonus(self, numbers: torch.Tensor) -> torch.Tensor:
        """The mean over the observations that each decision spans, so that it answers for where it led."""
        first, count = self.decisions["first"][numbers], self.decisions["count"][numbers]
        owner = torch.repeat_interleave(count)
        rows = torch.arange(len(owner)) + (first - count.cumsum(0) + count)[owner]
        each = self._reward.bonus(self._reward_rows["rows"][rows])
        return torch.zeros(len(numbers)).index_add(0, owner, each) / count

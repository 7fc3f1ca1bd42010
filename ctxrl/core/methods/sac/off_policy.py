"""What residual RL, DSRL and RLPD share: SAC on a replay of decisions. They differ in what an action is."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch

from ctxrl.core.episode import Episode
from ctxrl.core.finetune.context import Context
from ctxrl.core.finetune.learner import Learner
from ctxrl.core.finetune.reward import Reward
from ctxrl.core.methods.sac.replay import Replay
from ctxrl.core.methods.sac.settings import SacSettings
from ctxrl.core.methods.sac.updates import Adapter, Sac, Transitions
from ctxrl.core.nets.compiling import worth_compiling
from ctxrl.core.protocols import Policy
from ctxrl.core.utils.rows import Rows
from ctxrl.core.utils.threads import coarse_products, one_thread

BATCH = 256
CRITIC_UPDATES_PER_ACTOR_UPDATE = 2
UPDATES_DRAWN_AT_ONCE = 256

Decisions = tuple[np.ndarray, dict[str, torch.Tensor]]  # Observation rows, and replay's columns for them.


class OffPolicy[Settings: SacSettings](Learner[Settings]):
    defaults: ClassVar[dict[str, float]]  # For the settings that were left to the learner.

    def __init__(self, context: Context[Settings], reward: Reward, adapter: Adapter) -> None:
        super().__init__(context, reward)
        self.adapter, given = adapter, self.settings.model_dump(include={*self.defaults}, exclude_none=True)
        settings = self.settings.model_copy(update=self.defaults | given)
        self._state_noise = settings.state_noise or 0
        updates = settings.updates_per_decision * context.steps / self.steps_per_decision()
        self.compiled = settings.compile == "always" or (
            settings.compile == "auto" and worth_compiling(updates, context.device)
        )
        self.sac = Sac(adapter.actor, adapter.state_size, settings, context.device, self.compiled)
        self.empty_replay()
        self.optimizers |= self.sac.optimizers
        self.statistics |= adapter.named_buffers(adapter.family)
        self.statistics |= self.sac.q.targets.named_parameters("targets")

    def empty_replay(self) -> None:
        self.replay, self._pending_decisions = Replay(self.reward), 0
        self._drawable: dict[bool, Rows] = {False: Rows(), True: Rows()}

    @abstractmethod
    def adapted(self, exploring: bool) -> Policy: ...

    @abstractmethod
    def decisions(self, episode: Episode, own: bool) -> Decisions | None:
        """An episode in this learner's terms, with `state` and `action`, if it can be put in them."""

    def is_demonstration(self, episode: Episode, own: bool) -> bool:
        """Demonstrations make up half of every batch."""
        return False

    def steps_per_decision(self) -> float:
        last = self.context.episodes[-1]
        return last.summary.steps / len(last.decisions["steps"])

    def policy(self, exploring: bool) -> Policy:
        self.adapter.actor.load_state_dict(self.sac.actor.state_dict())
        return self.adapted(exploring)

    def remember(self, episode: Episode, own: bool, pending: bool = True) -> None:
        reward_rows = self.reward.add_episode(episode, own)
        if found := self.decisions(episode, own):
            rows, columns = found
            numbers = self.replay.add(episode, rows, reward_rows, **columns)
            self._drawable[self.is_demonstration(episode, own)].extend(number=numbers)
            self._pending_decisions += pending * len(rows)

    @one_thread()
    @coarse_products()
    def learn(self, generator: torch.Generator) -> dict[str, Any]:
        updates = round(self.settings.updates_per_decision * self._pending_decisions)
        self._pending_decisions = 0
        if not updates or not any(self._drawable.values()):
            return {}
        for done in range(0, updates, UPDATES_DRAWN_AT_ONCE):
            self.train(min(UPDATES_DRAWN_AT_ONCE, updates - done), generator)
        sampled = self.transitions(self.draw(BATCH, generator))
        with torch.no_grad():
            value = self.sac.q.critics(sampled.state, self.sac.sample(sampled.state, generator)).mean()
        return {"sac_updates": updates, "value": value.item(), "reward": sampled.reward.mean().item()}

    def train(self, updates: int, generator: torch.Generator) -> None:
        for update, batch in enumerate(self._batches(updates, generator)):
            self.sac.update_critics(batch, generator)
            if update % CRITIC_UPDATES_PER_ACTOR_UPDATE == 0:
                self.sac.update_actor(batch.state, generator)

    def draw(self, size: int, generator: torch.Generator, batches: tuple[int, ...] = ()) -> torch.Tensor:
        """The numbers of decisions, [*batches, size]."""
        sources = [rows for rows in self._drawable.values() if rows]
        shape = (*batches, size // len(sources))
        return torch.cat(
            [rows["number"][torch.randint(len(rows), shape, generator=generator)] for rows in sources], -1
        )

    def transitions(self, numbers: torch.Tensor) -> Transitions:
        found = self.replay.transitions(numbers)
        if self.settings.extraction == "discriminator":
            # The next bonus alone, on a return's scale, so that restraint and entropy weigh as usual.
            bonus = (found.reward + found.continues) / (1 - self.settings.discount)
            found = found._replace(reward=bonus, continues=0 * found.continues)
        return Transitions(*(column.to(self.context.device) for column in found))

    def blurred(self, states: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        """Exact states name their episode, so a critic would credit the layout and not the action."""
        noise = torch.randn(states.shape, generator=generator).to(states.device)
        return states + self._state_noise * noise

    def _batches(self, updates: int, generator: torch.Generator) -> Iterator[Transitions]:
        # The reward does not change during these updates, so each decision drawn is scored once.
        numbers, batches = self.draw(BATCH, generator, (updates,)).unique(return_inverse=True)
        drawn = self.transitions(numbers)
        for rows in batches.to(self.context.device):
            batch = Transitions(*(column[rows] for column in drawn))
            yield batch._replace(state=self.blurred(batch.state, generator))


def rows_every(episode: Episode, steps: int) -> np.ndarray:
    """The observations at which a policy that decides every `steps` would have."""
    seen = episode.obs_steps
    return np.unique(np.searchsorted(seen, np.arange(0, seen[-1] + 1, steps)))

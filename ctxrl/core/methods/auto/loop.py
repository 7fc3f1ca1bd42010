"""`auto`'s rounds: clone the successes as they grow, and hand on only what the episodes show to be better."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from ctxrl.core.episode import Episode, Summary
from ctxrl.core.finetune.loop import CLONED, Finetuning
from ctxrl.core.finetune.rounds import Point
from ctxrl.core.methods.auto.self_imitation import SelfImitation
from ctxrl.core.methods.auto.versions import Versions
from ctxrl.core.methods.sac.dsrl import Dsrl
from ctxrl.core.methods.sac.residual import ResidualSac
from ctxrl.core.methods.sac.steering import noise_response
from ctxrl.core.protocols import NoisePolicy, Policy

log = logging.getLogger(__name__)

OPENING_EPISODES_BEFORE_CLONING = 3  # The base is about to be replaced, and can be played again if in doubt.
# Shares of the budget: the most for the first round, and where it stops cloning to test what it has.
OPENING, CLOSING = 0.25, 0.75
STEERABLE_RESPONSE = 0.1


def choose_learner(policy: Policy, opening: Sequence[Episode], seed: int) -> str:
    """Steering stays among the motions that the policy knows, but only if noise changes them."""
    if not isinstance(policy, NoisePolicy):
        log.info("choosing residual: this policy takes no starting noise")
        return "residual"
    response = noise_response(policy, opening, np.random.default_rng(seed))
    choice = "dsrl" if response >= STEERABLE_RESPONSE else "residual"
    log.info(
        "choosing %s: noise moves this policy's actions by %.0f%% of their spread, and steering needs %.0f%%",
        *(choice, 100 * response, 100 * STEERABLE_RESPONSE),
    )
    return choice


class AutoFinetuning(Finetuning):
    def run(self) -> tuple[Policy, dict[str, Any]]:
        self._imitation = SelfImitation(
            self.trained, self.prior, self.tasks, self.context.settings, self.seed, self.directory, self.read
        )
        if not self.settings.steps and self._imitation.is_waiting():
            self._imitation.clone([], self.trained)
        return super().run()

    def opening_size(self) -> int:
        longest = max(task.within(self.settings.time_limit).max_steps for task in self.tasks)
        size = min(super().opening_size(), int(OPENING * self.settings.steps / longest))
        return min(size, OPENING_EPISODES_BEFORE_CLONING) if self._imitation.is_waiting() else size

    def set_up(self, opening: Sequence[Episode], saved: Sequence[Point]) -> dict[str, torch.Tensor]:
        if not saved and self._may_clone():
            self._clone(self.trained)
        self.learner_name = saved[0]["learner"] if saved else choose_learner(self.trained, opening, self.seed)
        self.learner_type = Dsrl if self.learner_name == "dsrl" else ResidualSac
        statistics = super().set_up(opening, saved)
        self._versions = Versions(self.learner, self._imitation)
        return statistics | self._versions.tensors

    def play_round(self) -> list[Summary]:
        rounds = self.rounds
        doubted = self.evidence.in_doubt() if self._is_closing() else []
        if doubted and CLONED not in rounds.curve[-1]:
            with self._imitation.undone():
                summaries = rounds.play(self.base, self.settings.round_episodes, None, doubted)
            self.weigh(summaries)
        else:
            summaries = super().play_round()
            self._versions.keep("latest")
            if self.evidence.peak is self.evidence.latest:
                self._versions.keep("peak")
        if self._may_clone():
            self._clone(self.learner.policy(exploring=False))
            self.learner.base_changed()
        return summaries

    def learn(self, episodes: Iterable[Episode], own: bool) -> None:
        super().learn(episodes, own)
        self._imitation.tidy(keep=self._versions.clonings())

    def restore_weights(self) -> None:
        for point in [point for point in self.rounds.curve if CLONED in point][-1:]:
            self._imitation.clone(self.rounds.played[: point["played"]], self.learner.policy(exploring=False))
            self.learner.base_changed()
        super().restore_weights()

    def finish(self) -> tuple[Policy, dict[str, Any]]:
        (policy, results), evidence = super().finish(), self.evidence
        if evidence.latest:
            self._versions.restore("peak" if evidence.has_declined() else "latest")
        return policy, results | {"change": evidence.change(evidence.best(), evidence.improved())}

    def results(self) -> dict[str, Any]:
        return super().results() | {CLONED: self._imitation.cloned}

    def _is_closing(self) -> bool:
        """Also before the closing share, if another round like the last would use up the budget."""
        rounds = self.rounds
        last_round = rounds.spent - rounds.curve[-2]["env_steps"] if len(rounds.curve) > 1 else 0
        return rounds.share_used() >= CLOSING or rounds.spent + last_round >= self.settings.steps

    def _may_clone(self) -> bool:
        """Only while enough of the budget is left to test the result."""
        is_due = self.rounds.share_used() < CLOSING and self._imitation.is_due(self.rounds.played)
        return not self.rounds.is_over() and (self._imitation.is_waiting() or is_due)

    def _clone(self, policy: Policy) -> None:
        self._imitation.clone(self.rounds.played, policy)
        self.rounds.curve[-1][CLONED] = self._imitation.cloned

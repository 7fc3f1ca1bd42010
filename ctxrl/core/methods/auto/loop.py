"""`auto`'s rounds: clone the successes as they grow, and hand on only what the episodes show to be better."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from ctxrl.core.episode import REPLAY, Episode, Summary
from ctxrl.core.finetune.evidence import belief
from ctxrl.core.finetune.loop import CLONED, DRAWN, Finetuning
from ctxrl.core.finetune.rounds import LOOKED_BY, Point, is_learners
from ctxrl.core.methods.auto.budget import TRIES, FirstSuccesses, shared_out
from ctxrl.core.methods.auto.replay import Replayer
from ctxrl.core.methods.auto.self_imitation import SelfImitation
from ctxrl.core.methods.auto.successes import Successes
from ctxrl.core.methods.auto.versions import Versions
from ctxrl.core.methods.sac.dsrl import Dsrl
from ctxrl.core.methods.sac.residual import ResidualSac
from ctxrl.core.methods.sac.steering import noise_response
from ctxrl.core.protocols import NoisePolicy, Policy, Task

log = logging.getLogger(__name__)

OPENING_EPISODES_BEFORE_CLONING = 3  # The base is about to be replaced, and can be played again if in doubt.
# Shares of the budget: the most for the first round, where cloning stops waiting for replays, and where it
# gives way to testing.
OPENING, REPLAYING, CLOSING = 0.25, 0.4, 0.75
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
        settings, successes = self.context.settings, Successes(self.prior, self.tasks, self.read)
        limited = [task.within(settings.time_limit) for task in self.tasks]  # As the workers hold them.
        self._imitation = imitation = SelfImitation(
            self.trained, successes, limited, settings, self.seed, self.directory, self.rollouts
        )
        helped = self.rounds.notes_other_goals = imitation.active and not settings.rollouts_only
        # A real arm is never sent words that its operator has not seen.
        searches = imitation.active and settings.search and not self.rollouts.real_time
        proposer = self.context.proposer if searches else None
        self._first_successes = FirstSuccesses(self.tasks, self.prior, successes, proposer, helped)
        if not settings.steps and imitation.is_waiting():
            imitation.clone([], self.trained)
        return super().run()

    def opening_size(self) -> int:
        longest = max(task.within(self.settings.time_limit).max_steps for task in self.tasks)
        size = min(super().opening_size(), int(OPENING * self.settings.steps / longest))
        soon = self._imitation.is_waiting() or self._first_successes.next_round([])[0]
        return min(size, OPENING_EPISODES_BEFORE_CLONING) if soon else size

    def set_up(self, opening: Sequence[Episode], saved: Sequence[Point]) -> dict[str, torch.Tensor]:
        if not saved and self._may_clone():
            self._clone(self.trained)
        self.learner_name = saved[0]["learner"] if saved else choose_learner(self.trained, opening, self.seed)
        self.learner_type = Dsrl if self.learner_name == "dsrl" else ResidualSac
        statistics = super().set_up(opening, saved)
        self._versions = Versions(self.learner, self._imitation)
        return statistics | self._versions.tensors

    def play_round(self) -> list[Summary]:
        summaries = self._look_for_first_successes() or self._play_a_policy()
        if self._may_clone():
            self._clone(self.learner.policy(exploring=False))
            self.learner.base_changed()
        return summaries

    def _play_a_policy(self) -> list[Summary]:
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
        return summaries

    def next_tasks(self) -> Sequence[Task]:
        """A new policy, and the one that is about to be judged, play every task alike."""
        recent = self.evidence.latest if is_learners(self.rounds.curve[-1]) else []
        untested = CLONED in self.rounds.curve[-1] or len(recent) < len(self.tasks)
        if len(self.tasks) == 1 or untested or self._is_closing():
            return self.tasks
        return shared_out(self.tasks, recent, self.settings.round_episodes)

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
        imitation, played = self._imitation, self.rounds.played
        used = {
            "moved layouts": imitation.moves and imitation.cloned,
            "replays": any(each.policy == REPLAY for each in played),
            "other tasks' goals": any(each.reached for each in played),
        }
        drawn = sum(point.get(DRAWN, 0) for point in self.rounds.curve) or imitation.drawn
        helped = [name for name, was in used.items() if was]
        return super().results() | {CLONED: imitation.cloned, DRAWN: drawn, "simulator_help": helped}

    def _look_for_first_successes(self) -> list[Summary]:
        """A round of replays or of reworded prompts, if either is the best bet for a task that has none."""
        rounds = self.rounds
        replays, prompts = ({}, {}) if self._is_closing() else self._first_successes.next_round(rounds.played)
        if not (replays or prompts):
            return []
        tasks = [task for task in replays or prompts for _ in range(TRIES)]
        if replays:
            replayer = Replayer({task.name: source for task, source in replays.items()})
            summaries = rounds.play(replayer, len(tasks), lambda task, rng: task.instruction, tasks)
        else:
            words = {task.name: prompt for task, prompt in prompts.items()}
            with self._imitation.undone():
                summaries = rounds.play(self.base, len(tasks), lambda task, rng: words[task.name], tasks)
        found = sum(summary.success for summary in summaries)
        rounds.curve[-1] |= {LOOKED_BY: "replay" if replays else "search", "found": found}
        return summaries

    def _is_closing(self) -> bool:
        """Also before the closing share, if another round like the last would use up the budget."""
        rounds = self.rounds
        last_round = rounds.spent - rounds.curve[-2]["env_steps"] if len(rounds.curve) > 1 else 0
        return rounds.share_used() >= CLOSING or rounds.spent + last_round >= self.settings.steps

    def _may_clone(self) -> bool:
        """Only while enough of the budget is left to test the result."""
        recent_rate = belief(self.evidence.latest).mean
        is_due = self.rounds.share_used() < CLOSING and self._imitation.is_due(
            self.rounds.played, recent_rate
        )
        if self.rounds.is_over() or not (self._imitation.is_waiting() or is_due):
            return False
        # Replays are about to bring more, and cloning is slow.
        return (
            self.rounds.share_used() >= REPLAYING
            or not self._first_successes.next_round(self.rounds.played)[0]
        )

    def _clone(self, policy: Policy) -> None:
        self._imitation.clone(self.rounds.played, policy)
        self.rounds.curve[-1][CLONED] = self._imitation.cloned
        if self._imitation.drawn:
            self.rounds.curve[-1][DRAWN] = self._imitation.drawn

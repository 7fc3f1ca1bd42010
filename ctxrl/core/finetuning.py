"""Finetuning: clone what earlier rollouts achieved, then alternate rounds of episodes and updates."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ctxrl.core.episode import Episode, Plan, Summary, derive_seed
from ctxrl.core.errors import CtxrlError
from ctxrl.core.evaluation import score
from ctxrl.core.learners.cloning import Examples, clone
from ctxrl.core.learners.residual_sac import ResidualSac
from ctxrl.core.progress import progress
from ctxrl.core.protocols import CloneablePolicy, Policy, Task
from ctxrl.core.rewards.outcome import OutcomeReward, Reward
from ctxrl.core.rewards.svm import Discriminator, SvmReward
from ctxrl.core.rollout import Rollouts
from ctxrl.core.settings import FinetuneSettings
from ctxrl.core.tensors import Snapshot

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inheritance:
    """What earlier stages have paid for already."""

    episodes: Sequence[Episode] = ()  # Of the tasks being learned, under any prompt.
    rehearsal: Sequence[Episode] = ()  # What the policy must not forget.
    discriminator: Discriminator | None = None


def clone_successes(
    policy: Policy, inherited: Inheritance, settings: FinetuneSettings, seed: int, directory: Path
) -> int:
    """Transfer earlier successes to the original prompt. Returns how many were cloned."""
    successes = [episode for episode in inherited.episodes if episode.summary.success]
    if settings.algo != "auto" or not successes:
        return 0
    if not isinstance(policy, CloneablePolicy):
        log.info("this policy has no cloning loss, so only the residual learns")
        return 0
    log.info("cloning %d successes under the original prompt", len(successes))
    sources = [Examples(successes, policy, "original")]
    sources += [Examples(inherited.rehearsal, policy, "known")] if inherited.rehearsal else []
    clone(policy, sources, settings.clone_updates, seed, directory / "cloning.safetensors")
    return len(successes)


@dataclass
class Finetuning:
    base: Policy
    tasks: Sequence[Task]
    inherited: Inheritance
    rollouts: Rollouts
    settings: FinetuneSettings
    seed: int
    directory: Path
    played: list[Summary] = field(default_factory=list)
    curve: list[dict[str, Any]] = field(default_factory=list)

    def run(self) -> tuple[Policy, dict[str, Any]]:
        """The improved policy, and the results. Carries on from the last snapshot in `directory`."""
        if not self.settings.steps:
            return self.base, self._results(OutcomeReward())
        with progress("steps", self.settings.steps) as update:
            # The first round is the base policy's own: it anchors the curve and sets the normalisation.
            opening = self._play(self.base, max(self.settings.round_episodes, len(self.tasks)))
            if not opening:
                raise CtxrlError(f"every episode of the first round ended in error: {self.played[-1].error}")
            known = [*self.inherited.episodes, *opening]
            reward = self._reward(known)
            learner = ResidualSac(self.base, reward, known, self.settings, self.seed)
            snapshot = Snapshot(
                self.directory / "learner.safetensors",
                learner.optimizers | reward.optimizers,
                learner.statistics | reward.statistics,
            )
            decisions, episodes = sum(learner.remember(episode, own=False) for episode in known), len(known)
            if saved_curve := snapshot.load():
                for point in saved_curve[1:]:
                    for episode in self._read(self._stored_round(point["episodes"] + point["errors"])):
                        learner.remember(episode, own=True)
                self.curve = saved_curve

            while True:
                if not saved_curve or len(self.curve) > len(saved_curve):
                    generator = torch.Generator().manual_seed(
                        derive_seed(self.seed, "round", len(self.curve))
                    )
                    reward.learn(episodes, generator)
                    learner.learn(decisions, generator)
                    snapshot.save(self.curve)
                latest = self.curve[-1]
                update(
                    latest["env_steps"], f"({latest['successes']} of the last {latest['episodes']} succeeded)"
                )
                if latest["env_steps"] >= self.settings.steps:
                    return learner.policy(exploring=False), self._results(reward)
                new = self._play(learner.policy(exploring=True), self._round_size())
                decisions, episodes = sum(learner.remember(episode, own=True) for episode in new), len(new)

    def _reward(self, known: Sequence[Episode]) -> Reward:
        if self.settings.reward == "outcome":
            return OutcomeReward()
        discriminator = self.inherited.discriminator or Discriminator.untrained(known, self.seed)
        return SvmReward(discriminator, self.settings.svm_weight, self.settings.svm_clip)

    def _round_size(self) -> int:
        """A whole round, or as few episodes as should use up the budget."""
        spent = self.curve[-1]["env_steps"]
        needed = math.ceil((self.settings.steps - spent) * len(self.played) / spent)
        return min(self.settings.round_episodes, needed)

    def _plans(self, count: int) -> list[Plan]:
        # Numbering goes on from the inherited episodes, whose layouts are not worth seeing twice.
        first = 1 + max((episode.summary.index for episode in self.inherited.episodes), default=-1)
        plans = []
        for number in range(len(self.played), len(self.played) + count):
            turn, place = divmod(number, len(self.tasks))
            plans.append(Plan(self.tasks[place], first + turn, self.seed, self.tasks[place].instruction))
        return plans

    def _play(self, policy: Policy, count: int) -> list[Episode]:
        summaries = self.rollouts.run(self._plans(count), policy)
        self.played += summaries
        self.curve.append(score(summaries) | {"env_steps": sum(summary.steps for summary in self.played)})
        return self._read(summaries)

    def _stored_round(self, count: int) -> list[Summary]:
        found = [self.rollouts.store.find(plan.task.name, plan.index) for plan in self._plans(count)]
        summaries = [summary for summary in found if summary]
        if len(summaries) < count:
            raise CtxrlError(f"cannot resume: episodes are missing from {self.directory}")
        self.played += summaries
        return summaries

    def _read(self, summaries: Sequence[Summary]) -> list[Episode]:
        images = self.base.view.obs == "pixels"
        return [self.rollouts.store.read(summary, images) for summary in summaries if summary.labelled]

    def _results(self, reward: Reward) -> dict[str, Any]:
        totals = score(self.played)
        return {
            "env_steps": totals["env_steps"],
            "reused_env_steps": sum(episode.summary.steps for episode in self.inherited.episodes),
            "episodes": totals["episodes"],
            "errors": totals["errors"],
            "discriminator_updates": int(reward.statistics.get("discriminator.updates", 0)),
            "curve": self.curve,
        }

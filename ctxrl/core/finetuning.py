"""Finetuning: clone what earlier rollouts achieved, then alternate rounds of episodes and updates."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from ctxrl.core.episode import Episode, Plan, Summary, derive_seed
from ctxrl.core.errors import CtxrlError
from ctxrl.core.evaluation import score
from ctxrl.core.flow import StochasticPolicy
from ctxrl.core.learners.cloning import Examples, clone
from ctxrl.core.learners.ppo import Ppo
from ctxrl.core.learners.residual_sac import ResidualSac
from ctxrl.core.progress import progress
from ctxrl.core.protocols import CloneablePolicy, Policy, Task
from ctxrl.core.rewards.outcome import OutcomeReward, Reward
from ctxrl.core.rewards.svm import Discriminator, SvmReward
from ctxrl.core.rollout import Rollouts
from ctxrl.core.settings import FinetuneSettings
from ctxrl.core.tensors import Snapshot

log = logging.getLogger(__name__)

OPENING_EPISODES = 10


class Learner(Protocol):
    optimizers: dict[str, torch.optim.Optimizer]
    statistics: dict[str, torch.Tensor]  # What a snapshot needs besides the optimisers' parameters.

    def prompt(self, task: Task, rng: np.random.Generator) -> str: ...

    def policy(self, exploring: bool) -> Policy: ...

    def remember(self, episode: Episode, own: bool, pending: bool = True) -> None:
        """`own` means that this learner played it, and `pending` that it has not been learned from yet."""

    def learn(self, generator: torch.Generator) -> dict[str, Any]:
        """Returns what is worth logging with the round."""


@dataclass(frozen=True)
class Inheritance:
    """What earlier stages have paid for already."""

    episodes: Sequence[Episode] = ()  # Of the tasks being learned, under any prompt.
    rehearsal: Sequence[Episode] = ()  # What the policy must not forget.
    discriminator: Discriminator | None = None
    pools: Mapping[str, Sequence[str]] = field(default_factory=dict)  # By task, best first.

    def worth_cloning(self, summary: Summary) -> bool:
        """Successes are, unless the user has struck their prompt from the pool."""
        wanted = [summary.original_prompt, *self.pools.get(summary.task, [summary.prompt])]
        return summary.success and summary.prompt in wanted


def clone_successes(
    policy: Policy, inherited: Inheritance, settings: FinetuneSettings, seed: int, directory: Path
) -> int:
    """Transfer earlier successes to the original prompt. Returns how many were cloned."""
    successes = [episode for episode in inherited.episodes if inherited.worth_cloning(episode.summary)]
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
            size = max(min(self.settings.round_episodes, OPENING_EPISODES), len(self.tasks))
            opening = self._play(self.base, self._plans(size))
            if not opening:
                raise CtxrlError(f"every episode of the first round ended in error: {self.played[-1].error}")
            known = [*self.inherited.episodes, *opening]
            reward = self._reward(known)
            learner = self._learner(reward, known)
            path = self.directory / "learner.safetensors"
            snapshot = Snapshot(
                path, learner.optimizers | reward.optimizers, learner.statistics | reward.statistics
            )

            def learn(episodes: Sequence[Episode], own: bool) -> None:
                for episode in episodes:
                    learner.remember(episode, own)
                generator = torch.Generator().manual_seed(derive_seed(self.seed, "round", len(self.curve)))
                reward.learn(len(episodes), generator)
                self.curve[-1] |= learner.learn(generator)
                snapshot.save(self.curve)

            if path.exists():
                self._resume(learner, known, snapshot)
            else:
                learn(known, own=False)
            while True:
                update(self.curve[-1]["env_steps"], _describe(self.curve[-1]))
                if not (size := self._round_size()):
                    return learner.policy(exploring=False), self._results(reward)
                plans = [
                    replace(plan, prompt=learner.prompt(plan.task, plan.rng(-1)))
                    for plan in self._plans(size)
                ]
                learn(self._play(learner.policy(exploring=True), plans), own=True)

    def _reward(self, known: Sequence[Episode]) -> Reward:
        if self.settings.reward == "outcome":
            return OutcomeReward()
        discriminator = self.inherited.discriminator or Discriminator.untrained(known, self.seed)
        return SvmReward(discriminator, self.settings.svm_weight, self.settings.svm_clip)

    def _learner(self, reward: Reward, known: Sequence[Episode]) -> Learner:
        if self.settings.algo == "ppo":
            assert isinstance(self.base, StochasticPolicy)
            return Ppo(self.base, reward, self.tasks, self.inherited.pools, self.settings)
        return ResidualSac(self.base, reward, known, self.settings, self.seed)

    def _resume(self, learner: Learner, known: Sequence[Episode], snapshot: Snapshot) -> None:
        """The weights come from the snapshot, and replay from the store."""
        for episode in known:
            learner.remember(episode, own=False, pending=False)
        self.curve = snapshot.load() or []
        for plan in self._plans(self.curve[-1]["played"] - len(self.played)):
            if not (summary := self.rollouts.store.find(plan.task.name, plan.index)):
                raise CtxrlError(f"cannot resume: episode {plan.index} is missing from {self.directory}")
            self.played.append(summary)
            if summary.labelled:
                learner.remember(self.rollouts.store.read(summary), own=True, pending=False)

    def _round_size(self) -> int:
        """A whole round, or as few episodes as should use up the budget."""
        if len(self.curve) > (self.settings.iterations or math.inf):
            return 0
        spent = self.curve[-1]["env_steps"]
        needed = math.ceil((self.settings.steps - spent) * len(self.played) / spent)
        return max(0, min(self.settings.round_episodes, needed))

    def _plans(self, count: int) -> list[Plan]:
        # Numbering goes on from the inherited episodes, whose layouts are not worth seeing twice.
        first = 1 + max((episode.summary.index for episode in self.inherited.episodes), default=-1)
        plans = []
        for number in range(len(self.played), len(self.played) + count):
            turn, place = divmod(number, len(self.tasks))
            plans.append(Plan(self.tasks[place], first + turn, self.seed, self.tasks[place].instruction))
        return plans

    def _play(self, policy: Policy, plans: Sequence[Plan]) -> list[Episode]:
        summaries = self.rollouts.run(plans, policy)
        self.played += summaries
        original = score([summary for summary in summaries if summary.prompt == summary.original_prompt])
        pooled = score([summary for summary in summaries if summary.prompt != summary.original_prompt])
        self.curve.append(
            original
            | {"env_steps": sum(summary.steps for summary in self.played), "played": len(self.played)}
            | ({"pool_success_rate": pooled["success_rate"]} if pooled["episodes"] else {})
        )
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


def _describe(point: dict[str, Any]) -> str:
    note = f"{point['successes']} of the last {point['episodes']} succeeded"
    if "pool_success_rate" in point:
        note += f"; pool {point['pool_success_rate']:.0%}, log-ratio offset {point['log_ratio_offset']:.1f}"
    return f"({note})"

"""Finetuning: rounds of episodes, alternating with updates of the reward, the learner and the clone."""

import logging
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ctxrl.core.episode import Episode, Plan, Summary, derive_seed
from ctxrl.core.errors import CtxrlError
from ctxrl.core.evaluation import score
from ctxrl.core.features import Situation
from ctxrl.core.learners.choice import LEARNERS, choose_learner
from ctxrl.core.learners.protocol import Learner, Start
from ctxrl.core.progress import progress
from ctxrl.core.protocols import Policy, Task
from ctxrl.core.rewards.baselines import GailReward, RndReward, SasrReward, SorsReward
from ctxrl.core.rewards.gvl import GvlReward, ProgressJudge
from ctxrl.core.rewards.outcome import Reward
from ctxrl.core.rewards.svm import Discriminator, SvmReward
from ctxrl.core.rollout import Rollouts
from ctxrl.core.settings import RECENT_EPISODES, FinetuneSettings
from ctxrl.core.tensors import Snapshot, load_tensors
from ctxrl.core.transfer import Inheritance, Transfer
from ctxrl.core.vision import Encoder

log = logging.getLogger(__name__)

OPENING_EPISODES = 10
TIMED_SUCCESSES = 3  # Of a task, before --patience applies to it.


@dataclass
class Finetuning:
    base: Policy
    tasks: Sequence[Task]
    inherited: Inheritance
    rollouts: Rollouts
    settings: FinetuneSettings
    seed: int
    directory: Path
    device: torch.device
    encoder: Encoder | None = None
    judge: ProgressJudge | None = None
    on_round: Callable[[Sequence[dict[str, Any]]], None] = lambda curve: None
    checkpoints: int = 0
    on_checkpoint: Callable[[Policy, dict[str, Any]], None] = lambda policy, results: None
    played: list[Summary] = field(default_factory=list)
    curve: list[dict[str, Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._transfer = Transfer(
            self.base, self.inherited, self.tasks, self.settings, self.seed, self.directory, self._read
        )

    def run(self) -> tuple[Policy, dict[str, Any]]:
        """The improved policy, and the results. Carries on from the last snapshot in `directory`."""
        self._transfer.begin()
        if not self.settings.steps:
            return self.base, self._results(Reward())
        with progress("steps", self.settings.steps) as update:
            # The first round is the base policy's own: it anchors the curve and sets the normalisation.
            size = self.settings.opening_episodes or min(self.settings.round_episodes, OPENING_EPISODES)
            opening = self._play(self.base, self._plans(max(size, len(self.tasks))))
            if not opening:
                raise CtxrlError(f"every episode of the first round ended in error: {self.played[-1].error}")
            known, path = [*self.inherited.episodes, *opening], self.directory / "learner.safetensors"
            reward = self._reward(known)
            learner = self._learner(reward, known, opening, path)
            snapshot = Snapshot(
                path, learner.optimizers | reward.optimizers, learner.statistics | reward.statistics
            )

            def learn(episodes: Sequence[Episode], own: bool) -> None:
                for episode in episodes:
                    learner.remember(episode, own)
                generator = torch.Generator().manual_seed(derive_seed(self.seed, "round", len(self.curve)))
                reward.learn(len(episodes), generator)
                self.curve[-1] |= learner.learn(generator)
                if self._transfer.is_due(self.played):
                    self._transfer.clone(self.played, learner.policy(exploring=False))
                    self.curve[-1]["cloned_episodes"] = self._transfer.cloned
                snapshot.save(self.curve)
                self._transfer.tidy()

            if path.exists():
                self._resume(learner, known, snapshot)
            else:
                learn(known, own=False)
            while True:
                self.on_round(self.curve)
                update(self.curve[-1]["env_steps"], _describe(self.curve[-1]))
                size = self._round_size()
                if self._checkpoint_due(last=not size):
                    self.on_checkpoint(learner.policy(exploring=False), self._results(reward))
                if not size:
                    return learner.policy(exploring=False), self._results(reward)
                plans = [
                    replace(plan, prompt=learner.prompt(plan.task, plan.rng(-1)))
                    for plan in self._plans(size)
                ]
                learn(self._play(learner.policy(exploring=True), plans), own=True)

    def _reward(self, known: Sequence[Episode]) -> Reward:
        torch.manual_seed(derive_seed(self.seed, "discriminator"))
        settings = self.settings
        match settings.reward:
            case "svm" if self.inherited.discriminator:
                return SvmReward(self.inherited.discriminator, settings)
            case "svm" | "gail" | "sors" as name:
                kind = {"svm": SvmReward, "gail": GailReward, "sors": SorsReward}[name]
                return kind(Discriminator.untrained(known, self.encoder, settings), settings)
            case "rnd":
                return RndReward(Situation.fitted(known, self.encoder), settings)
            case "sasr":
                return SasrReward(Situation.fitted(known, self.encoder), settings)
            case "gvl":
                assert self.judge
                return GvlReward(self.judge, self._film, settings.bonus_weight)
        return Reward()

    def _film(self, episode: Episode, rows: np.ndarray) -> np.ndarray:
        (task,) = (task for task in self.tasks if task.name == episode.summary.task)
        return self.rollouts.film(task, episode, episode.obs_steps[rows])

    def _learner(
        self, reward: Reward, known: Sequence[Episode], opening: Sequence[Episode], snapshot: Path
    ) -> Learner:
        name: str = self.settings.algo
        if name == "auto" and snapshot.exists():
            name = load_tensors(snapshot)[1][0].get("learner", "residual")
        elif name == "auto":
            name = choose_learner(self.base, opening, self.seed)
        self.curve[0]["learner"] = name
        torch.manual_seed(derive_seed(self.seed, name))
        inputs = (self.tasks, self.inherited.pools, self.rollouts.view, self.encoder)
        return LEARNERS[name](Start(self.base, reward, known, *inputs, self.settings, self.device))

    def _resume(self, learner: Learner, known: Sequence[Episode], snapshot: Snapshot) -> None:
        """The weights come from the snapshot, and replay from the store."""
        for episode in known:
            learner.remember(episode, own=False, pending=False)
        opening, self.curve = self.curve[0], snapshot.load() or []
        self.curve[0].setdefault("learner", opening["learner"])
        for plan in self._plans(self.curve[-1]["played"] - len(self.played)):
            if not (summary := self.rollouts.store.find(plan.task.name, plan.index)):
                raise CtxrlError(f"cannot resume: episode {plan.index} is missing from {self.directory}")
            self.played.append(summary)
            if summary.labelled:
                learner.remember(self._read(summary), own=True, pending=False)
        for point in [point for point in self.curve if "cloned_episodes" in point][-1:]:
            self._transfer.clone(self.played[: point["played"]], learner.policy(exploring=False))

    def _round_size(self) -> int:
        """A whole round, or as few episodes as should use up the budget."""
        if len(self.curve) > (self.settings.iterations or math.inf) or self._good_enough():
            return 0
        spent = self.curve[-1]["env_steps"]
        needed = math.ceil((self.settings.steps - spent) * len(self.played) / spent)
        return max(0, min(self.settings.round_episodes, needed))

    def _good_enough(self) -> bool:
        counted = (
            each for each in reversed(self.played) if each.labelled and each.prompt == each.original_prompt
        )
        rate = sum(summary.success for summary in islice(counted, RECENT_EPISODES)) / RECENT_EPISODES
        return rate >= (self.settings.until or math.inf)

    def _checkpoint_due(self, last: bool) -> bool:
        """They are spread evenly over the steps or the iterations, whichever run out first."""

        def passed(curve: Sequence[dict[str, Any]]) -> int:
            steps = self.checkpoints * curve[-1]["env_steps"] // self.settings.steps if curve else 0
            rounds = self.checkpoints * max(0, len(curve) - 1) // (self.settings.iterations or math.inf)
            return int(min(max(steps, rounds), self.checkpoints - 1))  # One is kept for the last round.

        return self.checkpoints > 0 and (last or passed(self.curve) > passed(self.curve[:-1]))

    def _plans(self, count: int) -> list[Plan]:
        # Numbering goes on from the inherited episodes, whose layouts are not worth seeing twice.
        first = 1 + max((episode.summary.index for episode in self.inherited.episodes), default=-1)
        tasks = [task.within(self.settings.time_limit).within(self._patience(task)) for task in self.tasks]
        plans = []
        for number in range(len(self.played), len(self.played) + count):
            turn, place = divmod(number, len(self.tasks))
            plans.append(Plan(tasks[place], first + turn, self.seed, tasks[place].instruction))
        return plans

    def _patience(self, task: Task) -> int | None:
        patience = self.settings.patience
        if not patience:
            return None
        # Demonstrations may be quicker than any policy, so they do not count.
        earlier = [episode.summary for episode in self.inherited.episodes if episode.decisions]
        lengths = [each.steps for each in (*earlier, *self.played) if each.success and each.task == task.name]
        return math.ceil(patience * statistics.median(lengths)) if len(lengths) >= TIMED_SUCCESSES else None

    def _play(self, policy: Policy, plans: Sequence[Plan]) -> list[Episode]:
        # Later rounds rest on these outcomes, so even an error must stay as it is on resuming.
        summaries = self.rollouts.run(plans, policy, retry_stored_errors=False)
        self.played += summaries
        original = score([summary for summary in summaries if summary.prompt == summary.original_prompt])
        pooled = score([summary for summary in summaries if summary.prompt != summary.original_prompt])
        self.curve.append(
            original
            | {"env_steps": sum(summary.steps for summary in self.played), "played": len(self.played)}
            | ({"pool_success_rate": pooled["success_rate"]} if pooled["episodes"] else {})
        )
        return [self._read(summary) for summary in summaries if summary.labelled]

    def _read(self, summary: Summary) -> Episode:
        return self.rollouts.store.read(summary, images=self.rollouts.view.obs == "pixels")

    def _results(self, reward: Reward) -> dict[str, Any]:
        totals = score(self.played)
        return {
            "env_steps": totals["env_steps"],
            "reused_env_steps": sum(episode.summary.steps for episode in self.inherited.episodes),
            "cloned_episodes": self._transfer.cloned,
            "episodes": totals["episodes"],
            "errors": totals["errors"],
            "learner": self.curve[0].get("learner") if self.curve else None,
            "discriminator_updates": reward.updates,
            "curve": self.curve,
        }


def _describe(point: dict[str, Any]) -> str:
    note = f"{point['successes']} of the last {point['episodes']} succeeded"
    if "pool_success_rate" in point:
        note += f"; pool {point['pool_success_rate']:.0%}, log-ratio offset {point['log_ratio_offset']:.1f}"
    return f"({note})"

"""Finetuning: rounds of episodes, alternating with updates of the reward, the learner and the clone."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ctxrl.core.episode import Episode, Summary, derive_seed
from ctxrl.core.errors import CtxrlError
from ctxrl.core.evaluation import score
from ctxrl.core.evidence import Evidence
from ctxrl.core.features import Situation
from ctxrl.core.flow import TRANSITION
from ctxrl.core.learners.choice import LEARNERS, choose_learner
from ctxrl.core.learners.protocol import Learner, Start
from ctxrl.core.per_prompt import trainable_part
from ctxrl.core.progress import progress
from ctxrl.core.protocols import Policy, Task
from ctxrl.core.rewards.baselines import GailReward, RndReward, SasrReward, SorsReward
from ctxrl.core.rewards.gvl import GvlReward, ProgressJudge
from ctxrl.core.rewards.outcome import Reward
from ctxrl.core.rewards.svm import Discriminator, SvmReward
from ctxrl.core.rollout import Rollouts
from ctxrl.core.rounds import BASE_TASKS, Point, Rounds
from ctxrl.core.settings import FinetuneSettings
from ctxrl.core.tensors import Snapshot, load_tensors
from ctxrl.core.transfer import Inheritance, Transfer
from ctxrl.core.versions import Versions
from ctxrl.core.vision import Encoder, without_frames

log = logging.getLogger(__name__)

OPENING_EPISODES = 10
OPENING_EPISODES_BEFORE_CLONING = 3  # The base is about to be replaced, and can be played again if in doubt.
# Shares of `auto`'s budget: the most for its first round, and where it stops cloning to test what it has.
OPENING, CLOSING = 0.25, 0.75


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
    on_round: Callable[[Sequence[Point]], None] = lambda curve: None
    checkpoints: int = 0
    on_checkpoint: Callable[[Policy, dict[str, Any]], None] = lambda policy, results: None
    keep_frames: bool = True

    def __post_init__(self) -> None:
        self._is_auto = self.settings.algo == "auto"
        self._trained = trainable_part(self.base, [task.instruction for task in self.tasks])
        self._transfer = Transfer(
            self._trained, self.inherited, self.tasks, self.settings, self.seed, self.directory, self._read
        )
        # Layouts of its own: not the demonstrations', nor those that trained this base in an earlier run.
        stream = f"finetune {self.base.identity}"
        timed = [episode.summary for episode in self.inherited.episodes if episode.decisions]
        self._rounds = Rounds(self.tasks, self.rollouts, self.settings, self.seed, stream, timed)
        self._evidence, self._reward = Evidence(self.tasks), Reward()

    def run(self) -> tuple[Policy, dict[str, Any]]:
        """The finetuned policy, and the results, whose `change` says on which tasks to use it.

        Carries on from the last snapshot in `directory`.
        """
        rounds = self._rounds
        if not self.settings.steps:
            if self._transfer.is_waiting():
                self._transfer.clone([], self._trained)
            return self._trained, self._results(final=False)
        with progress("steps", self.settings.steps) as update:
            self._open()
            saved = self._checkpoints_passed(rounds.curve[:-1])
            while True:
                self.on_round(rounds.curve)
                update(rounds.spent, _describe(rounds.curve[-1]))
                if rounds.is_over():
                    break
                if (passed := self._checkpoints_passed(rounds.curve)) > saved:
                    self.on_checkpoint(self._learner.policy(exploring=False), self._results(final=False))
                saved = passed
                self._next_round()
        policy = self._learner.policy(exploring=False)
        if self._is_auto and self._evidence.latest:
            self._versions.restore("peak" if self._evidence.has_declined() else "latest")
        if self.checkpoints:
            self.on_checkpoint(policy, self._results(final=True))
        return policy, self._results(final=True)

    def _open(self) -> None:
        """The first round is the base policy's: it is the rate to beat, and sets the normalisation."""
        rounds, path = self._rounds, self.directory / "learner.safetensors"
        curve = load_tensors(path)[1] if path.exists() else []
        summaries = rounds.play(
            self.base, curve[0]["played"] if curve else self._opening_size(), None, self.tasks
        )
        self._evidence.add_base(summaries)
        if not (opening := [self._read(summary) for summary in summaries if summary.labelled]):
            raise CtxrlError(f"every episode of the first round ended in error: {summaries[-1].error}")
        if not curve and self._may_clone():
            self._clone(self._trained)

        known = [*self.inherited.episodes, *opening]
        self._reward = self._new_reward(known)
        self._learner = learner = self._new_learner(known, opening, curve[0]["learner"] if curve else None)
        statistics = learner.statistics | self._reward.statistics
        if self._is_auto:
            self._versions = Versions(learner, self._transfer)
            statistics |= self._versions.tensors
        self._snapshot = Snapshot(path, learner.optimizers | self._reward.optimizers, statistics)
        if curve:
            self._resume(curve, known)
        else:
            self._learn(known, own=False)
            self._drop_frames(summaries)

    def _opening_size(self) -> int:
        settings, tasks = self.settings, len(self.tasks)
        size = min(settings.round_episodes, OPENING_EPISODES)
        if self._is_auto:
            longest = max(task.within(settings.time_limit).max_steps for task in self.tasks)
            size = min(size, int(OPENING * settings.steps / longest))
            size = min(size, OPENING_EPISODES_BEFORE_CLONING) if self._transfer.is_waiting() else size
        return max(settings.opening_episodes or size, tasks)

    def _next_round(self) -> None:
        rounds, learner, size = self._rounds, self._learner, self.settings.round_episodes
        doubted = self._evidence.in_doubt() if self._is_auto and rounds.share_used() >= CLOSING else []
        if doubted and "cloned_episodes" not in rounds.curve[-1]:
            with self._transfer.undone():
                summaries = rounds.play(self.base, size, None, doubted)
            self._weigh(summaries)
        else:
            summaries = rounds.play(learner.policy(exploring=True), size, learner.prompt, self.tasks)
            is_peak = self._weigh(summaries)
            for version in ("latest", "peak")[: 1 + is_peak] if self._is_auto else ():
                self._versions.keep(version)
        if self._may_clone():
            self._clone(learner.policy(exploring=False))
            learner.base_changed()
        episodes = (self._read(summary) for summary in summaries if summary.labelled)
        self._learn(episodes, own=BASE_TASKS not in rounds.curve[-1])
        self._drop_frames(summaries)

    def _weigh(self, summaries: Sequence[Summary]) -> bool:
        """Count the latest round. Returns whether the policy that played it is the best so far."""
        before, point = self._rounds.curve[-2:]
        if BASE_TASKS in point:
            self._evidence.add_base(summaries)
            return False
        return self._evidence.add_tuned(summaries, newly_cloned="cloned_episodes" in before)

    def _may_clone(self) -> bool:
        """Only while enough of the budget is left to test the result."""
        rounds = self._rounds
        if rounds.is_over():
            return False
        in_time = rounds.share_used() < CLOSING
        return self._transfer.is_waiting() or (in_time and self._transfer.is_due(rounds.played))

    def _clone(self, policy: Policy) -> None:
        self._transfer.clone(self._rounds.played, policy)
        self._rounds.curve[-1]["cloned_episodes"] = self._transfer.cloned

    def _learn(self, episodes: Iterable[Episode], own: bool) -> None:
        curve, count = self._rounds.curve, 0
        for episode in episodes:
            self._learner.remember(episode, own)
            count += 1
        generator = torch.Generator().manual_seed(derive_seed(self.seed, "round", len(curve)))
        self._reward.learn(count, generator)
        curve[-1] |= self._learner.learn(generator)
        self._snapshot.save(curve)
        if self._is_auto:
            self._transfer.tidy(keep=self._versions.clonings())

    def _resume(self, curve: Sequence[Point], known: Sequence[Episode]) -> None:
        """The weights come from the snapshot, and replay from the store."""
        rounds, learner, later = self._rounds, self._learner, []
        for point, summaries in rounds.resume(curve):
            self._weigh(summaries)
            later += [(summary, BASE_TASKS not in point) for summary in summaries if summary.labelled]
        for point in [point for point in curve if "cloned_episodes" in point][-1:]:
            self._transfer.clone(rounds.played[: point["played"]], learner.policy(exploring=False))
            learner.base_changed()
        self._snapshot.load()
        for episode in known:
            learner.remember(episode, own=False, pending=False)
        for summary, own in later:
            learner.remember(self._read(summary), own, pending=False)
        self._drop_frames(rounds.played)

    def _new_reward(self, known: Sequence[Episode]) -> Reward:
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

    def _new_learner(self, known: Sequence[Episode], opening: Sequence[Episode], name: str | None) -> Learner:
        if not name:
            name = choose_learner(self._trained, opening, self.seed) if self._is_auto else self.settings.algo
        self._rounds.curve[0]["learner"] = name
        torch.manual_seed(derive_seed(self.seed, name))
        inputs = (self.tasks, self.inherited.pools, self.rollouts.view, self.encoder)
        return LEARNERS[name](Start(self._trained, self._reward, known, *inputs, self.settings, self.device))

    def _checkpoints_passed(self, curve: Sequence[Point]) -> int:
        """They are spread evenly over the steps or the iterations, whichever run out first."""
        steps = self.checkpoints * curve[-1]["env_steps"] // self.settings.steps if curve else 0
        rounds = self.checkpoints * (len(curve) - 1) // limit if (limit := self.settings.iterations) else 0
        return max(0, min(max(steps, rounds), self.checkpoints - 1))  # One is kept for the last round.

    def _read(self, summary: Summary) -> Episode:
        return self.rollouts.store.read(
            summary, images="lazy" if self.rollouts.view.obs == "pixels" else False
        )

    def _drop_frames(self, summaries: Sequence[Summary]) -> None:
        """PPO never reads a round again, and its frames would fill a disk."""
        store = self.rollouts.store
        for summary in () if self.keep_frames else summaries:
            if summary.steps and not summary.dropped_frames:
                episode = without_frames(store.read(summary, images="lazy"))
                kept = {key: rows for key, rows in episode.decisions.items() if key not in TRANSITION}
                store.add(replace(episode, decisions=kept))

    def _results(self, final: bool) -> dict[str, Any]:
        totals, curve, evidence = score(self._rounds.played), self._rounds.curve, self._evidence
        chosen = (evidence.best(), evidence.improved()) if final and self._is_auto else None
        return {
            "env_steps": totals["env_steps"],
            "reused_env_steps": self.inherited.steps,
            "cloned_episodes": self._transfer.cloned,
            "episodes": totals["episodes"],
            "errors": totals["errors"],
            "learner": curve[0]["learner"] if curve else None,
            "discriminator_updates": self._reward.updates,
            "change": evidence.change(*chosen or (evidence.latest, self.tasks)),
            "curve": curve,
        }


def _describe(point: Point) -> str:
    note = f"{point['successes']} of the last {point['episodes']} succeeded"
    if BASE_TASKS in point:
        note += " for the base policy"
    if "pool_success_rate" in point:
        note += f"; pool {point['pool_success_rate']:.0%}, log-ratio offset {point['log_ratio_offset']:.1f}"
    return f"({note})"

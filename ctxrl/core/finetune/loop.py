"""Finetuning: rounds of episodes, alternating with updates of the reward and the learner."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ctxrl.core.episode import Episode, Summary, derive_seed
from ctxrl.core.errors import CtxrlError
from ctxrl.core.evaluation import score
from ctxrl.core.finetune.context import Context
from ctxrl.core.finetune.evidence import Evidence
from ctxrl.core.finetune.learner import Learner
from ctxrl.core.finetune.per_prompt import trainable_part
from ctxrl.core.finetune.reward import Reward
from ctxrl.core.finetune.rounds import BASE_TASKS, LOOKED_BY, Point, Rounds, is_learners
from ctxrl.core.finetune.settings import LoopSettings
from ctxrl.core.nets.flow import TRANSITION
from ctxrl.core.nets.tensors import Snapshot, load_tensors
from ctxrl.core.nets.vision import without_frames
from ctxrl.core.protocols import Policy, Task
from ctxrl.core.rollout.engine import Rollouts
from ctxrl.core.utils.progress import progress

OPENING_EPISODES = 10
# In a point of the curve, if the policy was cloned into after that round.
CLONED, DRAWN = "cloned_episodes", "drawn_frames"


@dataclass(kw_only=True)
class Finetuning:
    context: Context[Any]  # Its settings are the loop's, the learner's and the reward's.
    rollouts: Rollouts
    learner_name: str
    learner_type: type[Learner[Any]]
    reward_type: type[Reward]
    seed: int
    directory: Path
    on_round: Callable[[Sequence[Point]], None] = lambda curve: None
    checkpoints: int = 0
    on_checkpoint: Callable[[Policy, dict[str, Any]], None] = lambda policy, results: None
    keep_frames: bool = True

    def __post_init__(self) -> None:
        self.settings: LoopSettings = self.context.settings
        self.base, self.tasks, self.prior = self.context.base, self.context.tasks, self.context.prior
        self.trained = trainable_part(self.base, [task.instruction for task in self.tasks])
        # Layouts of its own: not the demonstrations', nor those that trained this base in an earlier run.
        stream = f"finetune {self.base.identity}"
        self.rounds = Rounds(self.tasks, self.rollouts, self.settings, self.seed, stream)
        self.evidence, self.reward = Evidence(self.tasks), Reward()

    def run(self) -> tuple[Policy, dict[str, Any]]:
        """The finetuned policy, and the results, whose `change` says on which tasks to use it.

        Carries on from the last snapshot in `directory`.
        """
        rounds = self.rounds
        if not self.settings.steps:
            return self.trained, self.results()
        with progress("steps", self.settings.steps) as update:
            self._open()
            saved = self._checkpoints_passed(rounds.curve[:-1])
            while True:
                self.on_round(rounds.curve)
                update(rounds.spent, _describe(rounds.curve[-1]))
                if rounds.is_over():
                    break
                if (passed := self._checkpoints_passed(rounds.curve)) > saved:
                    self.on_checkpoint(self.learner.policy(exploring=False), self.results())
                saved = passed
                summaries = self.play_round()
                episodes = (self.read(summary) for summary in summaries if summary.labelled)
                self.learn(episodes, own=is_learners(rounds.curve[-1]))
                self._drop_frames(summaries)
        outcome = self.finish()
        if self.checkpoints:
            self.on_checkpoint(*outcome)
        return outcome

    def opening_size(self) -> int:
        return min(self.settings.round_episodes, OPENING_EPISODES)

    def set_up(self, opening: Sequence[Episode], saved: Sequence[Point]) -> dict[str, torch.Tensor]:
        """Make the reward and the learner. Returns what a snapshot needs besides their optimisers."""
        known, steps = [*self.prior.episodes, *opening], self.settings.steps
        context = replace(
            self.context, base=self.trained, frames_at=self._frames_at, episodes=known, steps=steps
        )
        torch.manual_seed(derive_seed(self.seed, "discriminator"))
        self.reward = self.reward_type.create(context)
        torch.manual_seed(derive_seed(self.seed, self.learner_name))
        self.learner = self.learner_type(context, self.reward)
        self.rounds.curve[0]["learner"] = self.learner_name
        return self.learner.statistics | self.reward.statistics

    def play_round(self) -> list[Summary]:
        policy, size = self.learner.policy(exploring=True), self.settings.round_episodes
        summaries = self.rounds.play(policy, size, self.learner.prompt, self.next_tasks())
        self.weigh(summaries)
        return summaries

    def next_tasks(self) -> Sequence[Task]:
        return self.tasks

    def weigh(self, summaries: Sequence[Summary]) -> None:
        """Count the latest round as evidence."""
        *earlier, point = self.rounds.curve
        if BASE_TASKS in point:
            self.evidence.add_base(summaries)
        elif is_learners(point):
            last = max((number for number, each in enumerate(earlier) if is_learners(each)), default=0)
            self.evidence.add_tuned(summaries, newly_cloned=any(CLONED in each for each in earlier[last:]))

    def learn(self, episodes: Iterable[Episode], own: bool) -> None:
        curve, count = self.rounds.curve, 0
        for episode in episodes:
            self.learner.remember(episode, own)
            count += 1
        generator = torch.Generator().manual_seed(derive_seed(self.seed, "round", len(curve)))
        self.reward.learn(count, generator)
        curve[-1] |= self.learner.learn(generator)
        self._snapshot.save(curve)

    def restore_weights(self) -> None:
        self._snapshot.load()

    def finish(self) -> tuple[Policy, dict[str, Any]]:
        return self.learner.policy(exploring=False), self.results()

    def results(self) -> dict[str, Any]:
        totals, curve = score(self.rounds.played), self.rounds.curve
        return {
            "env_steps": totals["env_steps"],
            "reused_env_steps": self.prior.steps,
            CLONED: 0,
            DRAWN: 0,
            "simulator_help": [],
            "episodes": totals["episodes"],
            "errors": totals["errors"],
            "learner": self.learner_name if curve else None,
            "discriminator_updates": self.reward.updates,
            "change": self.evidence.change(self.evidence.latest, self.tasks),
            "curve": curve,
        }

    def read(self, summary: Summary) -> Episode:
        return self.rollouts.store.read(summary, "lazy" if self.rollouts.view.obs == "pixels" else False)

    def _open(self) -> None:
        """The first round is the base policy's: it is the rate to beat, and sets the normalisation."""
        path = self.directory / "learner.safetensors"
        saved = load_tensors(path)[1] if path.exists() else []
        size = max(self.settings.opening_episodes or self.opening_size(), len(self.tasks))
        summaries = self.rounds.play(self.base, saved[0]["played"] if saved else size, None, self.tasks)
        self.evidence.add_base(summaries)
        if not (opening := [self.read(summary) for summary in summaries if summary.labelled]):
            raise CtxrlError(f"every episode of the first round ended in error: {summaries[-1].error}")
        statistics, known = self.set_up(opening, saved), [*self.prior.episodes, *opening]
        self._snapshot = Snapshot(path, self.learner.optimizers | self.reward.optimizers, statistics)
        if saved:
            self._resume(saved, known)
        else:
            self.learn(known, own=False)
        self._drop_frames(self.rounds.played)

    def _resume(self, saved: Sequence[Point], known: Sequence[Episode]) -> None:
        """The weights come from the snapshot, and replay from the store."""
        later = []
        for point, summaries in self.rounds.resume(saved):
            self.weigh(summaries)
            later += [(summary, is_learners(point)) for summary in summaries if summary.labelled]
        self.restore_weights()
        for episode in known:
            self.learner.remember(episode, own=False, pending=False)
        for summary, own in later:
            self.learner.remember(self.read(summary), own, pending=False)

    def _frames_at(self, episode: Episode, rows: np.ndarray) -> np.ndarray:
        (task,) = (task for task in self.tasks if task.name == episode.summary.task)
        return self.rollouts.frames_at(task, episode, episode.obs_steps[rows])

    def _checkpoints_passed(self, curve: Sequence[Point]) -> int:
        """They are spread evenly over the steps or the iterations, whichever run out first."""
        steps = self.checkpoints * curve[-1]["env_steps"] // self.settings.steps if curve else 0
        rounds = self.checkpoints * (len(curve) - 1) // limit if (limit := self.settings.iterations) else 0
        return max(0, min(max(steps, rounds), self.checkpoints - 1))  # One is kept for the last round.

    def _drop_frames(self, summaries: Sequence[Summary]) -> None:
        """PPO never reads a round again, and its frames would fill a disk."""
        store = self.rollouts.store
        for summary in () if self.keep_frames else summaries:
            if summary.steps and not summary.dropped_frames:
                episode = without_frames(store.read(summary, images="lazy"))
                kept = {key: rows for key, rows in episode.decisions.items() if key not in TRANSITION}
                store.add(replace(episode, decisions=kept))


def _describe(point: Point) -> str:
    if LOOKED_BY in point:
        return f"(the {point[LOOKED_BY]} found {point['found']} successes)"
    note = f"{point['successes']} of the last {point['episodes']} succeeded"
    if BASE_TASKS in point:
        note += " for the base policy"
    if "pool_success_rate" in point:
        note += f"; pool {point['pool_success_rate']:.0%}, log-ratio offset {point['log_ratio_offset']:.1f}"
    return f"({note})"

"""Self-imitation: every success so far, under whatever prompt, is cloned under the original one."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ctxrl.core.episode import Episode, Summary
from ctxrl.core.finetune.context import PriorData
from ctxrl.core.methods.auto.layouts import MovedExamples, can_move
from ctxrl.core.methods.auto.settings import AutoSettings
from ctxrl.core.methods.cloning.training import Examples, clone
from ctxrl.core.nets.tensors import load_tensors
from ctxrl.core.nets.vision import compact_for
from ctxrl.core.protocols import CloneablePolicy, Policy, Task, encoder_of

log = logging.getLogger(__name__)

SHARES_OF_SUCCESSES = 3  # For each share of rehearsal.
# Cloning is repeated once there are this many times as many successes, and at least this many more.
# Moved to other layouts, one success is worth many, and each further one adds less.
GROWTH, GROWTH_IF_MOVED = (1.5, 5), (3, 1)
LAYOUTS_READ = 30  # Of the run's own episodes, for each task.
UPDATES_PER_TASK, MOST_UPDATES = 400, 1600
UNCLONED = -1
MOST_SUCCESSES = 200  # Of the run's own, for each task. From there on only RL changes the policy.


def clone_updates(settings: AutoSettings, tasks: Sequence[Task]) -> int:
    return settings.clone_updates or min(UPDATES_PER_TASK * len(tasks), MOST_UPDATES)


def _reads(policy: CloneablePolicy) -> tuple[set[str], object]:
    return set(policy.obs_keys), encoder_of(policy)


@dataclass
class SelfImitation:
    """Trains `policy` in place. Each cloning starts from its first weights, or overfitting would pile up."""

    policy: Policy
    prior: PriorData
    tasks: Sequence[Task]
    settings: AutoSettings
    seed: int
    directory: Path
    read: Callable[[Summary], Episode]

    def __post_init__(self) -> None:
        self.cloned = 0  # Episodes, in the latest cloning.
        self._active = isinstance(self.policy, CloneablePolicy)
        self._earlier = [each for each in self.prior.episodes if self.prior.worth_cloning(each.summary)]
        self._first_weights: list[torch.Tensor] = []
        self.generation = UNCLONED  # Otherwise, how many episodes the run had played at the latest cloning.
        if self._earlier and not self._active:
            log.info("this policy has no cloning loss, so RL begins at once")

    def is_waiting(self) -> bool:
        """Whether earlier stages left successes that have not been cloned yet."""
        return self._active and bool(self._earlier) and self.generation == UNCLONED

    def is_due(self, played: Sequence[Summary]) -> bool:
        own = sum(summary.success for summary in played)
        factor, gain = GROWTH_IF_MOVED if self._moves(self.policy) else GROWTH
        enough = len(self._earlier) + own >= max(factor * self.cloned, self.cloned + gain)
        return self._active and self.settings.reclone and enough and own <= MOST_SUCCESSES * len(self.tasks)

    def clone(self, played: Sequence[Summary], adapted: Policy) -> None:
        """`adapted` is the policy with whatever RL has added. Done before, this only restores its weights."""
        assert isinstance(adapted, CloneablePolicy) and isinstance(self.policy, CloneablePolicy)
        # A residual should be allowed for, but the pretraining data may hold only what the base reads.
        through = adapted if _reads(adapted) == _reads(self.policy) else self.policy
        weights = through.trainable_parameters()
        self._first_weights = self._first_weights or [each.detach().cpu().clone() for each in weights]
        self.rewind(UNCLONED)
        own = (self.read(summary) for summary in played if summary.success)
        successes = [*self._earlier, *(replace(each, obs=compact_for(through, each.obs)) for each in own)]
        self.cloned, self.generation = len(successes), len(played)
        log.info("cloning %d successes under the original prompt", self.cloned)
        rehearsal = self.prior.rehearsal
        counted = {each.summary for each in successes}
        shown = (each for each in rehearsal if self._demonstrates(each.summary))
        successes += [each for each in shown if each.summary not in counted]
        sources = [self._examples(successes, through, played)] * SHARES_OF_SUCCESSES
        sources += [Examples(rehearsal, through, "both")] if rehearsal else []
        path = self._snapshot(self.generation)
        clone(
            through,
            sources,
            clone_updates(self.settings, self.tasks),
            self.seed,
            path,
            self.settings,
            precise=True,
        )

    def rewind(self, generation: int) -> None:
        """Give the policy the weights that it had after that cloning."""
        if not self._first_weights:
            return
        assert isinstance(self.policy, CloneablePolicy)
        saved = {} if generation == UNCLONED else load_tensors(self._snapshot(generation))[0]
        for number, weight in enumerate(self.policy.trainable_parameters()):
            weight.detach().copy_(saved[f"policy.{number}"] if saved else self._first_weights[number])

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """The base policy, without a second copy in memory."""
        self.rewind(UNCLONED)
        yield
        self.rewind(self.generation)

    def tidy(self, keep: Iterable[int]) -> None:
        """Once the round is safe, only the latest cloning and those in `keep` can be needed."""
        needed = {self._snapshot(generation) for generation in (self.generation, *keep)}
        for path in set(self.directory.glob("cloning-*.safetensors")) - needed:
            path.unlink()

    def _moves(self, policy: Policy) -> bool:
        return (
            self.settings.move_layouts
            and isinstance(policy, CloneablePolicy)
            and can_move(policy, self.tasks)
        )

    def _examples(
        self, successes: Sequence[Episode], policy: CloneablePolicy, played: Sequence[Summary]
    ) -> Examples:
        if not self._moves(policy):
            return Examples(successes, policy, "original")
        early = [self.read(each) for each in played[: LAYOUTS_READ * len(self.tasks)] if each.labelled]
        return MovedExamples(successes, policy, self.tasks, [*self.prior.episodes, *early])

    def _demonstrates(self, summary: Summary) -> bool:
        ours = any(task.name == summary.task for task in self.tasks)
        return ours and summary.success and summary.prompt == summary.original_prompt

    def _snapshot(self, played: int) -> Path:
        return self.directory / f"cloning-{played}.safetensors"

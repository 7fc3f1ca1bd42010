"""Self-imitation: every success so far, under whatever prompt, is cloned under the original one."""

import contextlib
import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import torch

from ctxrl.core.episode import Episode, Summary, derive_seed
from ctxrl.core.methods.auto.examples import DrawnExamples, MovedExamples, can_draw, can_move, tells_poses
from ctxrl.core.methods.auto.settings import AutoSettings
from ctxrl.core.methods.auto.successes import Successes
from ctxrl.core.methods.cloning.training import Examples, Samples, clone
from ctxrl.core.nets.tensors import load_tensors
from ctxrl.core.nets.vision import compact_for, learns_to_see
from ctxrl.core.protocols import CloneablePolicy, Policy, Task, encoder_of
from ctxrl.core.rollout.engine import Rollouts

log = logging.getLogger(__name__)

SHARES_OF_SUCCESSES = 3  # For each share of rehearsal.
# Cloning is repeated once there are this many times as many successes, and at least this many more.
# Moved to other layouts, one success is worth many, and each further one adds less.
GROWTH, GROWTH_IF_MOVED = (1.5, 5), (3, 1)
GOOD_RATE = 0.85  # From here on, drawing and cloning again is not worth its time.
LAYOUTS_READ = 30  # Of the run's own episodes, for each task.
# For each task, and at most.
UPDATES, UPDATES_TO_SEE, DRAWN_FRAMES = (400, 1600), (2000, 6000), (4000, 20_000)
UNCLONED = -1
MOST_SUCCESSES = 200  # Of the run's own, for each task. From there on only RL changes the policy.


def clone_updates(settings: AutoSettings, policy: Policy, tasks: Sequence[Task]) -> int:
    each, most = UPDATES_TO_SEE if learns_to_see(policy) else UPDATES
    return settings.clone_updates or min(each * len(tasks), most)


def drawn_frames(settings: AutoSettings, policy: Policy, tasks: Sequence[Task]) -> int:
    """For each cloning. By default, no more than it will read."""
    if not (settings.moves_layouts and isinstance(policy, CloneablePolicy) and can_draw(policy, tasks)):
        return 0
    read = clone_updates(settings, policy, tasks) * (settings.clone_batch or policy.cloning_batch)
    return settings.drawn_frames or min(DRAWN_FRAMES[0] * len(tasks), DRAWN_FRAMES[1], read)


def _reads(policy: CloneablePolicy) -> tuple[set[str], object]:
    return set(policy.obs_keys), encoder_of(policy)


@dataclass
class SelfImitation:
    """Trains `policy` in place."""

    policy: Policy
    successes: Successes
    tasks: Sequence[Task]
    settings: AutoSettings
    seed: int
    directory: Path
    rollouts: Rollouts

    def __post_init__(self) -> None:
        policy = self.policy
        self.cloned = self.drawn = 0  # Episodes and frames, in the latest cloning.
        self.active = isinstance(policy, CloneablePolicy)
        self._draws = drawn_frames(self.settings, policy, self.tasks)
        movable = isinstance(policy, CloneablePolicy) and can_move(policy, self.tasks)
        self.moves = bool(self._draws) or (self.settings.moves_layouts and movable)
        # The base has learned its demonstrations already, but only where they were played.
        self._given = len(self.successes.earlier) + self.moves * len(self.successes.demonstrations)
        self._solved: set[str] = set()
        self._first_weights: list[torch.Tensor] = []
        self.generation = UNCLONED  # Otherwise, how many episodes the run had played at the latest cloning.
        if self._given and not self.active:
            log.info("this policy has no cloning loss, so RL begins at once")

    def is_waiting(self) -> bool:
        """Whether earlier stages left successes that have not been cloned yet."""
        return self.active and bool(self._given) and self.generation == UNCLONED

    def is_due(self, played: Sequence[Summary], recent_rate: float) -> bool:
        own = self.successes.count(played)
        factor, gain = GROWTH_IF_MOVED if self.moves else GROWTH
        enough = self._given + own >= max(factor * self.cloned, self.cloned + gain)
        enough &= not (self.drawn and recent_rate >= GOOD_RATE)
        enough |= self.moves and self.successes.solved(played) != self._solved
        return self.active and self.settings.reclone and enough and own <= MOST_SUCCESSES * len(self.tasks)

    def clone(self, played: Sequence[Summary], adapted: Policy) -> None:
        """`adapted` is the policy with whatever RL has added. Done before, this only restores its weights."""
        assert isinstance(adapted, CloneablePolicy) and isinstance(self.policy, CloneablePolicy)
        # A residual should be allowed for, but the pretraining data may hold only what the base reads.
        through = adapted if _reads(adapted) == _reads(self.policy) else self.policy
        weights = through.trainable_parameters()
        self._first_weights = self._first_weights or [each.detach().cpu().clone() for each in weights]
        if not self._draws:  # The same samples again would pile up overfitting. Drawn ones are always new.
            self.rewind(UNCLONED)
        self.cloned, self.generation = self._given + self.successes.count(played), len(played)
        self._solved = self.successes.solved(played)
        log.info("cloning %d successes under the original prompt", self.cloned)
        updates, path = clone_updates(self.settings, self.policy, self.tasks), self._snapshot(self.generation)
        with contextlib.ExitStack() as held:

            def new_file() -> IO[bytes]:
                return held.enter_context(tempfile.TemporaryFile(dir=self.directory))

            sources = self._sources(through, played, new_file)
            clone(through, sources, updates, self.seed, path, self.settings, precise=True)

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

    def _sources(
        self, policy: CloneablePolicy, played: Sequence[Summary], new_file: Callable[[], IO[bytes]]
    ) -> list[Samples]:
        """One for each share of a batch."""
        prior, own = self.successes.prior, self.successes.own(played)
        if not self._draws:
            own = (replace(each, obs=compact_for(policy, each.obs)) for each in own)
        episodes = [*self.successes.earlier, *own, *self.successes.demonstrations]
        posed = [each for each in episodes if self.moves and (tells_poses(each) or not self._draws)]
        early = [each for each in played[: LAYOUTS_READ * len(self.tasks)] if each.labelled and posed]
        seen, rehearsal = [*prior.episodes, *map(self.successes.read, early)], prior.rehearsal

        def draw(successes: Sequence[Episode], tasks: Sequence[Task], frames: int) -> Samples:
            seed, file = derive_seed(self.seed, self.generation), new_file()
            drawn = DrawnExamples(successes, policy, tasks, seen, frames, seed, self.rollouts, file)
            self.drawn += drawn.frames
            return drawn

        self.drawn = 0
        sources: list[Samples]
        if not posed:
            sources = [Examples(episodes, policy, "original")] * SHARES_OF_SUCCESSES
        elif not self._draws:
            sources = [MovedExamples(posed, policy, self.tasks, seen)] * SHARES_OF_SUCCESSES
        else:
            sources = [draw(posed, self.tasks, self._draws)] * SHARES_OF_SUCCESSES
            if others := [each for each in episodes if not tells_poses(each)]:
                sources[-1] = Examples(others, policy, "original")
            if learns_to_see(policy) and (namesakes := self._namesakes()):
                # With one task in drafts and the other in exact frames, that is what it would tell them by.
                sources.append(draw(namesakes, prior.rehearsed_tasks, self._draws // SHARES_OF_SUCCESSES))
                rehearsal = [*rehearsal, *episodes]
        return [*sources, Examples(rehearsal, policy, "both")] if rehearsal else sources

    def _namesakes(self) -> list[Episode]:
        """The rehearsed successes of other tasks that have the instruction of one of these."""
        prior, words = self.successes.prior, {task.instruction for task in self.tasks}
        names = {task.name for task in prior.rehearsed_tasks if task.scene and task.instruction in words}
        names -= {task.name for task in self.tasks}
        return [each for each in prior.rehearsal if each.summary.task in names and tells_poses(each)]

    def _snapshot(self, played: int) -> Path:
        return self.directory / f"cloning-{played}.safetensors"

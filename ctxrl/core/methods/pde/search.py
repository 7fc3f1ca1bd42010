"""PDE's discovery stage (arXiv 2607.08837): try prompts on a frozen policy, and pool those that succeed."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

import numpy as np

from ctxrl.core.episode import Plan, Summary
from ctxrl.core.errors import UsageError
from ctxrl.core.methods.pde.settings import SearchSettings
from ctxrl.core.protocols import Clip, Policy, Supervisor, Task, Trial, WatchingSupervisor, check_prompt
from ctxrl.core.rollout.engine import Rollouts
from ctxrl.core.utils.background import in_background
from ctxrl.core.utils.progress import progress

log = logging.getLogger(__name__)

ROLLOUTS = {"halving": 2, "paper": 10}
ENOUGH = {"halving": 20, "paper": math.inf}
GOOD_RATE = 0.7  # With a prompt this good, more of its successes are cheaper than looking for a better one.
PROVEN_EPISODES = 12
FRAMES = 8


def expected_rate(trial: Trial) -> float:
    """The posterior mean under Beta(½, 1): most wordings do not work."""
    return (trial.successes + 0.5) / (trial.episodes + 1.5)


def ranked(history: Sequence[Trial]) -> list[Trial]:
    return sorted(history, key=expected_rate, reverse=True)


def pool(history: Sequence[Trial]) -> list[Trial]:
    """The prompts with any success, best first."""
    return [trial for trial in ranked(history) if trial.successes > 0]


@dataclass
class Search:
    """One task's search. Run again, it finds its episodes in the store and so pays for none twice."""

    task: Task
    policy: Policy
    supervisor: Supervisor | None
    rollouts: Rollouts
    settings: SearchSettings
    seed: int
    played: list[Summary] = field(default_factory=list)
    exhausted: bool = False  # It stopped for want of a new prompt that the policy can take.
    _summaries: dict[str, Future[str]] = field(default_factory=dict)

    def run(self, given: Sequence[str] = ()) -> list[Trial]:
        """Every prompt tried, in order. `given` makes up the first round."""
        settings = self.settings
        rollouts = settings.rollouts or ROLLOUTS[settings.preset]
        self._meet([self.task.instruction], rollouts)
        given = [prompt for prompt in given if prompt != self.task.instruction]
        with progress("rounds", settings.rounds) as update:
            for number in range(settings.rounds):
                if self._good_enough() and not given:
                    break
                prompts, given = given or self._propose(), []
                if settings.preset == "halving" and (prompts or pool(self._counts())):
                    self._halve(prompts, rollouts)
                elif prompts:
                    for prompt in prompts:  # One at a time, so that each summary overlaps the next rollouts.
                        self._meet([prompt], rollouts)
                else:
                    self.exhausted = True
                    break
                successes = sum(summary.success for summary in self.played)
                update(number + 1, f"({successes} successes in {len(self.played)} episodes)")
        if self._good_enough() and not (settings.enough or settings.min_pool):
            self._prove_leader(rollouts)
        return self._history()

    def _prove_leader(self, rollouts: int) -> None:
        """A lead on few episodes is partly luck, so the best prompt must hold it over more."""
        for _ in range(PROVEN_EPISODES):
            leaders = pool(self._counts())[:1]
            if leaders and leaders[0].episodes < PROVEN_EPISODES:
                self._play([leaders[0].prompt], rollouts)

    def _halve(self, prompts: Sequence[str], rollouts: int) -> None:
        """Successive halving. Earlier rounds' prompts compete too, so an unlucky start is not final."""
        self._meet(prompts, rollouts)
        for width, episodes in ((math.ceil(self.settings.candidates / 2), rollouts), (1, 2 * rollouts)):
            if not self._good_enough():
                self._play([trial.prompt for trial in ranked(self._counts())[:width]], episodes)

    def _good_enough(self) -> bool:
        if self.settings.min_pool and len(pool(self._counts())) >= self.settings.min_pool:
            return True
        enough = self.settings.enough or (
            math.inf if self.settings.min_pool else ENOUGH[self.settings.preset]
        )
        return sum(summary.success for summary in self.played) >= enough

    def _propose(self) -> list[str]:
        settled = any(expected_rate(trial) >= GOOD_RATE for trial in self._counts())
        if not self.supervisor or (
            settled and self.settings.preset == "halving" and not self.settings.min_pool
        ):
            return []
        usable = []
        for prompt in self.supervisor.propose(self.task, self._history(), self.settings.candidates):
            try:
                check_prompt(self.policy, prompt)
                usable.append(prompt)
            except UsageError as error:
                log.warning("skipping a proposal: %s", error)
        return usable

    def _meet(self, prompts: Sequence[str], episodes: int) -> None:
        """Try prompts for the first time, and have the supervisor say what each did."""
        summaries = self._play(prompts, episodes)
        if isinstance(self.supervisor, WatchingSupervisor):
            for prompt in prompts:
                if clips := self._clips([summary for summary in summaries if summary.prompt == prompt]):
                    self._summaries[prompt] = in_background(
                        self.supervisor.summarise, self.task, prompt, clips
                    )
                    if self.rollouts.real_time:
                        self._summaries[prompt].result()

    def _play(self, prompts: Sequence[str], episodes: int) -> list[Summary]:
        # Every prompt's k-th episode has the same start, so that differences come from the words.
        earlier = Counter(summary.prompt for summary in self.played)
        starts = [(prompt, earlier[prompt] + number) for prompt in prompts for number in range(episodes)]
        # Not the layouts that the policy was trained on, which would flatter every prompt.
        task, stream = self.task.within(self.settings.time_limit), f"search {self.policy.identity}"
        plans = [
            Plan(task, index, self.seed, prompt, layout=layout, stream=stream)
            for index, (prompt, layout) in enumerate(starts, len(self.played))
        ]
        # Later choices rest on these outcomes, so even an error must stay as it is on resuming.
        summaries = self.rollouts.run(plans, self.policy, retry_stored_errors=False)
        self.played += summaries
        for trial in self._counts():
            if trial.prompt in prompts:
                log.info("%3d/%-3d %s", trial.successes, trial.episodes, trial.prompt)
        return summaries

    def _clips(self, summaries: Sequence[Summary]) -> list[Clip]:
        """One episode of each outcome."""
        chosen = {summary.success: summary for summary in reversed(summaries) if summary.labelled}
        clips = []
        for success, summary in chosen.items():
            moments = np.linspace(0, summary.steps - 1, FRAMES).round().astype(int)
            episode = self.rollouts.store.read(summary, images=True)
            clips.append(Clip(self.rollouts.frames_at(self.task, episode, moments), success))
        return clips

    def _counts(self) -> list[Trial]:
        outcomes: dict[str, list[bool]] = {}
        for summary in self.played:
            if summary.labelled:
                outcomes.setdefault(summary.prompt, []).append(summary.success)
        return [Trial(self.task.name, prompt, sum(found), len(found)) for prompt, found in outcomes.items()]

    def _history(self) -> list[Trial]:
        """The counts with their summaries, once those have arrived."""
        sentences = {prompt: summary.result() for prompt, summary in self._summaries.items()}
        return [replace(trial, summary=sentences.get(trial.prompt, "")) for trial in self._counts()]

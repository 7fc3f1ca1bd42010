"""The `offline` proposer. It is not a VLM: it never sees a frame, only words and success counts.

Candidates are the policy's training instructions, and edits of those, of the task's instruction and of
whatever has succeeded. A Gaussian process over their words picks the ones most worth trying.
"""

import re
from collections.abc import Sequence

import numpy as np

from ctxrl.backends.vlms.rewording import FILLERS, concepts, variations
from ctxrl.core.protocols import Task, Trial

SOURCES = 8  # How many of the training instructions nearest to the task are edited.
MOST_CANDIDATES = 2000
FAMILIARITY = 0.15  # A policy follows the sentences that it was trained on better than any others.
SPREAD = 0.3  # Prior deviation of a prompt's success rate.
OPTIMISM = 0.5  # In deviations.


class OfflineProposer:
    def __init__(self, instructions: Sequence[str]) -> None:
        self._familiar = frozenset(instructions)

    def propose(self, task: Task, history: Sequence[Trial], count: int) -> list[str]:
        tried = [trial.prompt for trial in history]
        prompts = tried + self._candidates(task, history)
        mean = np.array([self._prior(prompt, task) for prompt in prompts])
        covariance = SPREAD**2 * _likeness(prompts)

        def observe(number: int, rate: float, episodes: int) -> None:
            gain = covariance[number] / (covariance[number, number] + 0.1 / episodes)
            mean[:] += gain * (rate - mean[number])
            covariance[:] -= np.outer(gain, covariance[number])

        for number, trial in enumerate(history):
            observe(number, trial.successes / trial.episodes, trial.episodes)
        untried = list(range(len(tried), len(prompts)))
        chosen: list[str] = []
        while untried and len(chosen) < count:
            hope = mean + OPTIMISM * np.sqrt(covariance.diagonal())
            best = untried.pop(int(hope[untried].argmax()))
            chosen.append(prompts[best])
            observe(best, mean[best], 1)  # Its neighbours would teach little more, so the rest spread out.
        return chosen

    def _candidates(self, task: Task, history: Sequence[Trial]) -> list[str]:
        def by_prior(prompts: set[str] | frozenset[str]) -> list[str]:
            return sorted(prompts, key=lambda prompt: (-self._prior(prompt, task), len(prompt), prompt))

        nouns = [*task.nouns, *(name for whole, part in task.parts for name in (part, f"{whole} {part}"))]
        sources = {trial.prompt for trial in history if trial.successes}
        sources |= {*variations(task.instruction, nouns), *by_prior(self._familiar)[:SOURCES]}
        edited = {edit for source in sources for edit in variations(source, nouns)}
        untried = (sources | edited | self._familiar) - {trial.prompt for trial in history}
        return by_prior(untried)[:MOST_CANDIDATES]

    def _prior(self, prompt: str, task: Task) -> float:
        """A first guess at the success rate: high if the prompt asks for the same deed on the same things."""
        (deeds, things), (wanted_deeds, wanted_things) = concepts(prompt), concepts(task.instruction)
        for whole, part in task.parts:
            if part in things - wanted_things and whole in wanted_things:  # A part may stand for its whole.
                things = things - {part} | {whole}
        overlap = 0.2 * _overlap(deeds, wanted_deeds) + 0.2 * _overlap(things, wanted_things)
        return overlap + FAMILIARITY * (prompt in self._familiar)


def _overlap(first: frozenset[str], second: frozenset[str]) -> float:
    return len(first & second) / max(1, len(first | second))


def _likeness(prompts: Sequence[str]) -> np.ndarray:
    """Correlations [prompts, prompts]: the cosine of their sets of words, with some independence left."""
    words = [set(re.findall(r"\w+", prompt.lower())) - FILLERS for prompt in prompts]
    vocabulary = sorted(set().union(*words))
    counts = np.array([[word in used for word in vocabulary] for used in words], float)
    directions = counts / np.linalg.norm(counts, axis=1, keepdims=True).clip(min=1)
    return 0.8 * directions @ directions.T + 0.2 * np.eye(len(prompts))

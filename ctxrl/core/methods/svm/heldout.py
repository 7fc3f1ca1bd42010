"""Training the discriminator offline, and scoring it on episodes that it never saw."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.special import expit

from ctxrl.core.episode import Episode, derive_seed
from ctxrl.core.errors import UsageError
from ctxrl.core.methods.svm.reward import FORMS, Discriminator, SvmReward
from ctxrl.core.methods.svm.settings import HeldoutSettings
from ctxrl.core.protocols import Encoder
from ctxrl.core.utils.progress import progress

log = logging.getLogger(__name__)

UPDATES_PER_REPORT = 50
CALIBRATION_BINS = 10
NO_BETTER = 0.02  # In AUC.


@dataclass(frozen=True)
class Trace:
    """The discriminator along one held-out episode."""

    task: str
    episode: int
    success: bool
    steps: list[int]
    logits: list[float]


def require_successes(episodes: Sequence[Episode]) -> None:
    if not any(episode.summary.success for episode in episodes):
        raise UsageError(
            f"no successes among {len(episodes)} episodes, so there is nothing to match; "
            "find some with 'ctxrl search-prompts'"
        )


def train_discriminator(
    episodes: Sequence[Episode], encoder: Encoder | None, settings: HeldoutSettings, seed: int
) -> tuple[Discriminator, list[Trace], dict[str, Any]]:
    training, heldout = split(episodes, settings.holdout, np.random.default_rng(derive_seed(seed, "split")))
    torch.manual_seed(derive_seed(seed, "discriminator"))
    discriminator = Discriminator.untrained(training, encoder, settings)
    reward, generator = SvmReward(discriminator, settings), torch.Generator().manual_seed(seed)
    for episode in training:
        reward.add_episode(episode)
    with progress("discriminator", settings.updates) as update:
        for done in range(0, settings.updates, UPDATES_PER_REPORT):
            reward.fit(min(UPDATES_PER_REPORT, settings.updates - done), generator)
            update(reward.updates, "")

    traces = []
    for episode in heldout:
        summary, logits = episode.summary, discriminator(discriminator.inputs(episode)).tolist()
        traces.append(Trace(summary.task, summary.index, summary.success, episode.obs_steps.tolist(), logits))
    scores = score_traces(traces, settings)
    if not reward.updates:  # A good policy's pipeline should not break for want of a failure.
        log.warning("no task has both successes and failures: the discriminator is untrained until one fails")
    elif scores["heldout_auc"] is None:
        log.warning("no held-out score: that takes successes and failures of one task on several layouts")
    elif scores["heldout_auc"] < scores["time_only_auc"] + NO_BETTER:
        log.warning(
            "the time alone predicts as well as the discriminator (AUC %.2f against %.2f), because failures "
            "run longer; collect more episodes before relying on this reward",
            *(scores["time_only_auc"], scores["heldout_auc"]),
        )
    counts = {"training_episodes": len(training), "heldout_episodes": len(heldout), "updates": reward.updates}
    return discriminator, traces, scores | counts


def score_traces(traces: Sequence[Trace], settings: HeldoutSettings) -> dict[str, Any]:
    """Within each task: across tasks, knowing which one is easier would pass for skill."""
    tasks: dict[str, tuple[list[Trace], list[Trace]]] = defaultdict(lambda: ([], []))
    for trace in traces:
        tasks[trace.task][trace.success].append(trace)

    def mean(measure: Callable[[np.ndarray, np.ndarray], float], field: str = "logits") -> float | None:
        found = [
            measure(*(np.concatenate([getattr(trace, field) for trace in group]) for group in classes))
            for classes in tasks.values()
            if all(classes)
        ]
        return float(np.mean(found)) if found else None

    def clipped(*classes: np.ndarray) -> float:
        bonuses = FORMS[settings.svm_form](torch.from_numpy(np.concatenate(classes)))
        return (bonuses.abs() > settings.svm_clip).double().mean().item()

    return {
        "heldout_auc": mean(auc),
        "time_only_auc": mean(lambda failed, succeeded: auc(-failed, -succeeded), "steps"),
        "calibration_error": mean(calibration_error),
        "clipped_share": mean(clipped),
    }


def split(
    episodes: Sequence[Episode], share: float, rng: np.random.Generator
) -> tuple[list[Episode], list[Episode]]:
    """Hold out whole layouts, since a layout that was trained on gives its outcome away.

    Of each task and outcome it aims at `share`, and never takes more than half unless `share` asks for that.
    """
    tasks: dict[str, dict[object, list[Episode]]] = defaultdict(lambda: defaultdict(list))
    for number, episode in enumerate(episodes):
        # An imported episode has no seed.
        tasks[episode.summary.task][episode.summary.seed or ("own", number)].append(episode)
    training, heldout = [], []
    for layouts in (list(found.values()) for found in tasks.values()):
        outcomes = [np.bincount([each.summary.success for each in layout], minlength=2) for layout in layouts]
        totals, taken = np.sum(outcomes, axis=0), np.zeros(2)
        wanted = np.minimum(totals - 1, np.maximum(1, np.round(share * totals))).clip(min=0)
        for number in rng.permutation(len(layouts)):
            helps = ((taken < wanted) & (outcomes[number] > 0)).any()
            if helps and (taken + outcomes[number] <= np.maximum(wanted, totals // 2)).all():
                taken += outcomes[number]
                heldout += layouts[number]
            else:
                training += layouts[number]
    return training, heldout


def auc(negatives: np.ndarray, positives: np.ndarray) -> float:
    """The chance that a positive outscores a negative, with ties counting half."""
    ordered = np.sort(negatives)
    beaten = np.searchsorted(ordered, positives, "left") + np.searchsorted(ordered, positives, "right")
    return float(beaten.mean() / (2 * len(negatives)))


def calibration_error(negatives: np.ndarray, positives: np.ndarray) -> float:
    """The mean gap between f and the share of successes, over bins of f, with classes weighted equally."""
    gaps = np.zeros(CALIBRATION_BINS)
    for label, logits in enumerate((negatives, positives)):
        f = expit(logits)
        gaps += np.histogram(f, CALIBRATION_BINS, (0, 1), weights=(label - f) / (2 * len(f)))[0]
    return float(np.abs(gaps).sum())

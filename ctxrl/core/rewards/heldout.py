"""Training the discriminator offline, and scoring it on episodes that it never saw."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ctxrl.core.episode import Episode, derive_seed
from ctxrl.core.errors import UsageError
from ctxrl.core.progress import progress
from ctxrl.core.rewards.svm import Discriminator, SvmReward
from ctxrl.core.settings import DiscriminatorSettings

log = logging.getLogger(__name__)

UPDATES_PER_REPORT = 50


def require_successes(episodes: Sequence[Episode]) -> None:
    if not any(episode.summary.success for episode in episodes):
        raise UsageError(
            f"no successes among {len(episodes)} episodes, so there is nothing to match; "
            "find some with 'ctxrl search-prompts'"
        )


def train_discriminator(
    episodes: Sequence[Episode], settings: DiscriminatorSettings, seed: int
) -> tuple[Discriminator, dict[str, Any]]:
    training, heldout = split(episodes, settings.holdout, np.random.default_rng(derive_seed(seed, "split")))
    discriminator = Discriminator.untrained(training, seed)
    reward, generator = SvmReward(discriminator), torch.Generator().manual_seed(seed)
    for episode in training:
        reward.file(episode)
    with progress("discriminator", settings.updates) as update:
        for done in range(0, settings.updates, UPDATES_PER_REPORT):
            reward.fit(min(UPDATES_PER_REPORT, settings.updates - done), generator)
            update(int(discriminator.updates), "")

    # Scored within each task: across tasks, knowing which one is easier would pass for skill.
    logits: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    for episode in heldout:
        scored = discriminator(discriminator.inputs(episode)).tolist()
        logits[episode.summary.task][episode.summary.success].extend(scored)
    areas = [auc(np.array(low), np.array(high)) for low, high in logits.values() if low and high]
    if not discriminator.updates:  # A good policy's pipeline should not break for want of a failure.
        log.warning("no task has both successes and failures: the discriminator is untrained until one fails")
    elif not areas:
        log.warning("no held-out score: that takes two successes and two failures of one task")
    return discriminator, {
        "heldout_auc": float(np.mean(areas)) if areas else None,
        "training_episodes": len(training),
        "heldout_episodes": len(heldout),
        "updates": int(discriminator.updates),
    }


def split(
    episodes: Sequence[Episode], share: float, rng: np.random.Generator
) -> tuple[list[Episode], list[Episode]]:
    """Hold out whole episodes of each task and outcome, always leaving one to train on."""
    groups = defaultdict(list)
    for episode in episodes:
        groups[episode.summary.task, episode.summary.success].append(episode)
    training, heldout = [], []
    for group in groups.values():
        count = min(len(group) - 1, max(1, round(share * len(group))))
        shuffled = [group[number] for number in rng.permutation(len(group))]
        heldout += shuffled[:count]
        training += shuffled[count:]
    return training, heldout


def auc(negatives: np.ndarray, positives: np.ndarray) -> float:
    """The chance that a positive outscores a negative, with ties counting half."""
    ordered = np.sort(negatives)
    beaten = np.searchsorted(ordered, positives, "left") + np.searchsorted(ordered, positives, "right")
    return float(beaten.mean() / (2 * len(negatives)))

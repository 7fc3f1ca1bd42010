"""Behaviour cloning, for any policy with a cloning loss."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
import torch

from ctxrl.core.episode import Episode, derive_seed
from ctxrl.core.errors import CtxrlError, UsageError
from ctxrl.core.methods.cloning.settings import CloningSettings
from ctxrl.core.nets.tensors import Snapshot
from ctxrl.core.nets.vision import compact_for
from ctxrl.core.protocols import CloneablePolicy, CloningBatch, history_of
from ctxrl.core.utils.frames import concatenate
from ctxrl.core.utils.progress import progress
from ctxrl.core.utils.threads import coarse_products

WARM_UP = 0.03
SECONDS_BETWEEN_SNAPSHOTS = 20
# The quickest quarter of a task's successes count fully, and one that took twice as long is left out.
BRISK_SHARE, BRISKNESS, MOST_COPIES = 0.25, 6, 16


# Which words go with a step: the prompt that was sent, its sub-step's caption, either at random, or the
# task's own instruction.
Labels = Literal["prompts", "captions", "both", "original"]


def briskness(successes: Sequence[Episode]) -> np.ndarray:
    """What each step of each success is worth, from 0 to 1. A slow one stalled or fumbled on its way."""
    tasks = np.array([each.summary.task for each in successes])
    steps = np.array([each.summary.steps for each in successes])
    brisk = {task: np.quantile(steps[tasks == task], BRISK_SHARE) for task in set(tasks)}
    return np.minimum(np.array([brisk[task] for task in tasks]) / steps, 1) ** BRISKNESS


class Samples(Protocol):
    prompts: Sequence[str]

    def prepare(self) -> None:
        """Do any slow work that `sample` needs. A finished cloning never asks."""

    def sample(self, size: int, rng: np.random.Generator) -> CloningBatch: ...


class Examples:
    """Each observation of some episodes, with the actions that followed it and the words for them.

    Under their "original" instructions tasks get equal shares, or the easy ones would crowd out the rest.
    """

    def __init__(self, episodes: Sequence[Episode], policy: CloneablePolicy, labels: Labels = "both") -> None:
        for episode in episodes:
            if policy.action_convention not in (None, convention := episode.summary.action_convention):
                raise UsageError(
                    f"a store acts in {convention!r}, but the policy in {policy.action_convention!r}"
                )
            if missing := sorted(set(policy.obs_keys) - set(episode.obs)):
                raise UsageError(
                    f"the policy needs {missing}, which a store lacks; collect with --obs pixels"
                )
            if history_of(policy) and len(episode.obs_steps) < len(episode.actions):
                raise UsageError(
                    "the policy reads consecutive steps, but a store holds frames only of some; "
                    "export it with --format lerobot and import that, which fills them in"
                )
        self._history = history_of(policy)
        self._rows_before = np.concatenate([np.arange(len(episode.obs_steps)) for episode in episodes])
        parts = [
            compact_for(policy, {key: episode.obs[key] for key in policy.obs_keys}) for episode in episodes
        ]
        self.obs = {key: concatenate([part[key] for part in parts]) for key in policy.obs_keys}
        self.actions = np.concatenate(
            [episode.chunks(policy.horizon) for episode in episodes], dtype=np.float32
        )
        words = [_words(episode, step, labels) for episode in episodes for step in episode.obs_steps]
        self.labels = np.array(words, object)  # [rows, 2], of which a sample takes either.
        self.prompts: Sequence[str] = sorted(set(self.labels.flat))
        names = [episode.summary.task if labels == "original" else "" for episode in episodes]
        groups = np.repeat(
            np.unique(names, return_inverse=True)[1], [len(each.obs_steps) for each in episodes]
        )
        rows = np.arange(len(groups))
        if labels == "original":
            copies = np.rint(MOST_COPIES * briskness(episodes)).astype(int)
            rows = np.repeat(rows, np.repeat(copies, [len(each.obs_steps) for each in episodes]))
        self._grouped_rows = rows[np.argsort(groups[rows], kind="stable")]
        self._group_sizes = np.bincount(groups[rows])

    def prepare(self) -> None:
        pass

    def sample(self, size: int, rng: np.random.Generator) -> CloningBatch:
        sizes = self._group_sizes
        groups = rng.integers(len(sizes), size=size)
        return self.batch(
            self._grouped_rows[(sizes.cumsum() - sizes)[groups] + rng.integers(sizes[groups])], rng
        )

    def batch(self, rows: np.ndarray, rng: np.random.Generator) -> CloningBatch:
        prompts = self.labels[rows, rng.integers(2, size=len(rows))].tolist()
        obs = {key: values[rows] for key, values in self.obs.items()}
        for back in range(1, self._history + 1):
            earlier = rows - np.minimum(back, self._rows_before[rows])
            obs |= {f"{key}/-{back}": values[earlier] for key, values in self.obs.items()}
        return CloningBatch(obs, prompts, self.actions[rows])


def _words(episode: Episode, step: int, labels: Labels) -> tuple[str, str]:
    prompt = episode.summary.prompt
    caption = episode.captions[step] if episode.captions else prompt
    choices = {
        "prompts": [prompt],
        "captions": [caption],
        "both": [prompt, caption],
        "original": [episode.summary.original_prompt],
    }[labels]
    return choices[0], choices[-1]


def clone(
    policy: CloneablePolicy,
    sources: Sequence[Samples],
    updates: int,
    seed: int,
    snapshot_path: Path,
    settings: CloningSettings,
    precise: bool = False,
) -> float:
    """Train on equal shares of each source, resuming from the snapshot if any. Returns the final loss."""
    policy.learn_instructions(sorted({prompt for source in sources for prompt in source.prompts}))
    parameters = policy.trainable_parameters()
    optimizer = torch.optim.AdamW(parameters, betas=(0.9, 0.95), weight_decay=0.01, fused=True)
    snapshot = Snapshot(snapshot_path, {"policy": optimizer}, {})
    done, mean_loss = snapshot.load() or (0, 0.0)
    for source in sources if done < updates else ():
        source.prepare()
    rate, next_save = settings.clone_rate or policy.cloning_rate, time.monotonic() + SECONDS_BETWEEN_SNAPSHOTS
    with progress("cloning", updates) as update, coarse_products():
        for step in range(done, updates):
            step_seed = derive_seed(seed, "cloning", step)
            rng = np.random.default_rng(step_seed)
            share = max(1, (settings.clone_batch or policy.cloning_batch) // len(sources))
            batch = _join([source.sample(share, rng) for source in sources], precise)
            loss = policy.cloning_loss(batch, torch.Generator().manual_seed(step_seed))
            if not loss.isfinite():
                raise CtxrlError(f"the cloning loss is not finite at update {step}")
            optimizer.param_groups[0]["lr"] = rate * _schedule((step + 0.5) / updates)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
            optimizer.step()

            mean_loss += (loss.item() - mean_loss) / min(step + 1, 50)
            update(step + 1, f"(loss {mean_loss:.3f})")
            if (now := time.monotonic()) > next_save or step + 1 == updates:
                snapshot.save((step + 1, mean_loss))
                # A large model's snapshot takes long, and must stay a small share of the run.
                next_save = now + SECONDS_BETWEEN_SNAPSHOTS * max(1, time.monotonic() - now)
    return mean_loss


def _schedule(fraction: float) -> float:
    return min(fraction / WARM_UP, 0.5 + 0.5 * math.cos(math.pi * fraction))


def _join(batches: Sequence[CloningBatch], precise: bool) -> CloningBatch:
    return CloningBatch(
        {key: np.concatenate([batch.obs[key] for batch in batches]) for key in batches[0].obs},
        [prompt for batch in batches for prompt in batch.prompts],
        np.concatenate([batch.actions for batch in batches]),
        precise,
    )

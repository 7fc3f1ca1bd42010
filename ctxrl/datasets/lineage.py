"""What a later stage finds by following an artifact's parents."""

import contextlib
import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ctxrl.core.episode import Episode, Summary
from ctxrl.core.errors import UsageError
from ctxrl.core.protocols import is_image
from ctxrl.datasets.artifact import Artifact
from ctxrl.datasets.index import IndexedStore
from ctxrl.datasets.store import Store

Listed = tuple[Store, Summary]


def policy_spec(artifact: Artifact) -> str | None:
    """The policy that an artifact is, or that produced its episodes, as `--policy` would name it."""
    if artifact.manifest.kind == "policy":
        return str(artifact.path)
    if parents := artifact.parents("policy"):
        return str(parents[0].path)
    specs = {policy_spec(store) for store in artifact.parents("store")} - {"scripted", None}
    if len(specs) > 1:
        raise UsageError(
            f"the stores behind {artifact.path} come from several policies; name one with --policy"
        )
    return specs.pop() if specs else artifact.manifest.settings.get("policy")


def task_names(artifact: Artifact) -> list[str]:
    return artifact.manifest.settings.get("task", [])


def inherited_setting(artifact: Artifact, name: str) -> Any:
    """The artifact's own, or else that of the first store that it was made from."""
    if name in artifact.manifest.settings:
        return artifact.manifest.settings[name]
    with contextlib.suppress(UsageError):  # A policy runs without its parents.
        return next((inherited_setting(store, name) for store in artifact.parents("store")), None)
    return None


def training_stores(policy: Artifact) -> list[Artifact]:
    """The stores that a policy and its ancestors learned from, a finetune's own episodes included."""
    inherited = [store for parent in policy.parents("policy") for store in training_stores(parent)]
    return [*inherited, *policy.parents("store"), *_own_episodes(policy)]


def finetuning_stores(policy: Artifact) -> list[Artifact]:
    """Those among them that finetuning has used, as far as they are still there. The newest come last."""
    if policy.manifest.command != "finetune":
        return []
    found: list[Artifact] = []
    with contextlib.suppress(UsageError):
        found += [store for parent in policy.parents("policy") for store in finetuning_stores(parent)]
    with contextlib.suppress(UsageError):
        found += policy.parents("store")
    return [*found, *_own_episodes(policy)]


def _own_episodes(policy: Artifact) -> list[Artifact]:
    return [policy] if Store(policy.path).directory.is_dir() else []


def training_episodes(
    stores: Sequence[Artifact], images: bool = False, successes_only: bool = False
) -> list[Episode]:
    return [read_checked(*listed, images) for listed in learnable(stores, successes_only)]


def learnable(stores: Sequence[Artifact], successes_only: bool = False) -> list[Listed]:
    """The episodes that may be learned from, once each: no errors, and none from an evaluation."""
    listed: list[Listed] = []
    for artifact in {artifact.path: artifact for artifact in stores}.values():
        store = open_store(artifact)
        summaries = store.summaries()
        if any(summary.evaluation for summary in summaries):
            raise UsageError(
                f"{artifact.path} is an evaluation, and its start states are never trained on; "
                "use a store from collect or search-prompts"
            )
        listed += [(store, summary) for summary in summaries]
    wanted = [
        (store, summary)
        for store, summary in _distinct(listed)
        if (summary.success if successes_only else summary.labelled)
    ]
    require_one_convention(summary for _, summary in wanted)
    return wanted


def _distinct(listed: Sequence[Listed]) -> list[Listed]:
    """Of an episode's copies, the one whose label was corrected most. Only lookalikes are read to tell."""

    def outline(summary: Summary) -> tuple[object, ...]:
        return summary.task, summary.seed, summary.steps, summary.prompt, summary.policy

    lookalikes = Counter(outline(summary) for _, summary in listed)
    copies: dict[object, list[Listed]] = defaultdict(list)
    for store, summary in listed:
        content = _digest(store.read(summary, "lazy")) if lookalikes[outline(summary)] > 1 else None
        copies[outline(summary), content].append((store, summary))
    return [max(found, key=lambda copy: (copy[1].corrections, copy[1].labelled)) for found in copies.values()]


def _digest(episode: Episode) -> bytes:
    """A real camera never repeats a frame, so one is enough to tell two episodes apart."""
    obs = [rows[:1] if is_image(key) else rows for key, rows in sorted(episode.obs.items())]
    return hashlib.sha256(
        b"".join(rows.tobytes() for rows in (episode.actions, episode.states, *obs))
    ).digest()


def read_checked(store: Store, summary: Summary, images: bool) -> Episode:
    """With lazy frames. One NaN would turn every weight that learns from it into NaN."""
    episode = store.read(summary, "lazy" if images else False)
    for key, rows in {"actions": episode.actions, **episode.obs}.items():
        if not is_image(key) and not np.isfinite(rows).all():
            raise UsageError(f"{store.path(summary)} has values under {key} that are not finite")
    return episode


def frame_side(stores: Sequence[Artifact]) -> int | None:
    """The height of the first store's frames, if every store has frames or can have them drawn again."""
    sides = []
    for store, summary in (first for artifact in stores for first in learnable([artifact])[:1]):
        heights = (rows.shape[1] for key, rows in store.read(summary, "lazy").obs.items() if is_image(key))
        sides.append(next(heights, summary.dropped_frames))
    return sides[0] if sides and all(sides) else None


def open_store(artifact: Artifact) -> Store:
    store = IndexedStore(artifact.path)
    if artifact.manifest.kind != "store" and not store.directory.is_dir():
        raise UsageError(
            f"{artifact.path} is a {artifact.manifest.kind} and holds no episodes; "
            "stores come from collect, search-prompts, finetune, eval and store import"
        )
    return store


def require_one_convention(summaries: Iterable[Summary]) -> None:
    conventions = sorted({summary.action_convention for summary in summaries})
    if len(conventions) > 1:
        raise UsageError(f"the episodes mix action conventions: {' versus '.join(map(repr, conventions))}")

"""Test whether B succeeds more or less often than A, on the episodes that they share."""

from typing import Any

import numpy as np

from ctxrl.core.comparison import compare_by_task, pair_up
from ctxrl.core.episode import Summary
from ctxrl.core.errors import UsageError
from ctxrl.datasets.artifact import Artifact, has_benchmark_physics, simulator_change
from ctxrl.datasets.lineage import open_store
from ctxrl.pipeline.commands import CompareOptions


def compare(options: CompareOptions) -> dict[str, Any]:
    paths = options.runs
    if len(paths) != 2:
        raise UsageError(f"compare takes two evaluations, not {len(paths)}: ctxrl compare A B")
    first, second = map(_open_run, paths)

    def refuse(reason: str) -> UsageError:
        return UsageError(f"cannot pair {first.path} with {second.path}: {reason}")

    if library := simulator_change(first.manifest, second.manifest):
        versions = (str(artifact.manifest.versions.get(library)) for artifact in (first, second))
        raise refuse(f"they ran on {library} {' and '.join(versions)}")
    store_a, store_b = open_store(first), open_store(second)
    episodes_a, episodes_b = store_a.summaries(), store_b.summaries()
    for run, episodes in ((first, episodes_a), (second, episodes_b)):
        if len({(each.task, each.index, each.attempt) for each in episodes}) < len(episodes):
            raise refuse(f"{run.path} holds two episodes with one number, so one is another run's")
    if not (pairs := pair_up(episodes_a, episodes_b)):
        raise refuse("they share no episode of one task that ended in success or failure")
    for a, b in pairs:
        if a.evaluation != b.evaluation:
            raise refuse("one ran the official start states, and the other fresh layouts")
        if a.seed != b.seed:
            raise refuse("their start states differ; run both with the same --seed")
        starts = store_a.read(a).init_state, store_b.read(b).init_state
        if all(start.size for start in starts) and not np.array_equal(*starts):
            cause = ", so it may ignore reset(seed=)" if a.task.startswith("gym/") else ""
            raise refuse(f"their start states differ in episode {a.index} of {a.task}{cause}")
    result = compare_by_task(pairs)
    for side, artifact, episodes in (("a", first, episodes_a), ("b", second, episodes_b)):
        result[side] |= {
            "path": str(artifact.path),
            "unpaired": len(episodes) - len(pairs),
            "physics": sorted({_physics(episode, artifact) for episode in episodes} - {""}),
        }
    return result


def _physics(episode: Summary, run: Artifact) -> str:
    """An episode that does not say ran on the MuJoCo that its run began with, if on any."""
    unsaid = f"mujoco {run.manifest.versions.get('mujoco')}" if has_benchmark_physics(episode.task) else ""
    return episode.physics or unsaid


def _open_run(path: str) -> Artifact:
    artifact = Artifact.open(path)
    if artifact.manifest.command not in ("eval", "collect"):
        raise UsageError(
            f"{artifact.path} was made by {artifact.manifest.command}; compare takes what 'ctxrl eval' writes"
        )
    return artifact.require("store")  # Successes end sooner, so half a run is a biased sample.

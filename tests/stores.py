"""Artifacts made in process, of episodes with seeded random contents."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ctxrl.backends.tasks import resolve_tasks
from ctxrl.core.episode import Episode, Plan, Summary
from ctxrl.datasets.artifact import produce
from ctxrl.datasets.store import Store


def random_episode(
    index, outcome="success", steps=6, stride=1, task="toy/plain", seed=0, frames=False, **changes
):
    plan = Plan(resolve_tasks([task])[0], index, seed, "close the box")
    rng, looks = np.random.default_rng(plan.seed), np.arange(0, steps, stride)
    init_state = rng.normal(size=2)
    obs = {
        "robot_position": rng.normal(size=(len(looks), 2)),
        "object": rng.random((len(looks), 3), np.float32),
    }
    if frames and steps:
        obs["front_image"] = rng.integers(256, size=(len(looks), 9, 15, 3), dtype=np.uint8)
    return Episode(
        replace(Summary.of(plan, "test", outcome, steps), **changes),
        init_state=init_state,
        actions=rng.uniform(-1, 1, (steps, 2)),
        states=rng.random((steps, 3)),
        obs_steps=looks,
        obs=obs,
        decisions={"steps": looks, "noise": rng.normal(size=(len(looks), 4, 2))},
        captions=[f"stép {step}" for step in range(steps)],
    )


def make_artifact(name, episodes=(), command="collect", kind="store", results=None, parents=None):
    with produce(Path(name), command, kind, {}, parents or {}) as artifact:
        for episode in episodes:
            Store(artifact.path).add(episode)
        artifact.finish(results or {})
    return artifact

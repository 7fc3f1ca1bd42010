"""A worker's job: pose the steps of successes on other layouts, and render them. No physics step is taken."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from ctxrl.core.episode import Episode
from ctxrl.core.methods.auto.layouts import Layouts
from ctxrl.core.protocols import Arrays, Env, PosableEnv, Task, View
from ctxrl.core.rollout.jobs import Ask, stack

TRIES = 6  # For a layout without overlaps. After that the step is drawn as it was played.


@dataclass(frozen=True)
class Draw:
    task: Task
    view: View
    successes: Sequence[Episode]  # Without their frames.
    starts: Sequence[np.ndarray]  # The objects' positions as episodes of this task began.
    horizon: int
    frames: int
    draft: bool
    seed: int

    def run(self, env: Env, ask: Ask) -> tuple[Arrays, np.ndarray]:
        """Observations, and the chunk of actions for each."""
        env = cast(PosableEnv, env)
        rng = np.random.default_rng(self.seed)
        episodes = [_at_every_step(env, episode) for episode in self.successes]
        layouts = Layouts(episodes, [self.task], {self.task.name: self.starts}, solid=True)
        steps = [(episode, step) for episode in episodes for step in episode.obs_steps]
        played = np.concatenate([episode.chunks(self.horizon) for episode in episodes], dtype=np.float32)

        rows = rng.integers(len(steps), size=self.frames)
        tries = np.repeat(rows, TRIES)
        wanted = {key: np.concatenate([each.obs[key] for each in episodes])[tries] for key in episodes[0].obs}
        moved = played[tries]
        layouts.move(wanted, moved, tries, rng)

        seen, actions = [], played[rows]
        for number, row in enumerate(rows):
            episode, step = steps[row]
            recorded = episode.states[step], _row(episode.obs, 0)
            env.load(*recorded)
            for attempt in range(number * TRIES, (number + 1) * TRIES):
                if env.pose(_row(wanted, attempt)):
                    actions[number] = moved[attempt]
                    break
            else:
                env.load(*recorded)
            seen.append(env.sense() | env.look(self.draft))
        return stack(seen), actions


def _at_every_step(env: PosableEnv, episode: Episode) -> Episode:
    """A policy that reads cameras observes only once for each chunk."""
    first, seen = _row(episode.obs, 0), []
    for state in episode.states:
        env.load(state, first)
        seen.append(env.sense())
    return replace(episode, obs=stack(seen), obs_steps=np.arange(len(seen)))


def _row(obs: Arrays, row: int) -> Arrays:
    return {key: values[row] for key, values in obs.items()}

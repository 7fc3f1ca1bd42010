"""An episode's frames: its own if it has any, or else its stored states, rendered."""

from dataclasses import dataclass, field

import numpy as np

from ctxrl.core.episode import Episode, Summary
from ctxrl.core.errors import CtxrlError
from ctxrl.core.protocols import Env, Task, View, is_image
from ctxrl.core.rollout.jobs import Ask, Workers, run_alone


@dataclass(frozen=True)
class RenderStates:
    """A worker's job."""

    task: Task
    summary: Summary
    states: np.ndarray
    view: View = field(default_factory=lambda: View("pixels"))

    def run(self, env: Env, ask: Ask) -> np.ndarray:
        env.reset(self.summary.seed, self.summary.official_start)  # Fixture poses are not in the states.
        return np.array([env.render(state) for state in self.states])


def own_frames(episode: Episode, steps: np.ndarray) -> np.ndarray | None:
    """The latest frame at each step, of the first camera that is not blank. The last shows the ending."""
    cameras = [key for key in sorted(episode.obs) if is_image(key) and episode.obs[key][0].any()]
    if not cameras:
        return None
    frames = episode.obs[cameras[0]][np.searchsorted(episode.obs_steps, steps, "right") - 1]
    if cameras[0] in episode.final_obs:
        frames[steps == episode.summary.steps - 1] = episode.final_obs[cameras[0]]
    return frames


def rendered(task: Task, episode: Episode, steps: np.ndarray, workers: Workers | None) -> np.ndarray:
    if not workers or not episode.states.size:
        raise CtxrlError(
            f"the episodes of {task.name} hold neither frames nor simulator states; use --obs pixels"
        )
    return run_alone(RenderStates(task, episode.summary, episode.states[steps]), workers, "rendering failed")

"""Hand-made episodes of the toy task."""

import numpy as np

from ctxrl.backends.tasks import resolve_tasks
from ctxrl.core.episode import Episode, Plan, Summary


def make_episode(positions, actions=None, success=True, task="toy/plain", prompt="close the box", index=0):
    plan = Plan(resolve_tasks([task])[0], index, 0, prompt)
    positions = np.asarray(positions, float)
    return Episode(
        Summary.of(plan, "test", "success" if success else "failure", len(positions)),
        init_state=positions[0],
        actions=np.zeros_like(positions) if actions is None else np.asarray(actions, float),
        states=positions,
        obs_steps=np.arange(len(positions)),
        obs={"robot_position": positions},
    )

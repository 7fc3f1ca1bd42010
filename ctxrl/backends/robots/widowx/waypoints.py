"""`--policy scripted` on an arm: straight lines through the waypoints of the `--arm` file."""

from collections.abc import Iterator
from itertools import repeat

import numpy as np

from ctxrl.backends.robots.widowx.config import ArmConfig
from ctxrl.core.episode import derive_seed
from ctxrl.core.protocols import Env

PACE = 0.6  # Of the step limit, which leaves a learner room to go faster.


class Waypoints:
    def __init__(self, config: ArmConfig, prompt: str) -> None:
        self._config, self._prompt = config, prompt
        self.identity = f"waypoints-{derive_seed([point.model_dump() for point in config.waypoints]):08x}"

    def demonstrate(self, env: Env, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, str]]:
        limits, position = self._config.limits, env.state()[:3]
        for waypoint in self._config.waypoints:
            goal = np.clip(waypoint.to + rng.uniform(-1, 1, 3) * waypoint.spread, limits.low, limits.high)
            steps = max(1, int(np.ceil(np.abs(goal - position).max() / (PACE * limits.step_metres))))
            opening, caption = float(waypoint.gripper == "open"), waypoint.caption or self._prompt
            move = self._config.actions.from_arm(np.array([*(goal - position) / steps, 0, 0, 0, opening]))
            stay = self._config.actions.from_arm(np.array([0, 0, 0, 0, 0, 0, opening]))
            yield from repeat((move, caption), steps)
            yield from repeat((stay, caption), waypoint.wait)
            position = goal
        yield from repeat((stay, caption))

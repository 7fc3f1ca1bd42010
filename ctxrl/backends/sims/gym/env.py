"""A Gymnasium environment as an `Env`."""

import random
from typing import Any

import gymnasium
import numpy as np

from ctxrl.backends.sims.gym.spaces import Actions, Observations, as_array, square
from ctxrl.core.errors import UsageError
from ctxrl.core.protocols import Arrays, Task, View

SUCCESS_KEYS = ("success", "is_success")
THUMBNAIL = 16


def make_world(name: str, **options: Any) -> Any:
    try:
        return gymnasium.make(name.removeprefix("gym/"), disable_env_checker=True, **options)
    except Exception as error:  # Importing and building it run another package's code.
        cause = " ".join(str(error.__cause__ or error).split()).rstrip(".")
        if isinstance(error, gymnasium.error.UnregisteredEnv) and ":" not in name:
            cause += "; if a package registers it, write gym/module:ID"
        elif isinstance(error, ModuleNotFoundError):
            cause += "; install it, or put its folder on PYTHONPATH"
        raise UsageError(f"cannot make {name}: {cause}") from error


class GymEnv:
    """An episode that ends without success stays at its last observation until the time limit.

    Learners pay for every decision before a success, so an early end would make failing fast look good.
    """

    init_state = np.empty(0)

    def __init__(self, task: Task, view: View) -> None:
        self.task, self._world = task, make_world(task.name)
        self._actions = Actions(task.name, self._world.action_space)
        self._observations = Observations(task.name, self._world.observation_space)
        self._image_size = view.image_size if view.obs == "pixels" else None
        self._renders = view.obs == "pixels" and not self._observations.has_images
        if view.obs == "state" and not self._observations.has_state:
            raise UsageError(f"{task.name} observes only images, so it needs --obs pixels")
        if self._renders:
            self._world.close()
            if "rgb_array" not in self._world.metadata.get("render_modes", ()):
                raise UsageError(f"{task.name} has no images: it neither observes any nor renders rgb_array")
            self._world = make_world(task.name, render_mode="rgb_array")

    def reset(self, seed: int, official_start: int | None) -> Arrays:
        random.seed(seed)  # Many environments draw from the global generators.
        np.random.seed(seed)
        observation, _ = self._world.reset(seed=seed)
        self._reported = False
        self._final: Arrays | None = None
        # Gymnasium has no way to read a state. What is first observed shows whether the seed was heeded.
        first = self._observations.read(observation, None if self._observations.has_state else THUMBNAIL)
        self.init_state = np.concatenate([values.ravel() for values in first.values()], dtype=float)
        return self._observe(observation)

    def step(self, action: np.ndarray, observe: bool) -> tuple[Arrays | None, bool]:
        if self._final is not None:
            return self._final if observe else None, False
        observation, _, terminated, truncated, info = self._world.step(self._actions.from_unit(action))
        success = self._success(info)
        if terminated or truncated:
            if not self._reported:
                raise UsageError(
                    f"{self.task.name} reports no success: a whole episode passed "
                    'without info["success"] or info["is_success"]'
                )
            self._final = self._observe(observation)
        return (self._final or self._observe(observation)) if observe else None, success

    def _success(self, info: dict[str, Any]) -> bool:
        key = next((key for key in SUCCESS_KEYS if info.get(key) is not None), None)
        if key is None:
            return False
        self._reported, flag = True, as_array(info[key])
        if flag.size != 1 or flag.item() not in (0, 1):
            raise UsageError(
                f"{self.task.name} gave info[{key!r}] = {flag.tolist()!r:.80}, not true or false"
            )
        return bool(flag.item())

    def _observe(self, observation: Any) -> Arrays:
        arrays = self._observations.read(observation, self._image_size)
        if self._renders and self._image_size:
            arrays["render_image"] = square(self._world.render(), self._image_size)
        return arrays

    def state(self) -> np.ndarray:
        return np.empty(0)

    def render(self, state: np.ndarray) -> np.ndarray:
        raise UsageError(
            f"{self.task.name} cannot draw a stored episode: Gymnasium has no way to set a state"
        )

    def close(self) -> None:
        self._world.close()

"""Gymnasium environments with the habits of real ones."""

import os

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Text

LIMIT = 12
PICTURE = np.zeros((8, 6, 3), np.uint8)
PICTURE[:4, :3, 0] = 255  # Red at the top left.


class Walk(gymnasium.Env):
    """A point walks along a line: success lies beyond 1, and a cliff beyond -1."""

    def __init__(self, report=None, actions=None, cameras=None, render_mode=None, metadata=None, fault=None):
        os.write(1, b"chatter, as from C\n")
        if fault:
            fault()
        self._report = report or (lambda success, ended: {"success": success})
        self._cameras, self._position = cameras or {}, np.zeros(1)
        self.render_mode, self.metadata = render_mode, metadata or {}
        self.action_space = actions or Box(-0.5, 0.5, (1,))
        self.observation_space = Box(-9, 9, (1,), np.float64)
        if cameras:
            parts = {key: Box(0, 255, image.shape, image.dtype) for key, image in cameras.items()}
            parts |= {"robot": Dict(position=self.observation_space), "mode": Discrete(3), "say": Text(9)}
            self.observation_space = Dict(parts)

    def _observe(self):
        if self._cameras:
            return self._cameras | {"robot": {"position": self._position}, "mode": 2, "say": "go"}
        return self._position

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self._position[:] = self.np_random.uniform(-0.1, 0.1) + np.random.uniform(-0.1, 0.1)
        self._fallen = False
        return self._observe(), {}

    def step(self, action):
        assert not self._fallen and action in self.action_space
        self._position += action
        self._fallen, success = self._position[0] < -1, self._position[0] > 1
        return self._observe(), 0.0, self._fallen or success, False, self._report(success, self._fallen)

    def render(self):
        return PICTURE if self.render_mode == "rgb_array" else None


class Unseeded(Walk):
    """Like Metaworld's, its layouts owe nothing to reset(seed=)."""

    def __init__(self, spread):
        super().__init__()
        self._spread = spread

    def reset(self, seed=None, options=None):
        super().reset()
        self._position[:] = self._spread * np.random.default_rng().random()
        return self._observe(), {}


gymnasium.register("toy/Restless-v1", lambda: Unseeded(0.1), max_episode_steps=LIMIT)
gymnasium.register("toy/Fixed-v1", lambda: Unseeded(0), max_episode_steps=LIMIT)


def _register(name, limit=LIMIT, **options):
    gymnasium.register(f"toy/{name}-v1", lambda **given: Walk(**options, **given), max_episode_steps=limit)


_register("WalkRight")
_register("Drawn", metadata={"render_modes": ["rgb_array"], "instruction": "pass the post"})
_register(
    "Seen",
    cameras={"front": PICTURE, "wrist_image": PICTURE.transpose(2, 0, 1), "depth": np.ones((64, 64, 1))},
)
_register("Late", report=lambda won, fell: {"is_success": np.float32(won)} if won or fell else {})
_register("Silent", report=lambda won, fell: {})
_register("Nested", report=lambda won, fell: {"is_success": {"task": False}})
_register("Buttons", actions=Dict(push=Box(-1, 1), button=Discrete(2)))
_register("Unbounded", actions=Box(-np.inf, np.inf))
_register("Endless", limit=None)
_register("Eternal", limit=10**9)
_register("Dying", fault=lambda: os._exit(3))


class Batched(gymnasium.Env):
    """Like ManiSkill's, it gives tensors with a batch axis of 1, and its own wrapper drops the time limit."""

    action_space = Box(-1, 1, (1,))
    observation_space = Dict(qpos=Box(-9, 9, (1, 2)), rgb=Box(0, 255, (1, *PICTURE.shape), np.uint8))

    def reset(self, seed=None, options=None):
        import torch

        self._obs, self._flag = (
            {"qpos": torch.ones(1, 2), "rgb": torch.tensor(PICTURE)[None]},
            torch.ones(1) > 0,
        )
        return self._obs, {}

    def step(self, action):
        return self._obs, 0.0, self._flag, ~self._flag, {"success": self._flag}


class OwnLimit(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env.unwrapped)


_own_limit = gymnasium.envs.registration.WrapperSpec("OwnLimit", "toy_gym:OwnLimit", {})
gymnasium.register("toy/Batched-v1", Batched, max_episode_steps=LIMIT, additional_wrappers=(_own_limit,))

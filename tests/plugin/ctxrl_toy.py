"""A point that must reach a goal, added through entry points as any other package's backend would be."""

import ctypes
import os
import signal
import time
from pathlib import Path

import numpy as np

from ctxrl.core.files import read_json, write_json
from ctxrl.core.protocols import Task, View

GOAL = np.array([1.0, 0.0])


def resolve(spec):
    instruction = "lift the box" if spec == "toy/lifted" else "close the box"
    return [Task(spec, instruction, "toy", 40, 50, 2, "toy velocity", ("box",), (("box", "lid"),))]


def make(task, view):
    return ToyEnv(task.name.partition("/")[2], view)


class ToyEnv:
    """`raises`, `dies` and `hangs` fail on official start 1; with `-once`, only until $TOY_MARK exists.

    `flaky` raises on a fifth of all layouts.
    """

    def __init__(self, kind, view):
        self.kind, self.view = kind, view
        self.goal = -GOAL if kind in ("away", "lifted") else GOAL

    def reset(self, seed, official_start):
        self.faulty = seed % 5 == 0 if self.kind == "flaky" else official_start == 1
        self.init_state = np.random.default_rng(seed if official_start is None else official_start).normal(
            0, 0.1, 2
        )
        self.position, self.clock = self.init_state.copy(), 0
        return self._observe()

    def step(self, action, look):
        if self.kind == "slow":
            time.sleep(0.005)
        if self.faulty and self.kind in ("raises", "flaky"):
            raise RuntimeError("the toy broke")
        if self.faulty and self.kind.startswith(("dies", "hangs")) and self._fails_now():
            if self.kind.startswith("hangs"):
                ctypes.PyDLL(None).sleep(600)  # Holding the interpreter's lock, as a stuck driver does.
            os.kill(os.getpid(), signal.SIGKILL)
        self.position = self.position + 0.1 * action
        self.clock += 1
        return (self._observe() if look else None), bool(np.linalg.norm(self.position - self.goal) < 0.15)

    def _fails_now(self):
        mark = Path(os.environ.get("TOY_MARK", "/none"))
        if mark.exists():
            return False
        if self.kind.endswith("-once"):
            mark.touch()
        return True

    def _observe(self):
        state = {"robot_position": self.position, "robot_clock": np.array([float(self.clock)])}
        if self.view.obs == "state":
            return state
        # With cameras, the position is privileged: only the frame shows it.
        pixels = np.linspace(-1.5, 1.5, self.view.image_size)
        spot = np.exp(-8 * ((pixels - self.position[0]) ** 2 + (pixels[:, None] - self.position[1]) ** 2))
        frame = (255 * spot[..., None].repeat(3, axis=2)).astype(np.uint8)
        return {"position": self.position, "robot_clock": state["robot_clock"], "top_image": frame}

    def state(self):
        return np.array([self.clock, *self.position])

    def render(self, state):
        return np.full((16, 16, 3), state[0], np.uint8)

    def close(self):
        pass


class ToyPolicy:
    """`toy:MISS` aims MISS beside the goal, unless its prompt says "lid". "lift" sends it away."""

    view = View()
    action_convention = "toy velocity"
    instructions = ("lift the cup", "put the cup in the box")
    batch_size = None

    def __init__(self, miss):
        self.miss, self.identity = miss, f"toy-{miss}"

    @classmethod
    def from_spec(cls, argument, device):
        return cls(float(argument))

    @classmethod
    def load(cls, directory, device):
        return cls(read_json(directory / "policy.json")["miss"])

    def save(self, directory):
        write_json(directory / "policy.json", {"family": "toy", "miss": self.miss})

    def _target(self, prompt):
        return -GOAL if "lift" in prompt else GOAL + np.array([0, 0 if "lid" in prompt else self.miss])

    def act(self, obs, prompts, rngs):
        targets = np.array([self._target(prompt) for prompt in prompts])
        position = obs.get("robot_position", obs.get("position"))
        noise = np.stack([rng.normal(0, 0.25, (4, 2)) for rng in rngs])
        return {"actions": np.clip(1.5 * (targets - position)[:, None] + noise, -1, 1)}

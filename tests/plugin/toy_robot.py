"""A second kind of real robot, at cart://ANYWHERE, added through an entry point."""

import contextlib
import tomllib

import numpy as np

from ctxrl.core.errors import UsageError
from ctxrl.core.protocols import Task


class Cart:
    """Both the `RobotDriver` and the `Robot` that it drives."""

    init_state = np.zeros(1)

    def __init__(self, spec):
        self.name, self.limits, self.position = spec, {"speed": 1.0}, 0.0

    def configure(self, arm_file, recorded):
        tables = tomllib.loads(arm_file.read_text()) if arm_file else recorded
        self.limits = tables.get("limits", self.limits)
        return {"limits": self.limits}

    def task(self, prompt):
        return Task(self.name, prompt, "prompt", 5, 0, 1, "cart speed", ())

    def demonstrator(self, prompt):
        raise UsageError("a cart has no scripted demonstrator")

    def drive(self, view, dry_run):
        return contextlib.nullcontext(self)

    def connect(self):
        pass

    def home(self):
        self.position = 0.0

    def admit(self, action):
        return action.clip(-self.limits["speed"], self.limits["speed"])

    def step(self, action, observe):
        self.position += action[0]
        return self.rest(), False

    def reset(self, seed, official_start):
        return self.rest()

    def rest(self):
        return {"robot_position": self.state(), "front_image": np.full((16, 16, 3), 9, np.uint8)}

    def state(self):
        return np.array([self.position])

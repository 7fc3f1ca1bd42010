"""A program that makes a Gymnasium environment, and prints its task, or why it has none, as JSON."""

import contextlib
import json
import os
import re
import sys
from typing import Any

import gymnasium

from ctxrl.backends.sims.gym.env import make_world
from ctxrl.backends.sims.gym.spaces import Actions, Observations
from ctxrl.core.errors import UsageError

LONGEST_EPISODE = 100_000


def describe(name: str) -> dict[str, Any]:
    """It neither resets nor steps, because the environment may drive a real robot."""
    with contextlib.closing(make_world(name)) as world:
        actions, spec = Actions(name, world.action_space), world.spec
        Observations(name, world.observation_space)
        # ManiSkill replaces Gymnasium's time limit with its own, which leaves it only in the registration.
        if not (limit := spec.max_episode_steps or gymnasium.spec(spec.id).max_episode_steps):
            raise UsageError(f"{name} has no time limit; register it with max_episode_steps")
        if limit > LONGEST_EPISODE:
            raise UsageError(f"{name} has a time limit of over {LONGEST_EPISODE:,} steps")
        instruction = world.metadata.get("instruction")
        id_in_words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-_]+", " ", spec.name).lower()
        convention = world.metadata.get("action_convention", spec.id)
        sensed = world.metadata.get("proprioception", ())
        module = name.removeprefix("gym/").rpartition(":")[0]
        return {
            # With its version, so that a stored run keeps its meaning when a later one is registered.
            "name": f"gym/{module}:{spec.id}" if module else f"gym/{spec.id}",
            "instruction": str(instruction or id_in_words),
            "instruction_source": "metadata" if instruction else "id",
            "max_steps": int(limit),
            "action_size": actions.size,
            "action_convention": f"gym: {convention}; {actions.size} values from -1 to 1",
            "proprioception": [str(key) for key in ([sensed] if isinstance(sensed, str) else sensed)],
            "physics": f"mujoco {sys.modules['mujoco'].__version__}" if "mujoco" in sys.modules else "",
        }


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(2, 1)
        try:
            json.dump(describe(sys.argv[1]), answer)
        except UsageError as error:
            json.dump(str(error), answer)

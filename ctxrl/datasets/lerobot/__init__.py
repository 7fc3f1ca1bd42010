"""LeRobot's datasets, in its formats v2.1 and v3.0."""

import importlib.util

from ctxrl.core.errors import missing_extra

INFO = "meta/info.json"
NOTES = "meta/ctxrl.json"  # What the format has no place for.
NOTED = ("task", "original_prompt", "outcome")  # Of each episode, there.
IMAGES, STATE, SCENE = "observation.images.", "observation.state", "observation.environment_state"


def require_pyarrow() -> None:
    if not importlib.util.find_spec("pyarrow"):
        raise missing_extra("pyarrow, which LeRobot's format needs,", "lerobot")

"""Gymnasium's entry in the table of environment backends."""

import functools
import importlib.util
import json
import re
import subprocess
import sys

from ctxrl.backends.children import tethered
from ctxrl.core.errors import UsageError, missing_extra
from ctxrl.core.protocols import Env, Task, View


@functools.cache
def resolve(spec: str) -> list[Task]:
    """The task that `gym/ID` or `gym/module:ID` stands for."""
    if not (re.fullmatch("gym/([^:]+:)?[^:]+", spec) and spec.isprintable()):
        raise UsageError(
            f"unknown task {spec[:200]!r}; name a Gymnasium environment as gym/ID or gym/module:ID"
        )
    if not importlib.util.find_spec("gymnasium"):
        raise missing_extra("Gymnasium", "gym")
    # In a process like a worker's: simulators print to standard output from C, and keep their memory.
    command = [sys.executable, "-P", "-m", "ctxrl.backends.sims.gym.description", spec]
    with tethered(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        output, messages = process.communicate()
    if not output:
        last_line = messages.decode(errors="replace").strip().rpartition("\n")[2]
        raise UsageError(f"making {spec} ended its process with status {process.returncode}: {last_line}")
    described = json.loads(output)
    if isinstance(described, str):
        raise UsageError(described)
    described["proprioception"] = tuple(described["proprioception"])
    return [Task(**described, official_starts=0, nouns=())]


def make(task: Task, view: View) -> Env:
    from ctxrl.backends.sims.gym.env import GymEnv

    return GymEnv(task, view)

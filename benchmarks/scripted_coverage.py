"""Success of the scripted demonstrator on every LIBERO task that it accepts."""

from contextlib import closing
from itertools import islice

import numpy as np
from common import save

from ctxrl.backends.sims.libero.catalog import STEP_LIMITS
from ctxrl.backends.sims.libero.scripted import Scripted, refusal
from ctxrl.backends.tasks import make_env, resolve_tasks
from ctxrl.core.protocols import Env, Task, View

# The scripts were tuned on seeds below 100.
SEEDS = range(1000, 1003)
RECHECK_SEEDS = range(2000, 2010)  # For a task that missed once. Kept apart, so that totals stay unbiased.


def steps_to_success(env: Env, task: Task, seed: int) -> int | None:
    env.reset(seed, None)
    script = Scripted().demonstrate(env, np.random.default_rng(seed))
    for steps, (action, _) in enumerate(islice(script, task.max_steps), 1):
        if env.step(action, observe=False)[1]:
            return steps
    return None


def measure(task: Task) -> dict:
    if reason := refusal(task):
        return {"refusal": reason}
    with closing(make_env(task, View())) as env:
        result = {"steps": [steps_to_success(env, task, seed) for seed in SEEDS]}
        if None in result["steps"]:
            result["recheck_steps"] = [steps_to_success(env, task, seed) for seed in RECHECK_SEEDS]
    return result


if __name__ == "__main__":
    results = {}
    for task in resolve_tasks(STEP_LIMITS):
        results[task.name] = measure(task)
        print(task.name, results[task.name], flush=True)
    save("scripted_coverage", results)

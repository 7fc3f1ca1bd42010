"""Lift, Can and Square beside stock robosuite, and their demonstrators: python benchmarks/robosuite_tasks.py

Times are the process's CPU time. It fails if any state, observation or frame differs.
"""

import statistics
import sys
import time
from collections import defaultdict
from contextlib import closing

import numpy as np
from common import ROOT, save

from ctxrl.backends.tasks import demonstrator, make_env, resolve_tasks
from ctxrl.core.episode import Plan
from ctxrl.core.protocols import View, is_image
from ctxrl.core.rollout.jobs import DEMONSTRATOR_FRAME_STRIDE, Play

sys.path.append(str(ROOT / "tests"))
import stock_robosuite

DEMONSTRATIONS, COMPARED, RUN_SEED, IMAGE_SIZE = 50, 3, 1000, 84


def compare(task, runs, view):
    """Mean milliseconds of a reset and a step, for pairs of seed and actions."""
    pixels, spent = view.obs == "pixels", defaultdict(list)

    def timed(name, function, *arguments):
        started = time.process_time()
        result = function(*arguments)
        spent[name].append(1000 * (time.process_time() - started))
        return result

    # One simulator after the other, because stock robosuite draws in whichever context is current.
    stock, expected = stock_robosuite.make(task.name, IMAGE_SIZE if pixels else None), []
    for seed, actions in runs:
        np.random.seed(seed)
        timed("stock_reset", stock.reset)
        for action in actions:
            observation = timed("stock_step", stock.step, action)[0]
            observation["object"] = observation["object-state"]
            expected.append((observation, stock.sim.get_state().flatten(), stock._check_success()))
    stock.close()

    remaining = iter(expected)
    with closing(make_env(task, view)) as env:
        env.reset(0, None)  # Stock robosuite has made a renderer in its constructor too.
        for seed, actions in runs:
            timed("ctxrl_reset", env.reset, seed, None)
            for step, action in enumerate(actions, 1):
                look = not pixels or step % DEMONSTRATOR_FRAME_STRIDE == 0
                ours, success = timed("ctxrl_step", env.step, action, look)
                theirs, state, their_success = next(remaining)
                assert np.array_equal(env.state(), state) and success == their_success
                for key, values in (ours or {}).items():
                    assert np.array_equal(values, theirs[key][::-1] if is_image(key) else theirs[key]), key
    return {name: statistics.mean(times) for name, times in spent.items()} | {"steps": len(expected)}


def measure(task):
    with closing(make_env(task, View())) as env:
        episodes = [
            Play(Plan(task, index, RUN_SEED, ""), View(), "scripted", demonstrator([task])).run(env, None)
            for index in range(DEMONSTRATIONS)
        ]
    runs = [(episode.summary.seed, episode.actions) for episode in episodes[:COMPARED]]
    flailing = np.random.default_rng(0).uniform(-1, 1, (task.max_steps // 8, 7)).repeat(8, axis=0)
    return {
        "demonstrations": len(episodes),
        "successes": sum(episode.summary.success for episode in episodes),
        "median_steps": statistics.median(episode.summary.steps for episode in episodes),
        "state_ms": compare(task, [*runs, (0, flailing)], View()),
        "pixels_ms": compare(task, runs[:1], View("pixels", IMAGE_SIZE)),
    }


if __name__ == "__main__":
    results = {}
    for task in resolve_tasks(["robosuite"]):
        results[task.name] = measure(task)
        print(task.name, results[task.name], flush=True)
    save("robosuite_tasks", results)

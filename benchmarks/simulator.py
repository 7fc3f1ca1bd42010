"""ctxrl beside stock LIBERO, on the same episodes: python benchmarks/simulator.py"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import ROOT, ctxrl, save

from ctxrl.backends.tasks import make_env, resolve_tasks
from ctxrl.core.protocols import View
from ctxrl.datasets.store import Store

sys.path.append(str(ROOT / "tests"))
import stock_libero

# Each scene's episodes with frames, and without: enough for about 1,000 steps, and over 10,000.
SCENES = {"libero_90/33": (16, 320), "libero_spatial/0": (10, 100), "libero_10/0": (6, 60)}
STEPPED_EPISODES = 5


def collect(task, folder, episodes, *options):
    result = ctxrl(
        "collect",
        "--task",
        task.name,
        "--policy",
        "scripted",
        "--episodes",
        episodes,
        "--out",
        folder,
        *options,
    )
    return result, Store(folder)


def time_steps(task, episodes):
    """Milliseconds a step without cameras. The two alternate, so both meet the same load."""
    fast, seconds = make_env(task, View()), {"stock": 0.0, "ctxrl": 0.0}
    for episode in episodes:
        stock = stock_libero.make(task.name)
        stock_libero.begin(stock, episode.summary.seed, episode.init_state)
        fast.reset(episode.summary.seed, None)
        for name, step in (("stock", stock.step), ("ctxrl", lambda action: fast.step(action, observe=True))):
            started = time.perf_counter()
            for action in episode.actions:
                step(action)
            seconds[name] += time.perf_counter() - started
        assert np.array_equal(stock.get_sim_state(), fast.state())
        stock.close()
    fast.close()
    return {
        name: 1000 * total / sum(len(episode.actions) for episode in episodes)
        for name, total in seconds.items()
    }


def time_stock_episodes(task, episodes):
    """As evaluation scripts run it: one environment, a reset for each episode, and nothing written."""
    started = time.perf_counter()
    env = stock_libero.make(task.name, 256)
    for episode in episodes:
        env.seed(episode.summary.seed)
        env.reset()
        env.set_init_state(episode.init_state)
        for action in [*[stock_libero.IDLE] * 10, *episode.actions]:
            env.step(action)
    env.close()
    return time.perf_counter() - started


def measure(task, filmed, plain, folder):
    collect(task, folder / "warm-up", 1)  # numba compiles once per installation.
    result, store = collect(task, folder / "pixels", filmed, "--obs", "pixels", "--workers", 1)
    both = collect(task, folder / "pixels-two", filmed, "--obs", "pixels", "--workers", 2)[0]
    episodes = [store.read(summary) for summary in store.summaries()]
    scaled = [collect(task, folder / f"{workers}", plain, "--workers", workers)[0] for workers in (1, 2)]
    stock = time_stock_episodes(task, episodes)
    return {
        "step_ms": time_steps(task, episodes[:STEPPED_EPISODES]),
        "pixels_s": {"stock": stock, "ctxrl": result["seconds"]},
        "pixels_two_workers_s": {"stock": stock, "ctxrl": both["seconds"]},
        "workers_s": {"one": scaled[0]["seconds"], "two": scaled[1]["seconds"]},
        "episodes": {"pixels": filmed, "workers": plain},
        "steps": {"pixels": result["steps"], "workers": scaled[0]["steps"]},
    }


if __name__ == "__main__":
    results = {}
    for spec, counts in SCENES.items():
        (task,) = resolve_tasks([spec])
        with tempfile.TemporaryDirectory() as folder:
            results[task.name] = measured = measure(task, *counts, Path(folder))
        for name in ("step_ms", "pixels_s", "pixels_two_workers_s", "workers_s"):
            slow, fast = measured[name].values()
            print(f"{spec:18} {name:20} {slow:7.2f} {fast:7.2f} {slow / fast:5.2f}×", flush=True)
    save("simulator", results)

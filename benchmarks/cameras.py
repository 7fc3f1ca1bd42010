"""Camera policies, tested on exact frames: python benchmarks/cameras.py FOLDER [PART...]

The parts are `frames`, `demo`, each suite's name, and `study/TASK/METHOD/SEED`. A name may hold wildcards,
and by default all run. Run it again with the same folder to go on. Except in the demo, each command gets one
worker, so that parts can run side by side.
"""

import contextlib
import fnmatch
import json
import math
import sys
import time
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from common import ROOT, ctxrl, save
from filelock import FileLock
from study_runs import COLD, WARM, before, methods_of, run, stage

from ctxrl.backends.tasks import make_env, resolve_tasks
from ctxrl.core.nets.vision import THUMBNAILS
from ctxrl.core.protocols import View
from ctxrl.datasets.store import Store

PIXELS = ("--obs", "pixels", "--image-size", 128)
STANDARD = ("libero_object", "libero_spatial", "libero_goal", "libero_10")
PRO = ("libero_object_swap", "libero_spatial_swap", "libero_object_task", "libero_spatial_task")
STEPS_PER_TASK = {"libero_goal": 1500, "libero_10": 2500}
USUAL_STEPS_PER_TASK, PRO_STEPS_PER_TASK, BASE_UPDATES = 500, 1000, 1500
TESTS, TESTS_BEFORE = 10, 2  # For each task. A failure takes several times as long as a success.
STUDY_SEEDS = 2
RIVALS = {True: ("pde-bridge", "pde"), False: ("dsrl-svm", "residual-svm")}  # By whether the task is cold.


def frames(folder):
    """CPU time for a pair of frames along one motion, and a draft's likeness. `whole` has every triangle."""
    found = {}
    for name in ("libero_object/0", "libero_goal/0", "libero_10/0"):
        (task,) = resolve_tasks([name])
        with contextlib.closing(make_env(task, View("pixels", 128))) as env, contextlib.ExitStack() as held:
            from ctxrl.backends.sims.panda.camera import Renderer
            from ctxrl.backends.sims.panda.env import CAMERAS

            env.reset(0, None)
            renderers = {
                kind: held.enter_context(contextlib.closing(Renderer(env.world.sim, 128, kind == "draft")))
                for kind in ("whole", "exact", "draft")
            }
            renderers["whole"]._culler = None
            seconds, errors = {kind: [] for kind in renderers}, []
            for _ in range(11):
                env.step(np.array([0.5, 0.2, -0.7, 0, 0, 0, -1]), observe=False)
                seen = {}
                for kind, renderer in renderers.items():
                    started = time.process_time()
                    seen[kind] = np.array([renderer.frame(camera) for camera in CAMERAS])
                    seconds[kind].append(time.process_time() - started)
                assert np.array_equal(seen["whole"], seen["exact"])
                errors.append(
                    np.square(THUMBNAILS(seen["exact"]).astype(float) - THUMBNAILS(seen["draft"])).mean()
                )
        found[name] = {f"{kind}_ms": 1000 * float(np.mean(times[1:])) for kind, times in seconds.items()}
        found[name]["psnr"] = 10 * math.log10(255**2 / np.mean(errors))
    return found


def tasks_of(suite):
    scripted = ("--scripted",) * (suite in STANDARD)
    return [word for task in ctxrl("tasks", suite, *scripted)["tasks"] for word in ("--task", task["task"])]


def demonstrations(folder, suite):
    """Stores that hold one success of each task between them. A script fails now and then."""
    stores, wanted = [], tasks_of(suite)[1::2]
    while wanted:
        tasks, seed = [word for task in wanted for word in ("--task", task)], len(stores)
        collect = ("collect", *tasks, "--policy", "scripted", "--episodes", 1, "--seed", seed, *PIXELS)
        stores.append(stage(folder / f"{suite}-demos-{seed}", *collect))
        wanted = [each.task for each in Store(stores[-1]["path"]).summaries() if not each.success]
    return stores


def suite_run(folder, suite):
    """A LIBERO-PRO suite starts from the base of its standard one, which has seen none of its tasks."""
    parent = next(name for name in STANDARD if suite.startswith(name))
    shown = demonstrations(folder, parent)
    options = ("--labels", "prompts", "--updates", BASE_UPDATES)
    base = stage(folder / f"{parent}-base", "pretrain", *(each["path"] for each in shown), *options)["path"]
    tasks = tasks_of(suite)
    each = PRO_STEPS_PER_TASK if suite in PRO else STEPS_PER_TASK.get(suite, USUAL_STEPS_PER_TASK)
    options = ("--steps", each * len(tasks) // 2, "--checkpoints", 0)
    tuned = stage(folder / f"{suite}-tuned", "finetune", base, *tasks, *options)
    tests = {
        name: stage(folder / f"{suite}-{name}", "eval", policy, *tasks, "--episodes", episodes)
        for name, policy, episodes in (("after", tuned["path"], TESTS), ("before", base, TESTS_BEFORE))
    }
    return {
        **{name: {key: test[key] for key in ("successes", "episodes")} for name, test in tests.items()},
        **{key: tuned[key] for key in ("env_steps", "drawn_frames", "simulator_help", "seconds")},
        "demonstration_steps": sum(each["steps"] for each in shown),
        "per_task": {name: row["successes"] for name, row in tests["after"]["per_task"].items()},
    }


def demo(folder):
    result = stage(folder / "demo", "demo", "--obs", "pixels", workers=2)
    return {name: result[name]["successes"] for name in ("before", "after")} | {"seconds": result["seconds"]}


def study_run(folder, target, name, seed):
    if name == "base":
        return before(folder, target)
    # Left to itself, `auto` chooses among the search, replays and plain rollouts.
    method = methods_of(target)[name]
    return run(folder, target, name, method._replace(searches=False) if name == "auto" else method, seed)


def all_parts():
    parts = {"frames": frames, "demo": demo} | {
        name: partial(suite_run, suite=name) for name in STANDARD + PRO
    }
    for seed, target in product(range(STUDY_SEEDS), COLD + WARM):
        for name in ("base",) * (not seed) + ("auto", *RIVALS[target.cold]):
            case = {"target": target._replace(observe=PIXELS), "name": name, "seed": seed}
            parts[f"study/{target.task}/{name}/{seed}"] = partial(study_run, **case)
    return parts


if __name__ == "__main__":
    folder, saved, parts = Path(sys.argv[1]), ROOT / "benchmarks/results/cameras.json", all_parts()
    for part in (name for pattern in sys.argv[2:] or "*" for name in fnmatch.filter(parts, pattern)):
        result = parts[part](folder)
        print(part, result, flush=True)
        with FileLock(folder / "results.lock"):
            save(
                "cameras",
                (json.loads(saved.read_text())["results"] if saved.exists() else {}) | {part: result},
            )

"""The simulation that physics.py compares.

python benchmarks/physics_runs.py FOLDER reference|corrected|uncorrected
"""

import contextlib
import sys
from pathlib import Path
from unittest import mock

import numpy as np

from ctxrl.backends.sims.libero import catalog
from ctxrl.backends.sims.libero.libraries import import_simulator
from ctxrl.backends.sims.libero.scripted import Scripted, refusal
from ctxrl.backends.tasks import make_env, resolve_tasks
from ctxrl.core.episode import Plan
from ctxrl.core.protocols import View
from ctxrl.core.rollout.jobs import Play

STANDARD_SUITES = ("libero_spatial", "libero_object", "libero_goal", "libero_10")
SCRIPTED_EPISODES = 10
FREE_JOINT = 0


def file_of(folder, kind, task):
    return folder / kind / f"{task.name.replace('/', '.')}.npz"


def settled_poses(env):
    """[starts, objects, 7], after the ten idle steps."""
    model, poses = env.world.sim.model._model, []
    columns = 1 + model.jnt_qposadr[model.jnt_type == FREE_JOINT, None] + np.arange(7)
    for start in range(env.task.official_starts):
        env.reset(start, start)
        poses.append(env.state()[columns])
    return np.array(poses)


def plans(task):
    scripted = task.name.partition("/")[0] in STANDARD_SUITES and not refusal(task)
    return [Plan(task, index, 0, task.instruction, True) for index in range(SCRIPTED_EPISODES * scripted)]


def record_successes(env):
    episodes = [Play(plan, View(), "scripted", Scripted()).run(env, None) for plan in plans(env.task)]
    return {f"actions_{each.summary.index}": each.actions for each in episodes if each.summary.success}


def replay_successes(env, recorded):
    replayed = []
    for plan in plans(env.task):
        if (key := f"actions_{plan.index}") in recorded:
            env.reset(plan.seed, plan.official_start)
            replayed.append(any(env.step(action, observe=False)[1] for action in recorded[key]))
    return {"replayed": np.array(replayed, bool)}


def simulate(folder, kind):
    for task in resolve_tasks(catalog.STEP_LIMITS):
        if (path := file_of(folder, kind, task)).exists():
            continue
        with contextlib.closing(make_env(task, View())) as env:
            if kind == "reference":
                episodes = record_successes(env)
            else:
                episodes = replay_successes(env, np.load(file_of(folder, "reference", task)))
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savez(path, poses=settled_poses(env), **episodes)
        print(kind, task.name, flush=True)


if __name__ == "__main__":
    import_simulator()
    if sys.argv[2] == "uncorrected":
        mock.patch("ctxrl.backends.sims.panda.stock.correct_contacts").start()
    simulate(Path(sys.argv[1]), sys.argv[2])

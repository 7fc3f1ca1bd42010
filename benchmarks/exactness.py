"""Every task against stock LIBERO, bit for bit: python benchmarks/exactness.py

The arm presses into the table, in an environment that has already been used. Each task's states are
compared at every step. Every fifth task runs with cameras too, and its last frames are compared.
"""

import sys

import numpy as np
from common import ROOT, save

from ctxrl.backends.sims.libero import catalog
from ctxrl.backends.tasks import make_env, resolve_tasks
from ctxrl.core.protocols import View

sys.path.append(str(ROOT / "tests"))
import stock_libero

STEPS = 40
SIZE = 128
CAMERAS = ("agentview", "robot0_eye_in_hand")


def is_exact(task, seed, size):
    actions = np.random.default_rng(seed).uniform(-0.6, 0.6, (STEPS // 8, 7)).repeat(8, axis=0)
    actions[:, 2] = -1
    fast = make_env(task, View("pixels", size) if size else View())  # Its self-check has used it already.
    fast.reset(seed, seed % 50)
    stock = stock_libero.make(task.name, size)
    cameras = [stock.env._observables[f"{camera}_image"] for camera in CAMERAS if size]
    for camera in cameras:
        camera._enabled = False  # Until the last step, which saves most of the time.
    stock_libero.begin(stock, seed, fast.init_state)
    same = type(fast.stepper).__name__ == "FastStepper"
    for step, action in enumerate(actions, 1):
        for camera in cameras if step == STEPS else ():
            clock = stock.env._observables["robot0_eef_pos"]
            camera._enabled, camera._sampled = True, clock._sampled
            camera._time_since_last_sample = clock._time_since_last_sample
        theirs, _, their_success, _ = stock.step(action)
        ours, our_success = fast.step(action, observe=step == STEPS)
        same &= np.array_equal(stock.get_sim_state(), fast.state()) and our_success == their_success
    same &= all(np.array_equal(ours[camera.name], theirs[camera.name][::-1]) for camera in cameras)
    fast.close()
    if size:
        stock.sim._render_context_offscreen.gl_ctx.make_current()
    stock.close()
    return same


if __name__ == "__main__":
    tasks = resolve_tasks(sys.argv[1:] or catalog.STEP_LIMITS)
    differing = []
    for seed, task in enumerate(tasks):
        sizes = [None, SIZE] if seed % 5 == 0 else [None]
        differing += [] if all(is_exact(task, seed, size) for size in sizes) else [task.name]
        print(f"{seed + 1}/{len(tasks)}: {len(differing)} differ", flush=True)
    if not sys.argv[1:]:
        save("exactness", {"tasks": len(tasks), "with_cameras": len(tasks[::5]), "differing": differing})
    sys.exit("\n".join(differing) or 0)

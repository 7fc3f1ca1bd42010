"""Premises of LIBERO's scenes that other versions of its files, or of MuJoCo, have broken."""

import contextlib

import numpy as np

from ctxrl.backends.tasks import make_env, resolve_tasks
from ctxrl.core.protocols import View


def test_the_bowl_settles_on_its_ramekin():
    (task,) = resolve_tasks(["libero_spatial/5"])
    with contextlib.closing(make_env(task, View())) as env:
        for start in range(5):
            env.reset(0, start)
            bowl, ramekin = (
                env.world.sim.data.body_xpos[env.world.obj_body_id[name]]
                for name in ("akita_black_bowl_1", "glazed_rim_porcelain_ramekin_1")
            )
            assert np.linalg.norm((bowl - ramekin)[:2]) < 0.03 and 0.02 < (bowl - ramekin)[2] < 0.06

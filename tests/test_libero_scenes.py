"""Premises of LIBERO's scenes that other versions of its files, or of MuJoCo, have broken."""

import contextlib

import numpy as np
import pytest
from commands import MICROWAVE

from ctxrl.backends.sims.libero import catalog
from ctxrl.backends.tasks import make_env, resolve_tasks
from ctxrl.core.errors import UsageError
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


def missing(suite, index):
    raise FileNotFoundError("no such file")


@pytest.mark.parametrize(
    ("read", "message"), [(missing, "cannot read"), (lambda suite, index: [], "have shape")]
)
def test_missing_or_empty_start_states_stop_the_run(monkeypatch, read, message):
    monkeypatch.setattr(type(catalog._suite("libero_90")), "get_task_init_states", read)
    with pytest.raises(UsageError, match=message):
        catalog.official_starts(MICROWAVE, state_size=47)

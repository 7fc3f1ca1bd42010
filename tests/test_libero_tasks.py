import contextlib

import numpy as np
import pytest
from commands import MICROWAVE, ctxrl_json

from ctxrl.backends.sims.libero import catalog
from ctxrl.backends.tasks import make_env, resolve_tasks
from ctxrl.core.episode import Plan
from ctxrl.core.errors import UsageError
from ctxrl.core.protocols import View


def test_all_tasks_are_listed_with_the_right_instruction_source():
    tasks = {task["alias"]: task for task in ctxrl_json("tasks")["tasks"]}
    assert len({task["task"] for task in tasks.values()}) == 250 + 3
    assert tasks["robosuite/Can"]["scripted"] and not tasks["libero_90/19"]["scripted"]
    assert tasks["libero_90/33"]["task"] == MICROWAVE
    # The file is named "put the bowl on the stove" in both suites.
    assert tasks["libero_goal/1"]["instruction"] == "put the bowl on the stove"
    assert tasks["libero_goal_task/1"]["instruction"] == "put the plate on the stove"
    # The BDDL says "pick the akita black bowl", but published results use the file's name.
    for suite in ("libero_spatial", "libero_spatial_swap", "libero_spatial_object"):
        assert tasks[f"{suite}/1"]["instruction"].startswith("pick up the black bowl next to the ramekin")


def test_a_suite_an_index_and_a_name_resolve_without_duplicates():
    tasks = resolve_tasks(["libero_goal/7", "libero_goal", " libero_goal/turn_on_the_stove "])
    assert [len(tasks), tasks[0].instruction] == [10, "turn on the stove"]


def test_evaluation_uses_the_official_starts_and_training_never_does():
    (task,) = resolve_tasks([MICROWAVE])
    with contextlib.closing(make_env(task, View())) as env:
        official = catalog.start_states(task, len(env.state()))

        def start(index, evaluation):
            plan = Plan(task, index, 0, "", evaluation)
            env.reset(plan.seed, plan.official_start)
            return env.init_state

        np.testing.assert_array_equal([start(index, True) for index in (0, 49, 50)], official[[0, 49, 0]])
        fresh = np.array([start(index, False) for index in range(20)])
    assert np.abs(fresh[:, None] - official).max(axis=2).min() > 1e-3
    assert len(np.unique(fresh, axis=0)) == 20
    assert fresh[:, 1:8].std(axis=0).mean() == pytest.approx(official[:, 1:8].std(axis=0).mean(), rel=0.25)


def test_start_states_of_another_scene_are_refused():
    with pytest.raises(UsageError, match="its scene needs"):
        catalog.start_states(*resolve_tasks([MICROWAVE]), state_size=79)

"""Lift, Can and Square against stock robosuite, bit for bit."""

from contextlib import closing
from itertools import groupby

import numpy as np
import pytest
import stock_robosuite

from ctxrl.backends.tasks import demonstrator, make_env, resolve_tasks
from ctxrl.core.episode import Plan
from ctxrl.core.errors import UsageError
from ctxrl.core.protocols import View, is_image
from ctxrl.core.rollout.jobs import Play

# The width of `object` in robomimic's datasets, and the demonstrator's captions.
TASKS = {
    "robosuite/Lift": (10, ["pick up the cube"]),
    "robosuite/Can": (14, ["pick up the can", "put it in the bin"]),
    "robosuite/Square": (14, ["pick up the square nut", "put it on the peg"]),
}
STATE = View()


def opened(name, view=STATE):
    return closing(make_env(*resolve_tasks([name]), view))


def demonstrate(env, index):
    return Play(Plan(env.task, index, 0, ""), STATE, "scripted", demonstrator([env.task])).run(env, ask=None)


def assert_same_observation(ours, stock):
    np.testing.assert_equal(ours, {key: stock[key][::-1] if is_image(key) else stock[key] for key in ours})


@pytest.mark.parametrize("name", TASKS)
def test_a_demonstration_in_a_reused_environment_replays_in_stock_robosuite(name):
    with opened(name) as env:
        assert type(env.stepper).__name__ == "FastStepper"
        earlier, episode = demonstrate(env, 1), demonstrate(env, 0)
    assert not np.array_equal(earlier.init_state, episode.init_state)
    assert (episode.obs["object"].shape[1], [text for text, _ in groupby(episode.captions)]) == TASKS[name]

    stock = stock_robosuite.replay(name, episode.summary.seed, episode.actions)
    np.testing.assert_array_equal(episode.states, stock["states"])
    assert stock["successes"] == [False] * (episode.summary.steps - 1) + [True]
    for step, theirs in enumerate(stock["observations"]):
        assert_same_observation({key: rows[step] for key, rows in episode.obs.items()}, theirs)


@pytest.mark.parametrize("name", ["robosuite/Lift", "robosuite/Can"])
def test_frames_equal_stock_and_a_stored_state_is_drawn_again(name):
    actions, view = np.random.default_rng(0).uniform(-1, 1, (2, 7)), View("pixels", 84)
    with opened(name, view) as env:
        env.reset(1, None)  # The renderer now exists, and has seen another cube.
        ours = [env.reset(2, None), env.step(actions[0], observe=True)[0]]
        start = env.init_state
        env.reset(2, None)
        env.step(actions[1], observe=False)
        np.testing.assert_array_equal(env.render(start), ours[0]["agentview_image"])
    assert {"agentview_image", "robot0_eye_in_hand_image"} < ours[0].keys()
    for pair in zip(ours, stock_robosuite.replay(name, 2, actions, 84)["observations"], strict=True):
        assert_same_observation(*pair)


def test_resizing_the_cube_gives_the_model_that_stock_robosuite_compiles():
    stock, sizes = stock_robosuite.make("robosuite/Lift"), set()
    with opened("robosuite/Lift", View("pixels")) as env:
        env._observe = dict  # The looks are needed, but no frames.
        for seed in range(3):
            env.reset(seed, None)
            np.random.seed(seed)
            stock.reset()
            ours, theirs = env.world.sim.model._model, stock.sim.model._model
            for field in dir(theirs):
                if isinstance(getattr(theirs, field), np.ndarray) and field != "tex_data":
                    np.testing.assert_array_equal(getattr(ours, field), getattr(theirs, field), field)
            assert (ours.stat.meaninertia, ours.stat.extent) == (theirs.stat.meaninertia, theirs.stat.extent)
            sizes.add(tuple(ours.geom("cube_g0").size))
    assert len(sizes) == 3


def test_stock_stepping_takes_over_and_gives_the_same_episode(monkeypatch):
    with opened("robosuite/Lift") as env:
        fast = demonstrate(env, 0)
    monkeypatch.setattr("ctxrl.backends.sims.panda.env.EXACT_ON_ROBOSUITE", "0.1")
    with opened("robosuite/Lift") as env:
        assert type(env.stepper).__name__ == "StockStepper"
        slow = demonstrate(env, 0)
    np.testing.assert_equal((slow.states, slow.obs), (fast.states, fast.obs))


def test_names_resolve_or_suggest_the_nearest():
    assert [task.name for task in resolve_tasks(["robosuite"])] == list(TASKS)
    for typo in ("robosuite/lift", "robosuit/Lift", "Lift"):
        with pytest.raises(UsageError, match="the nearest is 'robosuite/Lift'"):
            resolve_tasks([typo])

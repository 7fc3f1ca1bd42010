"""The fast path against stock LIBERO, bit for bit."""

import contextlib

import numpy as np
import pytest
from commands import MICROWAVE, ctxrl_json, read_episodes
from stock_libero import replay

from ctxrl.backends.sims.libero.scripted import Scripted
from ctxrl.backends.tasks import make_env, resolve_tasks
from ctxrl.core.episode import Plan
from ctxrl.core.protocols import View
from ctxrl.core.rollout.jobs import Play

STOVE, BOWL_IN_DRAWER, BASKET = "libero_goal/7", "libero_10/3", "libero_object/0"


@contextlib.contextmanager
def opened(spec, view):
    (task,) = resolve_tasks([spec])
    with contextlib.closing(make_env(task, view)) as env:
        yield env


def demonstrate(env, view, index, evaluation=False):
    plan = Plan(env.task, index, 0, env.task.instruction, evaluation)
    return Play(plan, view, "scripted", Scripted(view)).run(env, ask=None)


def assert_matches_stock(episode, image_size=None):
    summary = episode.summary
    stock = replay(summary.task, summary.seed, episode.init_state, episode.actions, image_size)
    np.testing.assert_array_equal(episode.states, stock["states"])
    assert stock["successes"] == [False] * (summary.steps - 1) + [summary.success]
    for key in episode.obs.keys() - {"object"}:
        for step, ours in zip(episode.obs_steps, episode.obs[key], strict=True):
            theirs = stock["observations"][step][key]
            np.testing.assert_array_equal(
                ours, theirs[::-1] if "image" in key else theirs, f"{key} at {step}"
            )
    return stock


@pytest.mark.parametrize("spec", [MICROWAVE, BOWL_IN_DRAWER, "libero_spatial/4"])
def test_states_equal_stock_through_contact_in_a_reused_environment(spec):
    with opened(spec, View()) as env:
        assert type(env.stepper).__name__ == "FastStepper"
        episodes = [demonstrate(env, View(), index, evaluation=index == 1) for index in range(3)]
    assert any(episode.summary.success for episode in episodes)  # None of these succeeds without contact.
    assert_matches_stock(episodes[1])
    stock = assert_matches_stock(episodes[2])
    np.testing.assert_array_equal(episodes[2].init_state[8:], stock["layout"][8:])  # All but the arm.


@pytest.mark.parametrize("spec", [MICROWAVE, STOVE])
def test_pixels_equal_stock_through_contact_in_a_reused_environment(spec):
    view = View("pixels", 128)
    with opened(spec, view) as env:
        # The first episode leaves the burner glowing, or the door shut.
        episodes = [demonstrate(env, view, index) for index in range(2)]
    assert all(episode.summary.success for episode in episodes)
    assert_matches_stock(episodes[1], 128)


def test_interleaved_environments_render_their_own_scenes_and_floors_are_not_dark():
    view = View("pixels", 256)
    with opened(BASKET, view) as basket:
        alone = basket.reset(1, 0)
        with opened(MICROWAVE, view) as other:
            other.reset(1, 0)
            np.testing.assert_equal(basket.reset(1, 0), alone)
        np.testing.assert_equal(basket.reset(1, 0), alone)
        stock = replay(basket.task.name, 1, basket.init_state, np.zeros((1, 7)), 256)["observations"][0]
    for camera in ("agentview_image", "robot0_eye_in_hand_image"):
        np.testing.assert_array_equal(alone[camera], stock[camera][::-1])
    assert alone["agentview_image"].mean() == pytest.approx(140, abs=8)  # 104 if textures load as sRGB.


@pytest.mark.parametrize("cause", ["version", "rounding"])
def test_stock_stepping_takes_over_and_gives_the_same_episodes(cause, monkeypatch, caplog):
    view = View("pixels", 64)
    with opened(MICROWAVE, view) as env:
        fast = demonstrate(env, view, 1)
    if cause == "version":
        monkeypatch.setattr("ctxrl.backends.sims.panda.env.EXACT_ON_ROBOSUITE", "0.1")
    else:
        monkeypatch.setattr(type(env.stepper), "agrees_with_stock", lambda self: False)
    with opened(MICROWAVE, view) as env:
        assert type(env.stepper).__name__ == "StockStepper"
        env.reset(5, None)
        slow = demonstrate(env, view, 1)
    assert "stock stepping" in caplog.text
    np.testing.assert_equal((slow.states, slow.obs), (fast.states, fast.obs))


def test_a_stored_episode_replays_in_stock_libero():
    result = ctxrl_json("eval", "--policy", "scripted", "--task", MICROWAVE, "--episodes", 2, "--workers", 1)
    episode = read_episodes(result["path"])[1]
    stock = replay(episode["task"], int(episode["seed"]), episode["init_state"], episode["actions"])
    np.testing.assert_array_equal(episode["states"], stock["states"])
    assert stock["successes"][-1] == (episode["outcome"] == "success")


def test_an_unstable_simulation_is_an_error_not_a_silent_restart():
    with opened(MICROWAVE, View()) as env:
        env.reset(0, None)
        env.world.sim.data.qvel[-1] = 1e30
        with pytest.raises(RuntimeError, match="unstable"):
            env.step(np.zeros(7), observe=False)

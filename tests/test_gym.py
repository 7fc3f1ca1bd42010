from contextlib import closing

import numpy as np
import pytest
from commands import ctxrl_json, read_episodes, refusal
from gymnasium.spaces import Box, Dict
from toy_gym import LIMIT

from ctxrl.backends.sims.gym.description import describe
from ctxrl.backends.sims.gym.spaces import Actions, Observations
from ctxrl.backends.tasks import make_env, resolve_tasks
from ctxrl.core.episode import Plan
from ctxrl.core.errors import UsageError
from ctxrl.core.protocols import Task, View
from ctxrl.core.rollout.jobs import Play

STATE, PIXELS = View(), View("pixels", 16)


def play(name, pushes, view=STATE):
    """An episode for each push, all in one environment and from one seed."""
    task = Task(**describe(f"gym/toy/{name}-v1"), official_starts=0, nouns=())
    with closing(make_env(task, view)) as env:
        job = Play(Plan(task, 0, 0, ""), view, "test")
        return [job.run(env, lambda obs, push=push: np.full((2, 1), push)) for push in pushes]


def test_a_store_is_collected_and_the_environments_chatter_stays_out_of_the_result():
    task = "gym/toy_gym:toy/WalkRight"
    result = ctxrl_json("collect", "--task", task, "--policy", "random", "--episodes", 20, "--workers", 1)
    episodes = read_episodes(result["path"])
    assert 0 < result["successes"] < result["episodes"] == 20
    assert {(episode["task"], episode["prompt"]) for episode in episodes} == {(f"{task}-v1", "walk right")}
    for episode in episodes:
        end = episode["obs/observation"][-1, 0] + episode["actions"][-1, 0] / 2
        assert (episode["outcome"] == "success") == (end > 1)


@pytest.mark.parametrize("name", ["WalkRight", "Late"])
def test_a_failure_that_ends_early_costs_as_much_as_one_that_times_out(name):
    fell, won = play(name, [-1.0, 1.0])
    assert (fell.summary.outcome, fell.summary.steps) == ("failure", LIMIT)
    assert len(fell.decisions["steps"]) == LIMIT / 2
    assert len(np.unique(fell.obs["observation"][3:])) == 1 and fell.obs["observation"][-1] < -1
    assert won.summary.success and won.summary.steps <= 3


def test_observations_precede_their_actions_and_a_reused_environment_repeats_itself():
    first, _, again = play("WalkRight", [0.1, -1.0, 0.1])
    assert (first.summary.outcome, first.summary.steps) == ("failure", LIMIT)
    np.testing.assert_allclose(np.diff(first.obs["observation"][:, 0]), 0.05, atol=1e-6)
    np.testing.assert_equal(first.obs, again.obs)


def test_actions_are_rescaled_and_clipped_part_by_part():
    space = Dict(arm=Box(np.float32([[0, -4]]), np.float32([[10, 0]])), grip=Box(0, 1))
    actions = Actions("", space)
    given = actions.from_unit(np.array([-0.5, 0.5, 7]))
    assert given in space
    np.testing.assert_equal(given, {"arm": [[2.5, -1]], "grip": [1]})
    with pytest.raises(UsageError, match="takes 3 values"):
        actions.from_unit(np.zeros(1))


@pytest.mark.parametrize(
    ("name", "states", "images"),
    [
        ("Seen", {"robot_position", "mode"}, {"front_image", "wrist_image"}),
        ("Drawn", {"observation"}, {"render_image"}),
    ],
)
def test_images_come_upright_and_only_with_pixels(name, states, images):
    (blind,), (seeing,) = play(name, [1.0]), play(name, [1.0], PIXELS)
    assert (set(blind.obs), set(seeing.obs)) == (states, states | images)
    for key in images:
        assert seeing.obs[key].shape[1:] == (16, 16, 3)
        assert seeing.obs[key][0, ::15, ::15, 0].tolist() == [[255, 0], [0, 0]]


def test_the_instruction_comes_from_the_metadata_and_actions_of_two_environments_never_mix():
    drawn, walk = describe("gym/toy/Drawn-v1"), describe("gym/toy/WalkRight-v1")
    assert drawn["instruction"] == "pass the post"
    assert drawn["action_convention"] != walk["action_convention"]


@pytest.mark.parametrize(
    ("name", "view", "cause"),
    [
        ("Silent", STATE, "reports no success"),
        ("Nested", STATE, "not true or false"),
        ("Buttons", STATE, "Discrete actions"),
        ("Unbounded", STATE, "unbounded actions"),
        ("Endless", STATE, "no time limit"),
        ("Eternal", STATE, "over 100,000 steps"),
        ("Drwan", STATE, "Did you mean: `Drawn`"),
        ("WalkRight", PIXELS, "has no images"),
    ],
)
def test_a_refusal_names_its_cause(name, view, cause):
    with pytest.raises(UsageError, match=cause):
        play(name, [0.0], view)


def test_observations_that_would_overwrite_each_other_are_refused():
    with pytest.raises(UsageError, match="both be stored as 'a_b'"):
        Observations("", Dict(a=Dict(b=Box(0, 1)), a_b=Box(0, 1)))


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("gym", "gym/ID"),
        ("gym/absent:A-v0", "No module named 'absent'"),
        ("gym/toy_gym:toy/Dying", "status 3"),
    ],
)
def test_a_name_that_gives_no_environment_is_refused(spec, cause):
    with pytest.raises(UsageError, match=cause):
        resolve_tasks([spec])


def test_an_environment_without_success_stops_the_command_in_one_line():
    assert "reports no success" in refusal(
        "eval", "--task", "gym/Pendulum-v1", "--policy", "random", "--workers", 1
    )


def test_an_environment_that_ignores_its_seed_is_noticed():
    def evaluate(name, out):
        return ctxrl_json(
            "eval", "random", "--task", f"gym/toy_gym:toy/{name}", "--episodes", 3, "--out", out
        )

    assert evaluate("Fixed", "fixed")["single_start"] == ["gym/toy_gym:toy/Fixed-v1"]
    assert "single_start" not in evaluate("Restless", "a") | evaluate("Restless", "b")
    assert "may ignore reset(seed=)" in refusal("compare", "a", "b")


def test_maniskills_batch_axis_tensors_and_registered_time_limit():
    assert describe("gym/toy/Batched-v1")["max_steps"] == LIMIT
    (episode,) = play("Batched", [0], PIXELS)
    assert episode.summary.success and episode.obs["qpos"].tolist() == [[1, 1]]
    assert episode.obs["rgb_image"][0, [0, -1], 0, 0].tolist() == [255, 0]

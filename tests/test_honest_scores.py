"""A score counts what crashed, and counts no start state twice."""

import json
from dataclasses import replace

import numpy as np
import pytest
from commands import ctxrl, ctxrl_json, read_episodes
from stores import random_episode

from ctxrl.backends.tasks import resolve_tasks
from ctxrl.core.methods.svm.heldout import split


def test_a_threshold_is_passed_only_with_crashes_as_failures():
    done = ctxrl("eval", "toy:0", "--task", "toy/raises", "--episodes", 4, "--min-success", 0.9, "--json")
    result = json.loads(done.stdout)
    assert (result["success_rate"], result["success_bounds"], result["passed"]) == (1, [0.75, 1], False)


def test_repeating_the_start_states_does_not_narrow_an_interval():
    results = [
        ctxrl_json("eval", f"toy:{miss}", "--task", "toy/plain", "--episodes", 150, "--out", miss)
        for miss in (0, 5)
    ]
    # Wilson's interval for 50 of 50 begins at 50 / (50 + 1.96²).
    assert (results[0]["start_states"], results[0]["ci95"][0]) == (50, pytest.approx(0.92865, abs=1e-5))
    compared = ctxrl_json("compare", 5, 0)
    assert (compared["pairs"], compared["p_value"]) == (150, pytest.approx(2 * 0.5**50))


@pytest.mark.parametrize("seed", range(5))
def test_no_held_out_episode_shares_its_layout_with_a_training_one(seed):
    rng, episodes = np.random.default_rng(seed), []
    for index in range(40):
        episode = random_episode(index, "success" if rng.random() < 0.4 else "failure")
        episodes.append(replace(episode, summary=replace(episode.summary, seed=1 + index % 10)))
    training, heldout = ({episode.summary.seed for episode in part} for part in split(episodes, 0.25, rng))
    assert heldout and len(training) > len(heldout) and not training & heldout


def test_the_prompt_can_be_the_bddl_text_and_later_stages_keep_that_choice():
    (task,) = resolve_tasks(["libero_object_swap/0"])
    sources = dict(task.other_instructions)
    assert task.instruction == sources["filename"] != sources["bddl"]
    quick = ("--task", task.name, "--policy", "random", "--rounds", 1, "--candidates", 1, "--time-limit", 2)
    ctxrl_json("search-prompts", *quick, "--prompt-source", "bddl", "--out", "search")
    tuned = ctxrl_json("finetune", "search", "--steps", 2, "--time-limit", 2)
    assert [episode["prompt"] for episode in read_episodes(tuned["path"])] == [sources["bddl"]]

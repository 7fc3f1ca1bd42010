import pytest
from commands import ctxrl_json, read_episodes, refusal
from hypothesis import given, settings
from hypothesis import strategies as st

from ctxrl.core.evaluation import tier, wilson_interval


def test_wilson_intervals_worked_out_on_paper():
    # z² = 3.8415. For 0 of 50 the top is z²/(50 + z²); for 5 of 10 the half-width is z/(2·√(10 + z²)).
    assert wilson_interval(0, 50) == pytest.approx((0, 0.07135), abs=1e-5)
    assert wilson_interval(5, 10) == pytest.approx((0.23659, 0.76341), abs=1e-5)


@settings(derandomize=True)
@given(st.integers(0, 5000), st.integers(1, 5000))
def test_an_interval_holds_the_rate_and_mirrors_the_failures(successes, failures):
    episodes = successes + failures
    low, high = wilson_interval(successes, episodes)
    assert 0 <= low <= successes / episodes < high <= 1
    assert wilson_interval(failures, episodes) == pytest.approx((1 - high, 1 - low))


def test_eval_uses_the_original_prompt_unless_told_otherwise():
    command = ("eval", "toy:5", "--task", "toy/a", "--task", "toy/b", "--episodes", 4)
    plain, reworded = ctxrl_json(*command), ctxrl_json(*command, "--prompt", "close the lid")
    assert (plain["success_rate"], plain["episodes"], plain["env_steps"]) == (0, 8, 320)
    assert {episode["prompt"] for episode in read_episodes(plain["path"])} == {"close the box"}
    assert [scored["successes"] for scored in reworded["per_task"].values()] == [4, 4]
    assert reworded["per_task"]["toy/b"]["ci95"] == pytest.approx([0.5101, 1], abs=1e-4)


def test_tasks_fall_into_tiers_by_the_base_policys_results():
    assert [tier(rate) for rate in (0.09, 0.1, 0.79, 0.8)] == ["hard", "medium", "medium", "easy"]
    tasks = ("--task", "toy/plain", "--task", "toy/away", "--episodes", 5)
    ctxrl_json("eval", "toy:0", *tasks, "--out", "base")
    tiers = ctxrl_json("eval", "toy:0", *tasks, "--prompt", "lift it", "--tiers", "base")["tiers"]
    assert {name: (found["tasks"], found["success_rate"]) for name, found in tiers.items()} == {
        "hard": (["toy/away"], 1),
        "easy": (["toy/plain"], 0),
    }
    assert "no result for toy/new" in refusal("eval", "toy:0", "--task", "toy/new", "--tiers", "base")

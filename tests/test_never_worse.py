"""`finetune` plays the base first, and hands on only what its episodes show to be better."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from commands import assert_same_episodes, ctxrl_json, read_episodes

from ctxrl import finetune
from ctxrl.backends.policies import load_policy
from ctxrl.backends.tasks import resolve_tasks
from ctxrl.core.episode import Plan, Summary
from ctxrl.core.finetune.evidence import Evidence, belief
from ctxrl.core.finetune.per_prompt import SavedPolicy, per_prompt_policy
from ctxrl.datasets.store import Store

PLAIN, LIFTED = resolve_tasks(["toy/plain", "toy/lifted"])
QUICK = ("--updates-per-decision", 0.1, "--clone-updates", 100)


def played(task, successes, failures):
    plan = Plan(task, 0, 0, task.instruction)
    return [Summary.of(plan, "", outcome, 9) for outcome in ["success"] * successes + ["failure"] * failures]


def relabel(folder, which):
    store = Store(Path(folder))
    for summary in store.summaries()[which]:
        outcome = "failure" if summary.success else "success"
        store.add(replace(store.read(summary), summary=replace(summary, outcome=outcome)))


def rate(policy, *options):
    return ctxrl_json("eval", policy, *options)["success_rate"]


@pytest.fixture(scope="module")
def skilled(tmp_path_factory):
    """A policy that does both tasks, and comes without its demonstrations."""
    folder = tmp_path_factory.mktemp("skilled")
    tasks = ("--task", PLAIN.name, "--task", LIFTED.name)
    ctxrl_json("collect", *tasks, "--policy", "toy:0", "--episodes", 15, "--out", folder / "store")
    ctxrl_json("pretrain", folder / "store", "--updates", 300, "--out", folder / "base")
    shutil.rmtree(folder / "store")
    return folder / "base"


def test_a_belief_is_the_beta_posterior():
    # Beta(4, 2) has mean 2/3 and variance 8/252.
    found = belief(played(PLAIN, 3, 1))
    assert (found.mean, found.variance) == pytest.approx((2 / 3, 8 / 252))


def test_a_task_that_fell_keeps_the_base_though_the_whole_gained():
    evidence = Evidence([PLAIN, LIFTED])
    evidence.add_base(played(PLAIN, 0, 15) + played(LIFTED, 14, 1))
    evidence.add_tuned(played(PLAIN, 15, 0) + played(LIFTED, 8, 7), newly_cloned=True)
    assert evidence.improved() == [PLAIN]


def test_a_policy_that_collapsed_gives_way_to_its_best_earlier_self():
    evidence = Evidence([PLAIN])
    evidence.add_tuned(played(PLAIN, 27, 3), newly_cloned=True)
    evidence.add_tuned(played(PLAIN, 26, 4), newly_cloned=False)
    assert not evidence.has_declined()
    evidence.add_tuned(played(PLAIN, 3, 7), newly_cloned=True)
    assert evidence.has_declined() and sum(each.success for each in evidence.best()) == 27


def test_one_wrong_label_does_not_ruin_a_good_policy(skilled):
    wrong = ("--task", PLAIN.name, "--policy", "toy:3", "--episodes", 1, "--out", "wrong")
    ctxrl_json("collect", *wrong)
    relabel("wrong", slice(1))
    assert rate(ctxrl_json("finetune", "wrong", "--policy", skilled, "--steps", 0, *QUICK)["path"]) < 0.2
    result = ctxrl_json("finetune", "wrong", "--policy", skilled, "--steps", 1000, *QUICK)
    assert result["curve"][0]["base_tasks"] == [PLAIN.name] and result["change"]["before"]["successes"] >= 3
    assert rate(result["path"]) >= rate(skilled, "--task", PLAIN.name) - 0.04 > 0.9


@pytest.mark.parametrize("seed", range(2))
def test_with_a_fifth_of_the_labels_wrong_it_ends_no_worse(toy_base, seed):
    ctxrl_json("collect", "--policy", toy_base, "--episodes", 30, "--seed", seed, "--out", "store")
    relabel("store", slice(None, None, 5))
    result = ctxrl_json("finetune", "store", "--steps", 1500, "--seed", seed, *QUICK)
    assert rate(result["path"]) >= rate(toy_base)


def test_other_prompts_get_the_very_same_episodes_as_before():
    base = "toy:0.25"
    tuned = ctxrl_json(
        "finetune", "--task", PLAIN.name, "--policy", base, "--steps", 1500, "--residual-scale", 1
    )
    change = tuned["change"]["per_task"][PLAIN.name]
    assert change["handed_on"] == "finetuned" and change["ci95"][0] < change["difference"] < change["ci95"][1]
    actions = []
    for policy in (base, tuned["path"]):
        run = ctxrl_json("eval", policy, "--task", LIFTED.name, "--episodes", 3)
        actions.append([episode["actions"] for episode in read_episodes(run["path"])])
    assert_same_episodes(*actions)


def test_a_second_finetuning_builds_on_the_first_ones_episodes_and_meets_new_layouts(toy_base):
    first = ctxrl_json("finetune", toy_base, "--steps", 400, *QUICK)
    second = ctxrl_json("finetune", first["path"], "--steps", 400, *QUICK)
    assert second["reused_env_steps"] == first["env_steps"]
    assert second["cloned_episodes"] >= sum(point["successes"] for point in first["curve"])
    stores = (toy_base.parent / "store", first["path"])
    demonstrated, finetuned = ({episode["seed"] for episode in read_episodes(store)} for store in stores)
    assert not demonstrated & finetuned


@pytest.mark.parametrize("budget", [1, 41, 130])
def test_the_budget_is_passed_by_less_than_one_episode(budget):
    result = ctxrl_json("finetune", "--task", PLAIN.name, "--policy", "toy:5", "--steps", budget)
    assert budget <= result["env_steps"] < budget + PLAIN.max_steps


def test_a_run_with_a_crashed_episode_can_finish():
    command = ("finetune", "--task", "toy/flaky", "--policy", "toy:0", "--steps", 300, "--out", "run")
    first = ctxrl_json(*command)
    assert first["errors"] and ctxrl_json(*command) == first


def test_the_base_rounds_are_the_bases_and_each_cloning_restarts_the_steering(toy_base, monkeypatch):
    monkeypatch.setattr(Evidence, "in_doubt", lambda evidence: [PLAIN])
    result = finetune(toy_base, steps=1500, clone_updates=1, updates_per_decision=0.2, workers=1)
    curve = [point.model_dump() for point in result.curve]
    players = [episode["policy"] for episode in read_episodes(result)]
    base_rounds = [players[point["played"] - 1] for point in curve if "base_tasks" in point]
    assert len(base_rounds) > 1 and len(set(base_rounds)) == 1
    after_cloning = [players[point["played"]] for point in curve if "cloned_episodes" in point]
    assert len(after_cloning) > 1 and len({player.partition("+")[2] for player in after_cloning}) == 1


def test_after_a_decline_the_policy_of_the_best_stretch_is_handed_on(monkeypatch):
    def peak_at_once(evidence, episodes, newly_cloned):
        evidence.latest = list(episodes)
        evidence.peak = evidence.peak or evidence.latest

    monkeypatch.setattr(Evidence, "add_tuned", peak_at_once)
    monkeypatch.setattr(Evidence, "has_declined", lambda evidence: True)
    monkeypatch.setattr(Evidence, "in_doubt", lambda evidence: [])
    monkeypatch.setattr(Evidence, "improved", lambda evidence: [PLAIN])
    result = finetune(task=PLAIN.name, policy="toy:0.3", iterations=3, updates_per_decision=0.1, workers=1)
    players = [read_episodes(result)[point.played - 1]["policy"] for point in result.curve[1:]]
    assert result.policy.partition("/")[0] == players[0] != players[-1]


def test_a_crash_counts_against_the_policy_that_crashed():
    evidence, crashes = Evidence([PLAIN]), [replace(each, outcome="error") for each in played(PLAIN, 0, 20)]
    evidence.add_base(played(PLAIN, 10, 10))
    evidence.add_tuned(played(PLAIN, 8, 0) + crashes, newly_cloned=True)
    assert not evidence.improved()


def test_each_row_of_a_batch_goes_to_the_policy_for_its_prompt(toy_base):
    tuned, earlier = (load_policy(str(toy_base), [], "cpu") for _ in range(2))
    tuned.trainable_parameters()[0].detach().neg_()
    both = per_prompt_policy(tuned, SavedPolicy.of(earlier, Path("earlier"), lambda _: earlier), ["close it"])
    prompts = ["lift it", "Close it!", "lift it", "close it"]
    obs = {"robot_position": np.linspace(0, 1, 8).reshape(4, 2), "robot_clock": np.zeros((4, 1))}

    def actions(policy):
        return policy.act(obs, prompts, [np.random.default_rng(row) for row in range(4)])["actions"]

    np.testing.assert_equal(actions(both)[1::2], actions(tuned)[1::2])
    np.testing.assert_equal(actions(both)[::2], actions(earlier)[::2])


def test_the_base_is_played_again_before_a_long_last_round_could_use_up_the_budget():
    # The rounds end at 200 and 600 of 900 steps, so a third would begin before the last quarter.
    result = ctxrl_json("finetune", "--task", PLAIN.name, "--policy", "toy:5", "--steps", 900)
    assert ["base_tasks" in point for point in result["curve"]] == [True, False, True]

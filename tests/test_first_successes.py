"""How `auto` finds a success for a task that has none, and shares its budget."""

import contextlib
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from commands import ctxrl_json, read_episodes
from test_layouts import TASK, made_up

from ctxrl.backends.tasks import demonstrator, make_env, resolve_tasks
from ctxrl.core.episode import REPLAY, Plan, Summary
from ctxrl.core.finetune.context import PriorData
from ctxrl.core.methods.auto.budget import FirstSuccesses, shared_out
from ctxrl.core.methods.auto.replay import related
from ctxrl.core.methods.auto.successes import Successes
from ctxrl.core.protocols import Goal, View
from ctxrl.core.rollout.jobs import Play


def summary(task, outcome="failure", prompt=None, policy=""):
    return Summary.of(Plan(task, 0, 0, prompt or task.instruction), policy, outcome, 70)


def test_a_success_is_carried_to_swapped_objects_unless_rollouts_are_all_there_is():
    ctxrl_json(
        "collect", "--task", "libero_object/0", "--policy", "scripted", "--episodes", 1, "--out", "one"
    )
    ctxrl_json("pretrain", "one", "--updates", 20, "--out", "base")
    run = ("finetune", "base", "--task", "libero_object_swap/0", "--time-limit", 200, "--clone-updates", 2)
    run += ("--updates-per-decision", 0, "--workers", 1)
    result = ctxrl_json(*run, "--steps", 900, "--out", "helped")
    episodes = read_episodes("helped")
    replays = [each for each in episodes if each["policy"] == REPLAY]
    assert len(replays) == 2 and all(each["outcome"] == "success" for each in replays)
    assert result["env_steps"] == sum(each["num_samples"] for each in episodes)
    assert (result["simulator_help"], result["cloned_episodes"]) == (["moved layouts", "replays"], 2)
    assert not any(point["successes"] for point in result["curve"])  # They are not the policy's own.
    assert all(each["official_start"] == -1 for each in episodes)
    longer = ctxrl_json(*run, "--steps", 1200, "--out", "helped")
    assert longer["curve"][: len(result["curve"])] == result["curve"]

    alone = ctxrl_json(*run, "--steps", 600, "--rollouts-only", "--out", "alone")
    assert (alone["simulator_help"], alone["curve"][1]["looked_by"]) == ([], "search")


def test_sources_do_the_same_deed_and_those_on_the_same_things_come_first():
    drawer, stove, wine, cabinet, plate = resolve_tasks(f"libero_goal/{each}" for each in (0, 1, 2, 4, 8))
    tasks = {task.name: task for task in (drawer, wine, stove)}
    successes = [replace(made_up(), summary=summary(task, "success")) for task in tasks.values()]
    assert [source.task for source in related(plate, successes, tasks)] == [stove, wine]
    best = related(cabinet, successes, tasks)[0]
    assert {best.task.objects[theirs]: cabinet.objects[ours] for theirs, ours in best.slots.items()} == {
        "akita_black_bowl": "akita_black_bowl",
        "flat_stove": "wooden_cabinet",
    }


def test_an_episode_is_credited_to_another_task_whose_goal_it_reached():
    drawer, stove, plate = resolve_tasks(f"libero_goal/{each}" for each in (0, 7, 8))
    plan = Plan(drawer, 0, 0, drawer.instruction, other_tasks=(stove, plate))
    with contextlib.closing(make_env(drawer, View())) as env:
        episode = Play(plan, View(), "", demonstrator([drawer])).run(env, None)
        assert episode.summary.success and not episode.summary.other_goals
        # The same deeds, played for a task that they do not solve.
        plan = replace(plan, other_tasks=(replace(drawer, instruction="pull it"), stove))
        episode = Play(plan, View(), "", demonstrator([drawer])).run(env, None)
    failed = replace(episode.summary, task=plate.name, outcome="failure")
    assert failed.other_goals == {drawer.name: failed.steps}
    shorter = replace(failed, reached=f'{{"{drawer.name}": 30}}')
    successes = Successes(PriorData(), [drawer, plate], lambda each: replace(episode, summary=each))
    (credited,) = successes.own([shorter])
    assert (credited.summary.task, credited.summary.original_prompt) == (drawer.name, drawer.instruction)
    assert len(credited.actions) == len(credited.obs["object"]) == 30
    assert successes.solved([shorter]) == {drawer.name}


def test_only_tasks_that_begin_alike_share_a_scene():
    assert len({task.scene for task in resolve_tasks(["libero_goal"])}) == 1
    assert len({task.scene for task in resolve_tasks(["libero_spatial"])}) == 10


class Numbered:
    def propose(self, task, history, count):
        return [f"wording {len(history)}"]


def test_each_way_gets_its_turn_until_one_pays():
    task = replace(TASK, goals=(Goal("put", 1, 2, ""),), objects=("drawer", "bowl", "plate"))
    other, shown = replace(task, name="made/other"), made_up()
    shown = replace(shown, summary=summary(other, "success"), states=np.zeros((70, 1)))
    prior = PriorData(rehearsal=[shown], rehearsed_tasks=[other])
    chooser = FirstSuccesses([task], prior, Successes(prior, [task], None), Numbered(), may_replay=True)
    played, ways = [summary(task)], []
    for _ in range(6):
        replays, prompts = chooser.next_round(played)
        ways.append(REPLAY if replays else prompts.get(task, "plain"))
        played += [summary(task, prompt=prompts.get(task), policy=REPLAY if replays else "")] * 2
    assert ways == [REPLAY, "wording 1", "plain", REPLAY, "wording 2", "plain"]
    assert chooser.next_round([*played, summary(task, "success", "wording 3")]) == ({}, {})


@pytest.mark.parametrize("others", ["success", "failure"])
def test_most_episodes_go_to_the_task_that_can_still_gain(others):
    settled, halfway = TASK, replace(TASK, name="made/halfway")
    recent = [summary(settled, others)] * 10 + [summary(halfway), summary(halfway, "success")] * 5
    assert Counter(shared_out([settled, halfway], recent, 10)) == {halfway: 10}
    assert settled in shared_out([settled, halfway], recent[10:], 10)  # Its evidence has grown old.

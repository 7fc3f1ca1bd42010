import math

import numpy as np
import pytest
import torch
from commands import ctxrl, ctxrl_json, refusal
from episodes import make_episode

from ctxrl.core.rewards.heldout import auc, split, train_discriminator
from ctxrl.core.rewards.svm import Discriminator, SvmReward
from ctxrl.core.settings import DiscriminatorSettings

HERE, THERE = [0, 0], [1, 1]


def fitted(episodes, updates=300, **settings):
    reward = SvmReward(Discriminator.untrained(episodes, 0), **settings)
    rows = [reward.file(episode) for episode in episodes]
    reward.fit(updates, torch.Generator().manual_seed(0))
    return reward, rows


def test_the_logit_is_the_log_ratio_of_visitations_however_unequal_the_classes():
    # Successes spend ¾ of their time here and failures ¼, so the logits are ±log 3.
    episodes = [make_episode([HERE] * 3 + [THERE])] + [make_episode([HERE] + [THERE] * 3, success=False)] * 20
    reward, rows = fitted(episodes, weight=0.1, clip=5)
    assert reward.bonus(rows[0])[[0, 3]].tolist() == pytest.approx(
        [0.1 * math.log(3), -0.1 * math.log(3)], abs=0.03
    )


def test_the_bonus_is_clipped():
    reward, rows = fitted([make_episode([HERE]), make_episode([THERE], success=False)], weight=0.3, clip=2)
    assert reward.bonus(torch.cat(rows)).tolist() == pytest.approx([0.6, -0.6])


def test_an_easy_task_earns_no_bonus_for_being_easy():
    easy = [make_episode([HERE], success=number > 0, task="toy/easy") for number in range(10)]
    hard = [make_episode([THERE], success=number == 0, task="toy/hard") for number in range(10)]
    reward, rows = fitted(easy + hard, clip=5)
    assert reward.bonus(torch.cat(rows)).abs().max() < 0.2  # Unbalanced, it would be log 9.


def test_a_task_with_one_class_gets_no_bonus():
    mixed = [make_episode([HERE]), make_episode([THERE], success=False)]
    reward, rows = fitted([*mixed, make_episode([THERE], success=False, task="toy/cold")], 20)
    assert [reward.bonus(row).item() != 0 for row in rows] == [True, True, False]


def test_auc_worked_out_on_paper():
    # Of six pairs the positive wins four and ties one.
    assert auc(np.array([1, 2, 3]), np.array([2, 4])) == 4.5 / 6


def test_the_score_is_on_whole_episodes_that_were_never_seen():
    rng = np.random.default_rng(0)
    # Each episode has its own spot and an arbitrary label: only memorising could tell them apart.
    episodes = [make_episode([rng.normal(size=30)] * 5, success=number % 2 == 0) for number in range(200)]
    training, heldout = split(episodes, 0.25, rng)
    assert len(heldout) == 50 and not {*map(id, training)} & {*map(id, heldout)}
    _, results = train_discriminator(episodes, DiscriminatorSettings(updates=200), 0)
    assert results["heldout_auc"] < 0.7


def test_train_disc_scores_a_real_difference_and_points_to_the_search_without_successes():
    collect = ("collect", "--task", "toy/plain", "--episodes", 8, "--policy")
    ctxrl_json(*collect, "toy:5", "--out", "failures")
    ctxrl_json(*collect, "toy:0", "--out", "successes")
    assert "search-prompts" in refusal("train-disc", "failures")
    one_sided = ctxrl("train-disc", "successes", "--json")
    assert "untrained" in one_sided.stderr and '"heldout_auc": null' in one_sided.stdout
    assert ctxrl_json("train-disc", "failures", "-", stdin="successes\r\n")["heldout_auc"] > 0.95

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import ctxrl, ctxrl_json, refusal
from episodes import make_episode
from PIL import Image

from ctxrl.core.methods.registry import FinetuneSettings
from ctxrl.core.methods.svm.heldout import auc, calibration_error, split, train_discriminator
from ctxrl.core.methods.svm.reward import Discriminator, SvmReward, shaped
from ctxrl.core.methods.svm.settings import HeldoutSettings

HERE, THERE = [0, 0], [1, 1]


def fitted(episodes, updates=300, kind=SvmReward, **settings):
    torch.manual_seed(0)
    settings = FinetuneSettings(**settings)
    reward = kind(Discriminator.untrained(episodes, None, settings), settings)
    rows = [reward.add_episode(episode) for episode in episodes]
    reward.fit(updates, torch.Generator().manual_seed(0))
    return reward, rows


def test_the_logit_is_the_log_ratio_of_visitations_however_unequal_the_classes():
    # Successes spend ¾ of their time here and failures ¼, so the logits are ±log 3.
    episodes = [make_episode([HERE] * 3 + [THERE])] + [make_episode([HERE] + [THERE] * 3, success=False)] * 20
    reward, rows = fitted(episodes, svm_weight=0.1, svm_clip=5)
    assert reward.bonus(rows[0])[[0, 3]].tolist() == pytest.approx(
        [0.1 * math.log(3), -0.1 * math.log(3)], abs=0.03
    )


def test_without_balance_the_logit_shifts_by_the_ratio_of_the_classes():
    episodes = [make_episode([HERE])] + [make_episode([HERE], success=False)] * 3
    reward, rows = fitted(episodes, svm_weight=0.2, svm_clip=5, balance=False)
    assert reward.bonus(rows[0]).item() == pytest.approx(0.2 * math.log(1 / 3), abs=0.03)


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("logit", math.log(3)),
        ("log", math.log(0.75)),
        ("softplus", math.log(4)),
        ("odds", 2),
        ("probability", 0.75),
    ],
)
def test_the_five_forms_at_three_to_one(form, expected):
    settings = FinetuneSettings(svm_form=form, svm_weight=0.5, svm_clip=2)
    assert shaped(torch.tensor(math.log(3)), settings).item() == pytest.approx(0.5 * expected)


def test_only_a_discriminator_that_sees_the_time_learns_that_failures_run_longer():
    episodes = [make_episode([HERE] * 50), make_episode([HERE] * 200, success=False)]
    for timestep, gap in ((False, pytest.approx(0)), (True, pytest.approx(0.3 * (math.log(4) + 3), abs=0.2))):
        reward, rows = fitted(episodes, timestep=timestep)
        early, late = reward.bonus(rows[1])[[0, -1]].tolist()
        assert early - late == gap


def test_a_discriminator_that_only_tells_the_time_is_reported(caplog):
    clock = np.arange(40.0)[:, None].repeat(2, axis=1)
    episodes = [make_episode(clock[: 10 if n % 2 else 40], success=n % 2, index=n) for n in range(8)]
    train_discriminator(episodes, None, HeldoutSettings(updates=50), 0)
    assert "the time alone predicts as well" in caplog.text


def test_calibration_worked_out_on_paper():
    # Every step gets f = ¾, but with equal classes only half succeed.
    assert calibration_error(np.full(9, math.log(3)), np.full(2, math.log(3))) == pytest.approx(0.25)


def test_the_bonus_is_clipped():
    reward, rows = fitted(
        [make_episode([HERE]), make_episode([THERE], success=False)], svm_weight=0.3, svm_clip=2
    )
    assert reward.bonus(torch.cat(rows)).tolist() == pytest.approx([0.6, -0.6])


def test_an_easy_task_earns_no_bonus_for_being_easy():
    easy = [make_episode([HERE], success=number > 0, task="toy/easy") for number in range(10)]
    hard = [make_episode([THERE], success=number == 0, task="toy/hard") for number in range(10)]
    reward, rows = fitted(easy + hard, svm_weight=0.2, svm_clip=5)
    assert reward.bonus(torch.cat(rows)).abs().max() < 0.04  # Unbalanced, it would be 0.2·log 9.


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
    episodes = [
        make_episode([rng.normal(size=30)] * 5, success=number % 2 == 0, index=number)
        for number in range(200)
    ]
    training, heldout = split(episodes, 0.25, rng)
    assert len(heldout) == 50 and not {*map(id, training)} & {*map(id, heldout)}
    *_, results = train_discriminator(episodes, None, HeldoutSettings(updates=200), 0)
    assert results["heldout_auc"] < 0.7


def test_train_disc_scores_a_real_difference_and_points_to_the_search_without_successes():
    collect = ("collect", "--task", "toy/plain", "--episodes", 8, "--policy")
    ctxrl_json(*collect, "toy:5", "--out", "failures")
    ctxrl_json(*collect, "toy:0", "--out", "successes")
    assert "search-prompts" in refusal("train-disc", "failures")
    one_sided = ctxrl("train-disc", "successes", "--json")
    assert "untrained" in one_sided.stderr and '"heldout_auc": null' in one_sided.stdout
    scored = ctxrl_json("train-disc", "failures", "-", stdin="successes\r\n")
    assert scored["heldout_auc"] > 0.95 > scored["time_only_auc"] > 0.5
    assert scored["calibration_error"] < 0.1 and scored["clipped_share"] > 0.5
    traces = json.loads(Path(scored["path"], "heldout.json").read_text())
    assert sorted(trace["success"] for trace in traces) == [False, False, True, True]
    assert np.array(Image.open(Path(scored["path"], "reward.png"))).std() > 0

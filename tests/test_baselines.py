import json
import math

import numpy as np
import pytest
import torch
from chat_server import completion, images, serving
from commands import ctxrl_json, refusal
from episodes import make_episode
from test_svm import HERE, THERE, fitted
from test_vlm import decoded

from ctxrl.backends.vlms import load_judge
from ctxrl.core.methods.baselines.gvl import GvlReward
from ctxrl.core.methods.baselines.learned import GailReward, RndReward, SasrReward, SorsReward
from ctxrl.core.methods.registry import FinetuneSettings
from ctxrl.core.nets.observations import ObservationEncoder
from ctxrl.core.settings import VlmSettings


def test_gail_counts_the_learners_own_successes_against_it():
    reward, (rows,) = fitted([make_episode([HERE])], 0, GailReward)
    for _ in range(3):
        reward.add_episode(make_episode([HERE]), own=True)
    reward.fit(100, torch.Generator().manual_seed(0))
    assert reward.bonus(rows).item() == pytest.approx(0.3 * math.log(2), abs=0.02)  # −log(1 − ½)


def test_sors_ranks_by_outcome_and_not_by_length():
    episodes = [make_episode([HERE] * 2), make_episode([THERE] * 40, success=False)]
    reward, rows = fitted(episodes, 100, SorsReward)
    better, worse = (reward.bonus(found).mean() for found in rows)
    assert 0.6 >= better > worse + 0.2 > -0.4


def test_rnd_pays_for_what_it_has_not_seen():
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    seen, unseen = (make_episode(rng.normal(centre, 0.05, (50, 2))) for centre in (HERE, THERE))
    obs_encoder = ObservationEncoder.fitted([seen, unseen], None)
    reward = RndReward(obs_encoder, FinetuneSettings())
    familiar = reward.add_episode(seen)
    reward.learn(50, torch.Generator().manual_seed(0))
    assert reward.bonus(familiar).mean() < 0.2 and reward.bonus(
        obs_encoder.of(unseen)
    ).mean() == pytest.approx(0.6)


def test_sasr_draws_from_the_beta_of_its_counts():
    torch.manual_seed(0)
    episodes = [make_episode([HERE] * 80), make_episode([HERE] * 20 + [THERE] * 50, success=False)]
    reward = SasrReward(ObservationEncoder.fitted(episodes, None), FinetuneSettings())
    here, there = (reward.add_episode(episode)[-1:] for episode in episodes)
    # A tenth of the steps is retained, so here is Beta(8 + 1, 2 + 1), with mean ¾.
    np.testing.assert_allclose(reward.counts(torch.cat([here, there])), [[2, 8], [5, 0]], atol=0.5)
    assert reward.bonus(here.expand(2000, -1)).mean() == pytest.approx(0.6 * 0.75, abs=0.02)


def reading_the_clock(request):
    """The toy's frames are as bright as the step's number."""
    return completion(json.dumps({"progress": [int(decoded(url).mean()) for url in images(request)[1:]]}))


def test_gvl_shuffles_the_frames_and_puts_the_answers_back_in_order(monkeypatch, tmp_path):
    def film(episode, rows):
        return np.broadcast_to(rows[:, None, None, None], (len(rows), 16, 16, 3)).astype(np.uint8)

    monkeypatch.setenv("OPENAI_API_KEY", "none")
    replies = iter([completion('{"progress": [1, 2]}'), completion('{"progress": [1, 2, 3, 4, 5, 6, NaN]}')])
    with serving(lambda request: next(replies, None) or reading_the_clock(request), monkeypatch) as requests:
        reward = GvlReward(load_judge("openai:test", VlmSettings(), "cpu")(tmp_path), film, 0.5)
        rows = [reward.add_episode(make_episode([HERE] * 71)) for _ in range(2)]
    np.testing.assert_allclose(reward.bonus(rows[1]), 0.5 * np.arange(71) / 100, atol=0.006)
    shown = [decoded(url).mean() for url in images(requests[0])]
    assert len(requests) == 3 and shown[0] == 0 and shown != sorted(shown)


def test_gvl_from_the_command_line(monkeypatch):
    command = ("finetune", "--task", "toy/plain", "--policy", "toy:0.3", "--reward", "gvl", "--steps", 1)
    assert "--vlm" in refusal(*command)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    with serving(reading_the_clock, monkeypatch) as requests:
        result = ctxrl_json(
            *command, "--vlm", "openai:test", "--round-episodes", 2, "--updates-per-decision", 1
        )
    assert requests and result["curve"][0]["reward"] > -0.95

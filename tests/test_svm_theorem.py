"""SVM's guarantee by exact dynamic programming, and ctxrl's own about stalling."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ctxrl.core.methods.registry import FinetuneSettings
from ctxrl.core.methods.svm.reward import shaped

STATES, ACTIONS, HORIZON = 6, 3, 4
GOAL = STATES - 1  # An episode succeeds if it ends here.


def visits(moves, actions):
    """Each (time, state, action) of an episode, and whether it succeeded."""
    state, seen = 0, []
    for time, action in enumerate(actions):
        seen.append((time, state, action))
        state = moves[state, action]
    return seen, state == GOAL


def count_based_bonus(episodes, reward_settings):
    counts = np.zeros((2, HORIZON, STATES, ACTIONS))
    for seen, success in episodes:
        for visit in seen:
            counts[int(success)][visit] += 1
    minus, plus = torch.from_numpy(counts / counts.sum(axis=(2, 3), keepdims=True).clip(min=1))
    logits = (plus / minus).nan_to_num(0, torch.inf).log()  # What no success visited scores −β, 0/0 too.
    return shaped(logits, reward_settings).numpy()


def best_returns(moves, bonus):
    """The most that a failing episode and a successful one can earn."""
    value = np.where((np.arange(STATES) == GOAL) == [[False], [True]], [[0.0], [1.0]], -np.inf)
    for time in reversed(range(HORIZON)):
        value = (bonus[time] + value[:, moves]).max(axis=-1)
    return value[:, 0]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.integers(0, 2**32), st.integers(2, 60), st.floats(0.01, 100), st.floats(0.1, 20))
def test_every_maximiser_of_the_svm_reward_succeeds(seed, episodes, weight, clip):
    rng = np.random.default_rng(seed)
    moves = rng.integers(STATES, size=(STATES, ACTIONS))
    data = [visits(moves, rng.integers(ACTIONS, size=HORIZON)) for _ in range(episodes)]
    assume(any(success for _, success in data))
    bonus = count_based_bonus(data, FinetuneSettings.model_construct(svm_weight=weight, svm_clip=clip))
    failing, succeeding = best_returns(moves, bonus)
    assert succeeding > failing


def test_the_dynamic_programme_agrees_with_trying_everything_and_an_arbitrary_bonus_misleads():
    rng, misled = np.random.default_rng(0), 0
    for _ in range(20):
        moves, bonus = (
            rng.integers(STATES, size=(STATES, ACTIONS)),
            rng.normal(0, 3, (HORIZON, STATES, ACTIONS)),
        )
        best = [-np.inf, -np.inf]
        for actions in itertools.product(range(ACTIONS), repeat=HORIZON):
            seen, success = visits(moves, actions)
            best[int(success)] = max(best[int(success)], success + sum(bonus[visit] for visit in seen))
        assert best_returns(moves, bonus).tolist() == pytest.approx(best)
        misled += best[0] > best[1] > -np.inf
    assert misled


def test_by_default_the_best_stall_pays_less_than_the_worst_finish():
    default = FinetuneSettings()
    for bound in (shaped(torch.tensor(1e6), default).item(), default.bonus_weight):
        finishing = -bound
        for delay in range(1, 500):
            waiting = sum((bound - 1) * default.discount**step for step in range(delay))
            assert waiting + default.discount**delay * finishing < finishing
    with pytest.raises(ValueError, match="stalling"):
        FinetuneSettings(svm_weight=0.1, svm_clip=20)

from dataclasses import replace

import numpy as np
import pytest
from commands import ctxrl
from stores import make_artifact, random_episode

from ctxrl.core.comparison import mcnemar, paired_interval
from ctxrl.core.errors import UsageError
from ctxrl.pipeline.commands import CompareOptions

OUTCOMES = {"+": "success", "-": "failure", "!": "error"}


def evaluation(name, outcomes, command="eval", **options):
    episodes = [random_episode(index, OUTCOMES[mark], **options) for index, mark in enumerate(outcomes)]
    return make_artifact(name, episodes, command)


@pytest.mark.parametrize(
    ("counts", "limits"),
    [  # Table III of Newcombe (1998).
        ((36, 2, 12, 0), (0.0569, 0.3404)),
        ((20, 2, 12, 16), (0.0562, 0.3292)),
        ((35, 0, 14, 1), (0.1461, 0.4175)),
        ((54, 0, 0, 0), (-0.0664, 0.0664)),
    ],
)
def test_the_interval_is_the_published_one(counts, limits):
    assert paired_interval(*counts) == pytest.approx(limits, abs=5e-5)


def test_the_interval_covers_the_true_difference():
    draws = np.random.default_rng(0).multinomial(50, [0.45, 0.05, 0.2, 0.3], size=2000)
    limits = np.array([paired_interval(*counts) for counts in draws.tolist()])
    assert 0.94 < np.mean((limits[:, 0] < 0.15) & (limits[:, 1] > 0.15)) < 0.98


def test_the_test_is_two_sided_and_exact():
    assert mcnemar(1, 5) == mcnemar(5, 1) == pytest.approx(2 * (1 + 6) / 64)
    assert mcnemar(0, 0) == mcnemar(3, 3) == 1


def test_only_episodes_with_an_outcome_in_both_runs_are_paired():
    evaluation("a", "+--+-!+")
    evaluation("b", "+++--+!++")
    result = CompareOptions(runs=["a", "b"]).run()
    assert (result["pairs"], result["only_a"], result["only_b"], result["difference"]) == (5, 1, 2, 0.2)
    assert [(result[side]["successes"], result[side]["unpaired"]) for side in "ab"] == [(2, 2), (3, 4)]
    assert result["per_task"]["toy/plain"]["ci95"] == list(paired_interval(1, 1, 2, 1))
    row = ctxrl("compare", "a", "-", stdin="b").stdout.splitlines()[-1]
    assert row.split()[:7] == ["toy/plain", "40%", "60%", "5", "1", "2", "+20.0%"]


def changed(**changes):
    artifact = evaluation("b", "+")
    artifact.manifest = artifact.manifest.model_copy(update=changes)
    artifact.save()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: evaluation("b", "+", seed=1), "same --seed"),
        (lambda: evaluation("b", "+", evaluation=True), "fresh layouts"),
        (lambda: evaluation("b", "+", task="toy/away"), "share no episode"),
        (lambda: evaluation("b", "+", "finetune"), "made by finetune"),
        (
            lambda: make_artifact("b", [replace(random_episode(0), init_state=np.ones(2))]),
            "differ in episode 0",
        ),
        (lambda: changed(versions={"mujoco": "3.4.0"}), r"mujoco .* and 3\.4\.0"),
        (lambda: changed(results=None), "unfinished"),
    ],
)
def test_runs_that_differ_in_simulator_or_start_states_are_not_paired(make, message):
    evaluation("a", "-")
    make()
    with pytest.raises(UsageError, match=message):
        CompareOptions(runs=["a", "b"]).run()

import json
import math
import shutil
import subprocess
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import CTXRL, ctxrl_json, read_episodes, refusal
from episodes import make_episode

from ctxrl.backends.policies import load_saved
from ctxrl.backends.tasks import resolve_tasks
from ctxrl.core.finetune.context import Context
from ctxrl.core.finetune.reward import Reward
from ctxrl.core.methods.pde.curriculum import Curriculum, mixed_log_prob
from ctxrl.core.methods.ppo.learner import Experience, Ppo, advantages, surrogate
from ctxrl.core.methods.ppo.settings import PpoSettings

ORIGINAL, POOLED = "close the box", "shut the lid"


def outcomes(successes, failures, prompt=ORIGINAL, task="toy/plain"):
    results = [True] * successes + [False] * failures
    return [make_episode([[0, 0]], success=result, prompt=prompt, task=task).summary for result in results]


def curriculum(**settings):
    tasks = resolve_tasks(["toy/plain", "toy/other", "toy/empty"])
    return Curriculum(
        tasks, {"toy/plain": ["a", "b", "c"], "toy/other": ["d"]}, PpoSettings(**settings)
    ), tasks


def test_equations_6_and_7_worked_out_on_paper():
    schedule, _ = curriculum()
    alphas = [schedule.alpha("toy/plain")]
    for summaries in (
        outcomes(1, 1) + outcomes(5, 0, "a"),
        outcomes(5, 0, "a"),
        outcomes(2, 0),
        outcomes(2, 0),
    ):
        schedule.update(summaries)
        alphas.append(schedule.alpha("toy/plain"))
    # s̄ = 0; 0.3·½ = 0.15; unchanged; 0.3 + 0.7·0.15 = 0.405; 0.3 + 0.7·0.405 = 0.5835. And c = ½.
    assert alphas == pytest.approx([0.05, 0.3, 0.3, 0.81, 1])
    assert (schedule.alpha("toy/other"), schedule.alpha("toy/empty")) == (0.05, 1)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"alpha_min": 0.4}, {ORIGINAL: 0.4, "a": 0.2, "b": 0.2, "c": 0.2}),
        ({"alpha_min": 0.4, "pool_size": 2}, {ORIGINAL: 0.4, "a": 0.3, "b": 0.3}),
        ({"explore_with": "best"}, {"a": 1}),
        ({"explore_with": "original"}, {ORIGINAL: 1}),
    ],
)
def test_equation_5_and_its_ablations(settings, expected):
    (schedule, tasks), rng = curriculum(**settings), np.random.default_rng(0)
    drawn = Counter(schedule.prompt(tasks[0], rng) for _ in range(5000))
    assert {prompt: count / 5000 for prompt, count in drawn.items()} == pytest.approx(expected, abs=0.02)


def test_equation_8_against_the_unmixed_old_probability():
    # π(a|p) = 0.4 = π_old and π(a|p₀) = 0.1 give a ratio of √(0.4·0.1)/0.4 = ½.
    sent, original = (torch.tensor(math.log(chance), requires_grad=True) for chance in (0.4, 0.1))
    objective = surrogate(mixed_log_prob(sent, original, "mixed") - math.log(0.4), torch.tensor(2.0))
    objective.backward()
    assert [objective.item(), sent.grad.item(), original.grad.item()] == pytest.approx([1, 0.5, 0.5])
    assert [mixed_log_prob(sent, original, name) for name in ("pool", "original")] == [sent, original]


def test_the_clip_and_the_dual_clip():
    ratios, gains = torch.tensor([1.5, 0.5, 0.5, 2, 10, 1e30]), torch.tensor([1.0, 1, -1, -1, -1, -1])
    assert surrogate(ratios.log(), gains).tolist() == pytest.approx([1.2, 0.5, -0.8, -2, -3, -3])


def test_gae_worked_out_on_paper():
    # δ = (0.9·0.8 − 0.5, 1 − 0.8) = (0.22, 0.2), and A₀ = 0.22 + 0.9·0.5·0.2.
    assert advantages(np.array([0.0, 1]), np.array([0.5, 0.8]), 0.9, 0.5) == pytest.approx([0.31, 0.2])


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    """A policy that fails under the original prompt, and a pool under which it succeeds."""
    folder = tmp_path_factory.mktemp("ppo")
    collect = ("collect", "--policy", "toy:0", "--prompt")
    ctxrl_json(*collect, POOLED, "--task", "toy/plain", "--out", folder / "lid")
    ctxrl_json(*collect, "lift the box", "--task", "toy/away", "--out", folder / "away")
    ctxrl_json("pretrain", folder / "lid", folder / "away", "--updates", 300, "--out", folder / "base")
    (folder / "prompts.txt").write_text(POOLED)
    options = ("--policy", folder / "base", "--prompts", folder / "prompts.txt", "--out", folder / "search")
    ctxrl_json("search-prompts", "--task", "toy/plain", *options)
    return folder / "search"


@pytest.mark.parametrize(("sent", "passes"), [(POOLED, 2), (ORIGINAL, 1)])
def test_gradients_flow_through_each_pass_and_the_ratio_starts_at_one_without_a_pool(search, sent, passes):
    policy = load_saved(search.parent / "base" / "policy", "cpu")
    obs = {"robot_position": np.zeros((4, 2)), "robot_clock": np.zeros((4, 1))}
    # Much noise keeps the two prompts' probabilities close, so that the ratio is not lost in rounding.
    decided = policy.explore(
        obs, [sent] * 4, [np.random.default_rng(row) for row in range(4)], noise_level=10
    )
    columns = decided | {"advantage": np.ones(4), "return": decided["value"], "success": np.ones(4)}
    columns |= {"sent": np.full(4, sent), "original": np.full(4, ORIGINAL)}
    learner = Ppo(
        Context(PpoSettings(guard="none", noise_level=10), policy, [], policy.view, torch.device("cpu")),
        Reward(),
    )
    texts = []
    policy.network.text_in.register_forward_hook(lambda layer, given, output: texts.append(output))
    losses = learner.losses(Experience(obs, columns), np.arange(4))
    assert [bool(gradient.abs().sum()) for gradient in torch.autograd.grad(losses.sum(), texts)] == [
        True
    ] * passes
    assert (losses.tolist() == pytest.approx([-1] * 4, abs=1e-4)) == (passes == 1)


def test_the_pool_lifts_the_original_prompt_where_plain_ppo_cannot(search):
    ppo = ("finetune", search, "--algo", "ppo", "--reward", "outcome", "--steps", 4000)
    variants = [(), ("--guard", "bridge"), ("--explore-with", "original")]
    published, bridged, plain = runs = [ctxrl_json(*ppo, *variant) for variant in variants]
    rates = [ctxrl_json("eval", run["path"])["success_rate"] for run in runs]
    assert min(rates[:2]) > 0.5 and rates[2] < 0.2
    first, closed, left = (
        run["curve"][at]["log_ratio_offset"] for run, at in ((published, 1), (bridged, 3), (published, 3))
    )
    assert first < -1 and left < closed
    assert all("pool_success_rate" not in point for point in plain["curve"])


def test_one_policy_learns_many_tasks_with_svm_and_resumes_exactly(search):
    tasks = ("--task", "toy/plain", "--task", "toy/unsearched")
    command = [
        "finetune",
        str(search),
        *tasks,
        "--algo",
        "ppo",
        "--iterations",
        "6",
        "--entropy-bonus",
        "0.01",
    ]
    with subprocess.Popen([*CTXRL, *command, "--out", "broken"]) as process:
        while len(list(Path("broken").glob("episodes/*.h5"))) < 35:
            assert process.poll() is None
            time.sleep(0.002)
        process.kill()
    resumed, whole = ctxrl_json(*command, "--out", "broken"), ctxrl_json(*command, "--out", "whole")
    assert resumed | {"path": None} == whole | {"path": None}
    assert len(whole["curve"]) == 7 and whole["discriminator_updates"] > 0
    sent = {(episode["task"], episode["prompt"]) for episode in read_episodes("whole")}
    assert sent == {("toy/plain", ORIGINAL), ("toy/plain", POOLED), ("toy/unsearched", ORIGINAL)}


def test_an_edited_pool_is_what_finetune_uses(search):
    shutil.copytree(search.parent, "copy")
    pool = Path("copy/search/pool.txt")
    pool.write_text(pool.read_text().replace(POOLED, "lift the box"))
    result = ctxrl_json(
        "finetune", "copy/search", "--algo", "ppo", "--iterations", 1, "--explore-with", "best"
    )
    assert {episode["prompt"] for episode in read_episodes(result["path"])} == {ORIGINAL, "lift the box"}
    assert ctxrl_json("finetune", "copy/search", "--steps", 0)["cloned_episodes"] == 0
    assert json.loads(Path(result["path"], "manifest.json").read_text())["settings"]["pool"] == {
        "toy/plain": ["lift the box"]
    }


def test_a_policy_without_log_probabilities_is_refused_before_any_rollout():
    assert "log-probabilities" in refusal(
        "finetune", "--task", "toy/plain", "--policy", "toy:0", "--algo", "ppo"
    )

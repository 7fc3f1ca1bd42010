import shutil

import numpy as np
import pytest
import torch
from commands import ctxrl_json, refusal
from episodes import make_episode

from ctxrl.backends.policies import load_saved
from ctxrl.backends.policies.dit.network import PRESETS
from ctxrl.backends.policies.dit.policy import DitPolicy
from ctxrl.core.errors import UsageError
from ctxrl.core.methods.cloning.settings import CloningSettings
from ctxrl.core.methods.cloning.training import Examples, clone
from ctxrl.core.nets.tensors import load_tensors, save_tensors
from ctxrl.pipeline.commands import TEXT_ENCODER

PROMPTS = ["go to the left", "go to the right"]
OBS = {"robot_position": np.zeros((2, 2))}


def untrained(episodes):
    return DitPolicy.untrained(PRESETS["small"], episodes, TEXT_ENCODER, 0, torch.device("cpu"))


def steady(prompt, action):
    return make_episode(np.zeros((8, 2)), np.tile(action, (8, 1)), prompt=prompt)


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    # The prompt settles the first coordinate, and leaves the second with two modes.
    episodes = [
        steady(prompt, [x, y]) for prompt, x in zip(PROMPTS, (-0.8, 0.8), strict=True) for y in (-0.5, 0.5)
    ]
    policy = untrained(episodes)
    clone(
        policy,
        [Examples(episodes, policy)],
        250,
        0,
        tmp_path_factory.mktemp("dit") / "snapshot",
        CloningSettings(),
    )
    return policy


def test_the_prompt_picks_the_motion_and_the_noise_picks_the_mode(policy):
    noise = np.stack([np.full((8, 2), 0.5), np.full((8, 2), -0.5)])
    actions = policy.decode(OBS, PROMPTS, noise)
    np.testing.assert_allclose(actions.mean(axis=1), [[-0.8, 0.5], [0.8, -0.5]], atol=0.2)
    np.testing.assert_array_equal(policy.decode(OBS, PROMPTS, noise), actions)


def test_the_recorded_noise_gives_the_same_actions_after_saving_and_loading(policy, tmp_path):
    decided = policy.act(OBS, PROMPTS, [np.random.default_rng(row) for row in range(2)])
    policy.save(tmp_path)
    loaded = load_saved(tmp_path, "cpu")
    np.testing.assert_array_equal(loaded.decode(OBS, PROMPTS, decided["noise"]), decided["actions"])
    assert (loaded.identity, loaded.instructions) == (policy.identity, PROMPTS)


def test_a_dimension_that_was_constant_stays_bounded(policy):
    actions = policy.decode({"robot_position": np.full((2, 2), 1e6)}, PROMPTS, np.zeros((2, 8, 2)))
    assert np.abs(actions).max() <= 1


def test_a_missing_statistic_stops_the_load_and_is_named(policy, tmp_path):
    policy.save(tmp_path)
    tensors, notes = load_tensors(tmp_path / "model.safetensors")
    tensors["renamed"] = tensors.pop("action_normaliser.spread")
    save_tensors(tmp_path / "model.safetensors", tensors, notes)
    with pytest.raises(UsageError, match=r"action_normaliser\.spread"):
        load_saved(tmp_path, "cpu")


def test_an_over_long_prompt_is_refused_rather_than_cut(policy):
    with pytest.raises(UsageError, match="tokens"):
        policy.decode(OBS, ["?" * 900] * 2, np.zeros((2, 8, 2)))


def test_interrupted_cloning_ends_with_the_same_weights(tmp_path, monkeypatch):
    episodes = [steady(PROMPTS[0], [0.5, 0.1])]
    whole, broken, resumed = (untrained(episodes) for _ in range(3))
    examples = [Examples(episodes, whole)]
    clone(whole, examples, 6, 0, tmp_path / "whole", CloningSettings())

    monkeypatch.setattr("ctxrl.core.methods.cloning.training.SECONDS_BETWEEN_SNAPSHOTS", 0)
    losses = iter([broken.cloning_loss] * 3)
    broken.cloning_loss = lambda *arguments: next(losses)(*arguments)
    with pytest.raises(StopIteration):
        clone(broken, examples, 6, 0, tmp_path / "broken", CloningSettings())
    assert broken.identity != whole.identity
    clone(resumed, examples, 6, 0, tmp_path / "broken", CloningSettings())
    assert resumed.identity == whole.identity


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("both", {"sent", "caption"}),
        ("prompts", {"sent"}),
        ("captions", {"caption"}),
        ("original", {"close the box"}),
    ],
)
def test_labels(policy, labels, expected):
    episode = steady("sent", [0, 0])
    episode.captions = ["caption"] * 8
    assert set(Examples([episode], policy, labels).sample(50, np.random.default_rng(0)).prompts) == expected


def test_pretrain_refuses_evaluations_failures_and_mixed_conventions(demonstrations):
    toy = ("--task", "toy/plain", "--episodes", 2, "--policy")
    ctxrl_json("eval", *toy, "toy:0", "--out", "evaluation")
    ctxrl_json("collect", *toy, "toy:5", "--out", "failures")
    ctxrl_json("collect", *toy, "toy:0", "--out", "successes")
    shutil.copytree(demonstrations, "libero")
    assert "never trained on" in refusal("pretrain", "evaluation")
    assert "no successful episodes" in refusal("pretrain", "failures")
    assert "mix action conventions" in refusal("pretrain", "successes", "libero")

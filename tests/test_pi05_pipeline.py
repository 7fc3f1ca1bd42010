"""A tiny Pi0.5 through the real commands, on LIBERO."""

import json

import h5py
import numpy as np
import pytest
import safetensors.torch
import tiny_pi05 as tiny
from commands import MICROWAVE, MUG_TASK, ctxrl_json, read_episodes, refusal
from serving import ctxrl_serve, stock_server

from ctxrl.backends.policies import load_policy

# Few frames and small ones, since a CPU renders slowly.
QUICK = ("--workers", 1, "--image-size", 32, "--device", "cpu")
OPTIONS = "?horizon=50&replan=50&steps=2"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pi05")
    tiny.write(folder / "pi05_libero")
    ctxrl_json(
        "collect",
        "--task",
        MUG_TASK,
        "--policy",
        "scripted",
        "--episodes",
        2,
        "--obs",
        "pixels",
        *QUICK,
        "--out",
        "demos",
        cwd=folder,
    )
    ctxrl_json(
        "pretrain",
        "demos",
        "--policy",
        f"pi05:pi05_libero{OPTIONS}&stats=demos",
        "--updates",
        3,
        "--out",
        "base",
        cwd=folder,
    )
    return folder


def actions(store):
    with h5py.File(min((store / "episodes").glob("*.h5"))) as file:
        return file["data/demo_0/actions"][()]


def test_every_stage_runs_on_a_checkpoint_that_brings_no_training_data(runs):
    spec = f"pi05:{runs}/pi05_libero{OPTIONS}"
    search = ("--rounds", 1, "--candidates", 1, "--rollouts", 1, "--out", "search")
    searched = ctxrl_json("search-prompts", "--task", MUG_TASK, "--policy", spec, *search, *QUICK, cwd=runs)
    assert len(searched["tried"]) == 2
    # Random weights never succeed, so the demonstrations supply the other class.
    ctxrl_json(
        "train-disc",
        runs / "search",
        runs / "demos",
        "--updates",
        5,
        "--image-encoder",
        "thumbnail",
        "--out",
        runs / "disc",
    )
    budget = (
        "--steps",
        100,
        "--time-limit",
        50,
        "--round-episodes",
        1,
        "--clone-updates",
        2,
        "--drawn-frames",
        8,
        "--updates-per-decision",
        0.5,
    )
    tuned = ctxrl_json("finetune", runs / "disc", *budget, *QUICK, "--out", runs / "tuned")
    assert (tuned["cloned_episodes"], tuned["drawn_frames"], tuned["simulator_help"]) == (
        2,
        8,
        ["moved layouts"],
    )
    assert tuned["policy"] == read_episodes(runs / "search")[0]["policy"]  # It never succeeded.
    tuned = ctxrl_json(
        "finetune",
        runs / "disc",
        "--algo",
        "dsrl",
        "--steps",
        1,
        "--time-limit",
        50,
        *QUICK,
        "--out",
        runs / "steered",
    )
    assert "+steering-" in tuned["policy"]

    evaluation = ("--task", MUG_TASK, "--episodes", 1, *QUICK)
    local = ctxrl_json("eval", runs / "steered", *evaluation, "--out", runs / "local")
    assert (local["episodes"], local["errors"]) == (1, 0)
    assert "use 'ctxrl serve'" in refusal("export", runs / "steered", "--out", runs / "never")
    with ctxrl_serve(
        runs / "steered"
    ) as url:  # A steered policy needs the scene's state, beyond openpi's keys.
        served = ctxrl_json("eval", url, *evaluation, "--out", runs / "served")
    assert (served["episodes"], served["errors"]) == (1, 0)


def test_a_pretrained_policy_holds_only_the_expert_and_exports(runs):
    changed = safetensors.torch.load_file(runs / "base/policy/changed.safetensors")
    assert not any(name.startswith("model.vlm.") for name in changed)
    assert not np.array_equal(
        changed["action_out_proj.weight"], tiny.openpi_weights()["action_out_proj.weight"]
    )
    recorded = json.loads((runs / "base/manifest.json").read_text())["settings"]["policy"]
    assert recorded.startswith(f"pi05:{runs}/pi05_libero?stats={runs}/demos")

    exported = ctxrl_json("export", runs / "base", "--out", runs / "exported")
    assert exported["openpi"]["action_horizon"] == 50
    base, again = (load_policy(spec, [], "cpu") for spec in (str(runs / "base"), f"pi05:{exported['path']}"))
    assert again.identity == base.identity
    gripper = base.recipe.actions.restore(np.array([[-1.0], [1.0]]))[:, -1]
    assert gripper == pytest.approx([-1, 1], abs=1e-5)  # The demonstrations' quantiles, not the checkpoint's.


def test_ppo_with_a_prompt_pool_trains_the_expert(runs, tmp_path):
    (tmp_path / "pool.txt").write_text("put the bowl on the plate\n")
    policy = ("--task", "libero_spatial/0", "--policy", f"pi05:{runs}/pi05_libero{OPTIONS}")
    recipe = ("--algo", "ppo", "--reward", "outcome", "--pool", tmp_path / "pool.txt", "--ppo-rate", 1e-3)
    ctxrl_json(
        "finetune", *policy, *recipe, "--steps", 221, "--round-episodes", 1, *QUICK, "--out", tmp_path / "ppo"
    )
    assert not any("obs/agentview_image" in episode for episode in read_episodes(tmp_path / "ppo"))
    changed = safetensors.torch.load_file(tmp_path / "ppo/policy/tuned/changed.safetensors")
    assert not any(name.startswith("model.vlm.") for name in changed)
    assert (
        changed["action_out_proj.weight"] - tiny.openpi_weights()["action_out_proj.weight"]
    ).abs().max() > 1e-3


def test_residual_learning_works_through_a_stock_server(tmp_path):
    with stock_server() as (url, requests):
        budget = ("--steps", 221, "--round-episodes", 1, "--updates-per-decision", 0.2, "--algo", "residual")
        policy = ("--task", "libero_spatial/0", "--policy", f"{url}?replan=10")
        tuned = ctxrl_json("finetune", *policy, *budget, *QUICK, "--out", tmp_path / "tuned")
    assert (tuned["episodes"], tuned["errors"]) == (2, 0)
    assert requests[0]["observation/image"].shape == (224, 224, 3)


def test_an_incomplete_checkpoint_is_one_line_and_leaves_no_run(runs, tmp_path):
    line = refusal("eval", f"pi05:{runs}/pi05_libero?stats=absent.json", "--task", MICROWAVE, cwd=tmp_path)
    assert f"{tmp_path}/absent.json does not exist" in line
    assert not list(tmp_path.iterdir())

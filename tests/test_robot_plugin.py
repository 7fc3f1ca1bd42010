from pathlib import Path

import numpy as np
from commands import ctxrl_json, read_episodes

HOOKS = (
    "--reset-cmd",
    "true",
    "--label-cmd",
    "case $CTXRL_STATE in -*) echo failure;; *) echo success;; esac",
)


def test_another_kind_of_robot_is_driven_labelled_and_finetuned_with_its_limits_inherited():
    Path("cart.toml").write_text("[limits]\nspeed = 0.1")
    cart = ("--task", "cart://lab", "--prompt", "roll on", "--arm", "cart.toml")
    collected = ctxrl_json("collect", *cart, "--policy", "random", *HOOKS, "--out", "store")
    assert 0 < collected["successes"] < 10
    tuned = ctxrl_json("finetune", "store", "--steps", 20, "--algo", "residual", *HOOKS)
    episodes = read_episodes(tuned["path"])
    assert {(episode["prompt"], episode["labelled_by"]) for episode in episodes} == {("roll on", "command")}
    assert np.abs([episode["actions"] for episode in episodes]).max() == 0.1

"""Artifacts of format version 1, as ctxrl wrote them on MuJoCo 3.3.7, with networks of width 8."""

import json
import shutil
from pathlib import Path

import pytest
from commands import MICROWAVE, ctxrl, ctxrl_json, read_episodes, refusal

SCRIPTED = ("eval", "scripted", "--task", MICROWAVE, "--workers", 1)


@pytest.fixture(autouse=True)
def stored(in_scratch_folder):
    shutil.copytree(Path(__file__).parent / "stored/version_1", ".", dirs_exist_ok=True)


def test_they_open_train_and_evaluate():
    assert ctxrl_json("store", "info", "demos")["successes"] == 1
    assert ctxrl_json("pretrain", "demos", "--policy", "base", "--updates", 2)["episodes"] == 1
    assert ctxrl_json("eval", "tuned", "--episodes", 1, "--workers", 1)["episodes"] == 1
    short = ("--steps", 1, "--time-limit", 16, "--clone-updates", 2, "--workers", 1)
    assert ctxrl_json("finetune", "tuned", *short)["reused_env_steps"] >= 16


def test_an_evaluation_is_compared_across_the_change_of_mujoco_which_is_named():
    ctxrl_json(*SCRIPTED, "--episodes", 2, "--out", "now")
    result = ctxrl_json("compare", "evaluation", "now")
    assert (result["pairs"], result["difference"], result["a"]["physics"]) == (2, 0, ["mujoco 3.3.7"])
    assert "A ran on mujoco 3.3.7, and B on mujoco 3.1" in ctxrl("compare", "evaluation", "now").stdout

    manifest = json.loads(Path("evaluation/manifest.json").read_text())
    manifest["versions"]["mujoco"] = "3.5.0"  # Which that release ran without any correction.
    Path("evaluation/manifest.json").write_text(json.dumps(manifest))
    assert "mujoco 3.5.0" in refusal("compare", "evaluation", "now")


def test_an_evaluation_can_be_extended():
    assert ctxrl_json(*SCRIPTED, "--episodes", 3, "--out", "evaluation")["successes"] == 3
    assert ["physics" in episode for episode in read_episodes("evaluation")] == [False, False, True]

import json
import shlex
import shutil
import subprocess
import time
from pathlib import Path

import pytest
import torch
from commands import CTXRL, MUG_TASK, assert_same_episodes, ctxrl, ctxrl_json, read_episodes

from ctxrl.core.learners.sac import Actor, Sac, Transitions

TOY = ("--task", "toy/plain", "--policy", "toy:0.3")


def test_the_squashed_density_matches_torchs_own():
    actor = Actor(3, 2)
    action, log_density = actor(
        torch.zeros(5, 3), torch.randn(5, 2, generator=torch.Generator().manual_seed(0))
    )
    gaussian = torch.distributions.Normal(0.0, torch.tensor(-1.0).exp())
    squashed = torch.distributions.TransformedDistribution(gaussian, torch.distributions.TanhTransform())
    torch.testing.assert_close(log_density, squashed.log_prob(action).sum(dim=1))


def test_targets_take_the_lower_critic_and_stop_at_success():
    sac = Sac(Actor(3, 2), 3, discount=0.9)
    sac.targets.weights[-1].zero_()
    sac.targets.biases[-1].copy_(torch.tensor([-2.0, -4.0])[:, None, None])
    states = torch.zeros(2, 3)
    batch = Transitions(
        states, torch.zeros(2, 2), torch.tensor([-0.5, 0.2]), states, torch.tensor([1.0, 0.0])
    )
    assert sac.target(batch, torch.Generator()).tolist() == pytest.approx([-0.5 + 0.9 * -4, 0.2])


@pytest.mark.parametrize("reward", ["svm", "outcome"])
def test_residual_sac_corrects_a_policy_that_misses(reward):
    assert ctxrl_json("eval", *TOY)["success_rate"] < 0.3
    result = ctxrl_json("finetune", *TOY, "--reward", reward, "--steps", 3000, "--residual-scale", 1)
    assert 3000 <= result["env_steps"] == result["curve"][-1]["env_steps"] < 3000 + 10 * 40
    assert (result["discriminator_updates"] > 0) == (reward == "svm")
    assert ctxrl_json("eval", result["path"])["success_rate"] > 0.9


def test_cloning_moves_a_pool_prompts_skill_to_the_original_prompt():
    collect = ("collect", "--task", "toy/plain", "--policy", "toy:1", "--episodes", 10)
    ctxrl_json(*collect, "--prompt", "shut the lid", "--out", "lid")
    ctxrl_json(
        "collect", "--task", "toy/away", "--policy", "toy:0", "--prompt", "lift the box", "--out", "away"
    )
    ctxrl_json("pretrain", "lid", "away", "--updates", 300, "--out", "base")
    assert ctxrl_json("eval", "base", "--task", "toy/plain")["success_rate"] < 0.2
    search = ctxrl_json("search-prompts", "--task", "toy/plain", "--policy", "base")
    cloned = ctxrl_json("finetune", search["path"], "--steps", 0, "--clone-updates", 150)
    assert (cloned["cloned_episodes"], cloned["reused_env_steps"]) == (
        search["successes"],
        search["env_steps"],
    )
    assert ctxrl_json("eval", cloned["path"])["success_rate"] > 0.8
    rehearsed = ctxrl_json("eval", cloned["path"], "--task", "toy/away", "--prompt", "lift the box")
    assert rehearsed["success_rate"] > 0.8

    shutil.rmtree("lid")  # As with a checkpoint that comes without its data.
    alone = ctxrl("finetune", search["path"], "--steps", 0, "--clone-updates", 150)
    assert "own rollouts" in alone.stderr
    assert ctxrl_json("eval", "-", stdin=alone.stdout)["success_rate"] > 0.8


def test_a_killed_finetune_ends_with_the_same_weights():
    command = ["finetune", *TOY, "--steps", "1500", "--updates-per-decision", "0.5"]
    with subprocess.Popen([*CTXRL, *command, "--out", "broken"]) as process:
        while len(list(Path("broken").glob("episodes/*.h5"))) < 25:
            assert process.poll() is None
            time.sleep(0.002)
        process.kill()
    assert not Path("broken/policy").exists()
    resumed = ctxrl_json(*command, "--out", "broken", "--workers", 1)
    whole = ctxrl_json(*command, "--out", "whole")
    assert resumed | {"path": None} == whole | {"path": None}  # `policy` is a digest of the weights.
    assert_same_episodes(read_episodes("broken"), read_episodes("whole"))


def test_every_command_accepts_a_finetuned_policy():
    ctxrl_json("collect", *TOY[:3], "toy:0", "--out", "store")
    ctxrl_json("pretrain", "store", "--updates", 100, "--out", "base")
    quick = ("--steps", 300, "--clone-updates", 5, "--updates-per-decision", 0.1)
    tuned = ctxrl_json("finetune", "base", *quick, "--out", "tuned")["policy"]
    assert "+residual-" in tuned
    assert (
        read_episodes(ctxrl_json("collect", "--policy", "tuned", "--episodes", 1)["path"])[0]["policy"]
        == tuned
    )
    ctxrl_json("search-prompts", "--policy", "tuned", "--rounds", 1, "--out", "search")
    assert ctxrl_json("finetune", "search", *quick)["policy"].count("+residual-") == 2
    further = ctxrl_json("pretrain", "tuned", "--policy", "tuned", "--updates", 5)["policy"]
    assert further != tuned and further.endswith(tuned.partition("+")[2])


def test_the_pipeline_runs_in_a_shell_on_libero(demonstrations):
    ctxrl_json("pretrain", demonstrations, "--updates", 600, "--out", "base")
    stages = [
        f"search-prompts --task {MUG_TASK} --policy base --rounds 1 --candidates 2 --rollouts 3 --enough 2",
        f"train-disc - {shlex.quote(str(demonstrations))} failures",
        "finetune - --policy base --steps 1 --round-episodes 2 --clone-updates 20 --updates-per-decision 0.1",
        "eval - --episodes 2 --json",
    ]
    ctxrl_json("collect", "--task", MUG_TASK, "--policy", "random", "--episodes", 2, "--out", "failures")
    script = " | ".join(f"{shlex.join(CTXRL)} {stage}" for stage in stages)
    done = subprocess.run(["bash", "-o", "pipefail", "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["per_task"][MUG_TASK]["episodes"] == 2

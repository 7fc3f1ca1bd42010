import json
import shlex
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from commands import CTXRL, MUG_TASK, assert_same_episodes, ctxrl, ctxrl_json, read_episodes
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

TOY = ("--task", "toy/plain", "--policy", "toy:0.25")


@pytest.mark.parametrize("reward", ["svm", "outcome"])
def test_residual_sac_corrects_a_policy_that_misses(reward):
    assert ctxrl_json("eval", *TOY)["success_rate"] < 0.5
    result = ctxrl_json("finetune", *TOY, "--reward", reward, "--steps", 1500, "--residual-scale", 1)
    assert 1500 <= result["env_steps"] == result["curve"][-1]["env_steps"] < 1500 + 10 * 40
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
    cloned = ctxrl_json("finetune", search["path"], "--steps", 0, "--clone-updates", 150, "--no-keep-skills")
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


@pytest.mark.parametrize(("algo", "reward"), [("auto", "svm"), ("dsrl-na", "rnd"), ("residual", "sasr")])
def test_a_killed_finetune_ends_with_the_same_weights(toy_base, algo, reward):
    command = ["finetune", toy_base, "--algo", algo, "--reward", reward]
    command += ["--steps", "1000", "--updates-per-decision", "0.2"]
    command += ["--clone-updates", "20"] * (algo == "auto")
    with subprocess.Popen([*CTXRL, *command, "--out", "broken"]) as process:
        while len(list(Path("broken").glob("episodes/*.h5"))) < 25:
            assert process.poll() is None
            time.sleep(0.002)
        process.kill()
    assert not Path("broken/policy").exists()
    resumed = ctxrl_json(*command, "--out", "broken", "--workers", 1)
    whole = ctxrl_json(*command, "--out", "whole")
    assert resumed | {"path": None} == whole | {"path": None}  # `policy` is a digest of the weights.
    assert ("cloned_episodes" in whole["curve"][1] | whole["curve"][0]) == (algo == "auto")
    assert_same_episodes(read_episodes("broken"), read_episodes("whole"))
    assert [json.loads(line) for line in Path("broken/curve.jsonl").read_text().splitlines()] == whole[
        "curve"
    ]
    events = EventAccumulator("broken/tensorboard").Reload().Tensors("success_rate")
    assert [event.step for event in events] == [point["env_steps"] for point in whole["curve"]]


@pytest.mark.parametrize(("algo", "family"), [("residual", "+residual-"), ("dsrl", "+steering-")])
def test_every_command_accepts_a_finetuned_policy(toy_base, algo, family):
    quick = ("--steps", 300, "--algo", algo, "--updates-per-decision", 0.1)
    tuned = ctxrl_json("finetune", toy_base, *quick, "--out", "tuned")["policy"]
    assert family in tuned
    assert (
        read_episodes(ctxrl_json("collect", "--policy", "tuned", "--episodes", 1)["path"])[0]["policy"]
        == tuned
    )
    ctxrl_json("search-prompts", "--policy", "tuned", "--rounds", 1, "--out", "search")
    assert ctxrl_json("finetune", "search", *quick)["policy"].count(family) == 2
    further = ctxrl_json("pretrain", "tuned", "--policy", "tuned", "--updates", 5)["policy"]
    assert further != tuned and further.endswith(tuned.partition("+")[2].partition("/")[0])


def test_the_pipeline_runs_in_a_shell_on_libero(demonstrations, base_policy):
    Path("base").symlink_to(base_policy)
    stages = [
        f"search-prompts --task {MUG_TASK} --policy base --rounds 1 --candidates 1 --time-limit 40",
        f"train-disc - {shlex.quote(str(demonstrations))} --updates 20",
        "finetune - --policy base --steps 1 --time-limit 40 --clone-updates 2 --updates-per-decision 0.1",
        "eval - --episodes 2 --json",
    ]
    script = " | ".join(f"{shlex.join(CTXRL)} {stage}" for stage in stages)
    done = subprocess.run(["bash", "-o", "pipefail", "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["per_task"][MUG_TASK]["episodes"] == 2


def test_the_time_limit_and_the_success_target_end_things_early():
    quick = ("--updates-per-decision", 0.01, "--steps")
    limited = ctxrl_json("finetune", *TOY[:3], "toy:5", "--time-limit", 7, *quick, 100)
    assert {episode["num_samples"] for episode in read_episodes(limited["path"])} == {7}
    assert ctxrl_json("finetune", *TOY[:3], "toy:0", "--until", 0.9, *quick, 10_000)["episodes"] == 30


def test_auto_clones_its_own_successes_whenever_they_have_grown_by_half(toy_base):
    quick = ("finetune", toy_base, "--steps", 4000, "--updates-per-decision", 0, "--clone-updates", 60)
    tuned, frozen = ctxrl_json(*quick), ctxrl_json(*quick, "--no-reclone")
    cloned = successes = 0
    for point in tuned["curve"]:
        successes += point["successes"]
        due = successes >= max(1.5 * cloned, cloned + 5) and point["env_steps"] < 0.75 * 4000
        assert point.get("cloned_episodes") == (successes if due else None)
        cloned = successes if due else cloned
    assert (tuned["cloned_episodes"], frozen["cloned_episodes"]) == (cloned, 0) and cloned > 10
    assert len(list(Path(tuned["path"]).glob("cloning*"))) <= 3
    rates = [ctxrl_json("eval", run["path"])["success_rate"] for run in (frozen, tuned)]
    assert rates[1] > rates[0] + 0.1


def test_the_rate_and_the_batch_of_cloning_are_options(toy_base):
    further = ("pretrain", toy_base.parent / "store", "--policy", toy_base, "--updates", 3)
    options = [
        (),
        ("--clone-rate", 0.2 / 64),
        ("--clone-batch", 256),
        ("--clone-rate", 1e-4),
        ("--clone-batch", 8),
    ]
    usual, *others = (ctxrl_json(*further, *given)["policy"] for given in options)
    assert [policy == usual for policy in others] == [True, True, False, False]


def test_a_search_keeps_to_its_time_limit():
    search = ctxrl_json("search-prompts", *TOY[:3], "toy:5", "--rounds", 1, "--time-limit", 3)
    assert search["env_steps"] == 3 * search["episodes"]

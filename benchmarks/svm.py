"""SVM against the outcome alone, on real LIBERO: python benchmarks/svm.py tuning|study [FOLDER]

Runs are kept in FOLDER (by default runs/svm), so a repeated command resumes.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from common import ctxrl, save

from ctxrl.core.evaluation import score_by_task
from ctxrl.core.finetune.settings import RECENT_EPISODES
from ctxrl.datasets.store import Store

# Every task of the paper's three kitchen scenes that the scripts can do.
KITCHEN = [f"libero_90/{index}" for index in (7, 9, 10, 11, 12, 13, 14, 15, 16, 17, 20)]
# Fixed before any finetuning, from the base policy's survey: those at 10 to 40%, and the next two.
STUDIED = ("libero_90/9", "libero_90/13", "libero_90/16")
TUNED_ON = ("libero_90/12", "libero_90/17")
SEEDS = (0, 1, 2)

TIME_LIMIT, BUDGET, TUNING_STEPS, TARGET = 160, 40_000, 16_000, 0.8
REWARDS = ("svm", "outcome")
# Each reward gets the same four tries. `sharp` changes what only that reward could gain from.
TRIES = {
    "loose": "--state-noise 0.4 --restraint 0.5",
    "medium": "--state-noise 0.2 --restraint 2",
    "sharp": "--state-noise 0.2 --restraint 2 --discount 0.9",
    "firm": "--state-noise 0.2 --restraint 6",
}
SHARP = {
    "svm": "--svm-weight 0.6 --svm-clip 1.5 --disc-noise 0.15 --reward-updates 10",
    "outcome": "--target-rate 0.03",
}


def base_policy(folder):
    tasks = [word for task in KITCHEN for word in ("--task", task)]
    ctxrl("collect", *tasks, "--policy", "scripted", "--episodes", 5, "--out", folder / "demonstrations")
    ctxrl(
        "pretrain",
        folder / "demonstrations",
        "--labels",
        "prompts",
        "--updates",
        1500,
        "--out",
        folder / "base",
    )


def survey(folder):
    ctxrl(
        "collect", "--policy", folder / "base", "--episodes", 20, "--seed", 1000, "--out", folder / "survey"
    )
    return score_by_task(Store(folder / "survey").summaries())["per_task"]


def finetune(folder, label, task, reward, *options):
    out = folder / f"{label}-{reward}-{task.rpartition('/')[2]}"
    options = ("--algo", "dsrl", "--reward", reward, "--time-limit", TIME_LIMIT, "--workers", 1, *options)
    return ctxrl("finetune", folder / "base", "--task", task, *options, "--out", out)


def tuning(folder, name, task, reward):
    options = f"{TRIES[name]} {SHARP[reward] * (name == 'sharp')}".split()
    curve = finetune(folder, name, task, reward, "--steps", TUNING_STEPS, *options)["curve"][1:]
    counts = {key: sum(point[key] for point in curve) for key in ("successes", "episodes")}
    return {"try": name, "task": task, "reward": reward, **counts}


def study(folder, seed, task, reward):
    run = finetune(folder, f"seed{seed}", task, reward, "--seed", seed, "--steps", BUDGET, "--until", TARGET)
    recent = [summary.success for summary in Store(Path(run["path"])).summaries()][-RECENT_EPISODES:]
    after = ctxrl("eval", run["path"], "--workers", 1, "--out", f"{run['path']}-eval")
    return {
        "seed": seed,
        "task": task,
        "reward": reward,
        "env_steps": run["env_steps"],
        "reached": sum(recent) / RECENT_EPISODES >= TARGET,
        "success_rate": after["success_rate"],
        "curve": " ".join(
            f"{point['env_steps']}:{point['successes']}/{point['episodes']}" for point in run["curve"]
        ),
    }


if __name__ == "__main__":
    part, folder = sys.argv[1], Path(sys.argv[2] if sys.argv[2:] else "runs/svm")
    base_policy(folder)
    run, cases = {
        "tuning": (tuning, product(TRIES, TUNED_ON, REWARDS)),
        "study": (study, product(SEEDS, STUDIED, REWARDS)),
    }[part]
    results = {"runs": []}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for result in pool.map(lambda case: run(folder, *case), cases):
            print(result, flush=True)
            results["runs"].append(result)
    if part == "study":
        tasks = [word for task in STUDIED for word in ("--task", task)]
        before = ctxrl("eval", folder / "base", *tasks, "--out", folder / "before")["per_task"]
        for name, scores in (("survey", survey(folder)), ("before", before)):
            results[name] = {task: scored["success_rate"] for task, scored in scores.items()}
    save(f"svm_{part}", results)

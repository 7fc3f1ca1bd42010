"""The study's tasks and methods, and how one run of them is made and measured."""

import json
import time
from pathlib import Path
from typing import NamedTuple

from common import ctxrl
from filelock import FileLock

from ctxrl.core.files import write_json
from ctxrl.datasets.artifact import MANIFEST
from ctxrl.datasets.checkpoints import CHECKPOINTS, finished
from ctxrl.datasets.store import Store

TIME_LIMIT, GOAL = 160, 0.8
TESTS, SCREENED, CANDIDATES = 30, 10, 6  # Episodes of a test and of its screening; checkpoints of a run.


def indices(suite, *numbers):
    return [f"{suite}/{number}" for number in numbers]


LIVING_ROOMS = ["libero_10/4", *indices("libero_90", 65, 66), "libero_10/0", *indices("libero_90", 51, 52)]
# What each base policy is cloned from: tasks, demonstrations of each, their words, and updates.
BASES = {
    "kitchen": (indices("libero_90", 7, 9, 10, 11, 12, 13, 14, 15, 16, 17, 20), 2, "prompts", 3000),
    "living": (LIVING_ROOMS, 10, "prompts", 3000),
    "mugs": (indices("libero_10", 4) + indices("libero_90", 65, 66, 68), 15, "prompts", 3000),
    "goal": (indices("libero_goal", 0, 1, 2, 4, 5, 6, 7, 8), 15, "captions", 5000),
    "microwave": (["libero_90/34", "libero_10/9"], 30, "captions", 3000),
    "drawer": (indices("libero_90", 23, 24, 25) + indices("libero_10", 3), 30, "captions", 3000),
}


class Target(NamedTuple):
    task: str
    base: str
    title: str
    cold: bool = False
    budget: int = 20_000
    seeds: int = 3
    observe: tuple = ()  # Options for its base's demonstrations, which decide what every policy reads.


# Fixed from surveys of the base policies, before any finetuning. `auto` was tuned on other tasks.
COLD = (
    Target("libero_goal_task/7", "goal", "Turn off the stove", cold=True),
    Target("libero_90/67", "mugs", "White mug on the left plate", cold=True),
    Target("libero_90/22", "drawer", "Close the bottom drawer", cold=True),
)
WARM = (
    Target("libero_90/9", "kitchen", "Bowl on the plate"),
    Target("libero_90/16", "kitchen", "Stack two bowls"),
    Target("libero_90/50", "living", "Soup in the basket"),
)


class Method(NamedTuple):
    title: str
    options: str
    searches: bool = True  # On a cold task.


# Every method gets the same time limit, without which most of its steps would be idle.
LIMITED = f"--time-limit {TIME_LIMIT}"
SEARCH = f"--enough 8 {LIMITED}"  # Every method that searches starts from the same one.
PPO = f"--algo ppo --reward outcome {LIMITED}"
COLD_METHODS = {
    "auto": Method("`auto`", LIMITED),
    "pde": Method("PDE", PPO),
    "pde-bridge": Method("PDE, guarded", f"{PPO} --guard bridge"),
    "clone": Method("Search and cloning alone", "--steps 0"),
    "ppo": Method("Plain PPO", PPO, searches=False),
    "dsrl-svm": Method("SVM without a search", f"--algo dsrl --reward svm {LIMITED}", searches=False),
}
WARM_METHODS = {
    "auto": Method("`auto`", LIMITED),
    "dsrl-svm": Method("DSRL, SVM", f"--algo dsrl --reward svm {LIMITED}"),
    "dsrl-outcome": Method("DSRL, outcome", f"--algo dsrl --reward outcome {LIMITED}"),
    "residual-svm": Method("Residual, SVM", f"--algo residual --reward svm {LIMITED}"),
    "residual-outcome": Method("Residual, outcome", f"--algo residual --reward outcome {LIMITED}"),
}

# Two of the tuning tasks.
ABLATED = (
    Target("libero_90/33", "microwave", "Close the microwave", cold=True, budget=10_000, seeds=2),
    Target("libero_90/65", "mugs", "Red mug on the left plate", budget=7000),
)
ABLATIONS = {
    "whole": Method("`auto`", LIMITED),
    "no-search": Method("Without the search", LIMITED, searches=False),
    "no-cloning": Method("Without any cloning", f"--algo dsrl {LIMITED}"),
    "no-moving": Method("Without moving layouts", f"--no-move-layouts {LIMITED}"),
    "no-reclone": Method("Without later cloning", f"--no-reclone {LIMITED}"),
    "no-rl": Method("Without RL", f"--updates-per-decision 0 --reward outcome {LIMITED}"),
    "no-svm": Method("Without SVM", f"--reward outcome {LIMITED}"),
}


def methods_of(target):
    if target in ABLATED:  # A warm task has no search to leave out.
        return {name: method for name, method in ABLATIONS.items() if target.cold or method.searches}
    return COLD_METHODS if target.cold else WARM_METHODS


def stage(out, *arguments, workers=1):
    """A command, run once however many ask. `began` lets a checkpoint's file tell when it was saved."""
    note = out.with_name(f"{out.name}.json")
    with FileLock(f"{out}.lock"):
        if not note.exists():
            if out.exists():  # Resuming it would give a short wall time.
                out.rename(out.with_name(f"{out.name}-interrupted-{time.time_ns()}"))
            began = time.time()
            write_json(note, ctxrl(*arguments, "--workers", workers, "--out", out) | {"began": began})
    return json.loads(note.read_text()) | {"path": out}


def base_policy(folder, target):
    name = target.base
    tasks, episodes, labels, updates = BASES[name]
    words = [word for task in tasks for word in ("--task", task)]
    store = stage(
        folder / f"{name}-demos",
        "collect",
        *words,
        "--policy",
        "scripted",
        "--episodes",
        episodes,
        *target.observe,
    )
    return stage(folder / name, "pretrain", store["path"], "--labels", labels, "--updates", updates)["path"]


def place(folder, target):
    return folder / target.task.replace("/", "-")


def before(folder, target):
    where = ("--task", target.task, "--policy", base_policy(folder, target))
    result = stage(place(folder, target) / "before", "eval", *where)
    return {key: result[key] for key in ("successes", "episodes")}


def test(policy, out, seed, episodes=TESTS):
    return stage(out, "eval", policy, "--episodes", episodes, "--seed", seed)["successes"]


def passes(policy, out, seed):
    """Failures are slow, so a policy that loses half of its first ten is not tested further."""
    hopeful = test(policy, out.with_name(f"{out.name}-screen"), seed, SCREENED) > SCREENED / 2
    return hopeful and test(policy, out, seed) >= GOAL * TESTS


def played(trained):
    """The steps of each episode, with + or −, and a p if its prompt was not the original."""
    return " ".join(
        f"{each.steps}{'+' if each.success else '-'}{'p' * (each.prompt != each.original_prompt)}"
        for each in Store(trained["path"]).summaries()
    )


def first_pass(trained, seed):
    """The steps and seconds of training behind the earliest checkpoint that passes the test."""
    for steps, checkpoint in list(finished(trained["path"] / CHECKPOINTS).items())[:-1]:
        if passes(checkpoint.path, Path(f"{trained['path']}-eval-{steps}"), seed):
            return steps, (checkpoint.path / MANIFEST).stat().st_mtime - trained["began"]
    return trained["env_steps"], trained["seconds"]


def run(folder, target, name, method, seed):
    here, found = place(folder, target), {"env_steps": 0, "seconds": 0}
    source = ("--task", target.task, "--policy", base_policy(folder, target))
    if searched := target.cold and method.searches:
        found = stage(here / f"search-{seed}", "search-prompts", *source, *SEARCH.split(), "--seed", seed)
        source = (found["path"],)
    steps = max(0, target.budget - found["env_steps"])
    options = ("--steps", steps, "--until", 1, "--checkpoints", CANDIDATES, *method.options.split())
    trained = stage(here / f"{name}-{seed}", "finetune", *source, *options, "--seed", seed)
    successes = test(trained["path"], here / f"{name}-{seed}-eval", seed)

    spent = trained["env_steps"], trained["seconds"]
    if (reached := successes >= GOAL * TESTS) and target not in ABLATED:
        # Cloning alone is where `auto` stands before its first episode.
        start = name == "auto" and searched and run(folder, target, "clone", COLD_METHODS["clone"], seed)
        spent = (0, start["training_seconds"]) if start and start["reached"] else first_pass(trained, seed)
    return {
        "task": target.task,
        "method": name,
        "seed": seed,
        "successes": successes,
        "reached": reached,
        "search_steps": found["env_steps"],
        "search_seconds": round(found["seconds"], 1),
        "training_steps": spent[0],
        "training_seconds": round(spent[1], 1),
        "drawn_frames": trained["drawn_frames"],
        "episodes": played(trained),
    }

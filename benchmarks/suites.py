"""`auto` on a whole suite, task by task: python benchmarks/suites.py FOLDER

Run it again with the same folder to go on.
"""

import sys
from pathlib import Path

from common import ctxrl, save

SUITES, SEEDS = ("libero_spatial", "libero_object"), (0,)
DEMONSTRATIONS, TESTS = 2, 20  # For each task.


def measure(folder, suite, seed):
    def stage(name, *arguments):
        return ctxrl(*arguments, "--seed", seed, "--out", folder / f"{suite}-{seed}-{name}")

    shown = stage("demos", "collect", "--task", suite, "--policy", "scripted", "--episodes", DEMONSTRATIONS)
    base = stage("base", "pretrain", shown["path"], "--labels", "prompts")
    tuned = stage("tuned", "finetune", base["path"], "--task", suite, "--checkpoints", 0)
    tests = [
        stage(name, "eval", policy["path"], "--episodes", TESTS)["path"]
        for name, policy in (("before", base), ("after", tuned))
    ]
    compared = ctxrl("compare", *tests)

    def change(row):
        counts = {"before": row["a"]["successes"], "after": row["b"]["successes"], "of": row["pairs"]}
        return counts | {"ci95": row["ci95"], "p_value": row["p_value"]}

    per_task = {
        task: change(row) | {"handed_on": tuned["change"]["per_task"][task]["handed_on"]}
        for task, row in compared["per_task"].items()
    }
    return {"suite": suite, "seed": seed, **change(compared), "per_task": per_task}


if __name__ == "__main__":
    results = []
    for seed in SEEDS:
        for suite in SUITES:
            results.append(measure(Path(sys.argv[1]), suite, seed))
            print({key: value for key, value in results[-1].items() if key != "per_task"}, flush=True)
            save("suites", results)

"""The demo on three seeds, with its wall time and its processes' peak memory: python benchmarks/demo.py"""

import tempfile
from pathlib import Path

from common import ROOT, ctxrl, save, watched

from ctxrl.pipeline.demo import PRETRAINING
from ctxrl.reports.charts import drawn
from ctxrl.reports.demo import demo_curve

OTHER_EPISODES = 20


def rate(folder, policy, task):
    out = Path(folder, f"{policy}-{task.replace('/', '-')}")
    options = ("--task", task, "--episodes", OTHER_EPISODES, "--out", out)
    return ctxrl("eval", Path(folder, policy), *options)["success_rate"]


def measure(seed):
    with tempfile.TemporaryDirectory() as folder:
        result = watched("demo", "--seed", seed, "--out", folder)
        if seed == 0:
            (ROOT / "docs/demo.png").write_bytes(drawn(demo_curve(Path(folder)), "png"))
        stages = {
            name: ctxrl("store", "info", Path(folder, name))["steps"] for name in ("search", "finetuned")
        }
        others = {task: [rate(folder, name, task) for name in ("base", "finetuned")] for task in PRETRAINING}
    rates = {name: result[name]["success_rate"] for name in ("before", "after")}
    costs = {name: result[name] for name in ("seconds", "peak_gb")}
    return {"seed": seed, **rates, "other_tasks": others, "steps": stages, **costs}


if __name__ == "__main__":
    results = []
    for seed in range(3):
        results.append(measure(seed))
        print(results[-1], flush=True)
        save("demo", results)

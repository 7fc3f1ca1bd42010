"""PDE's two stages on real LIBERO: python benchmarks/pde.py search|ppo|captions [FOLDER]

Runs are kept in FOLDER (by default runs/pde), so a repeated command resumes.
"""

import functools
import sys
from pathlib import Path

from common import ctxrl, save

from ctxrl.core.methods.pde.search import pool
from ctxrl.core.protocols import Trial

# Each target, and the other tasks of its scene whose captions its base policy learns.
TARGETS = {
    "microwave": ("libero_90/33", ["libero_90/34", "libero_10/9"]),
    "bottom-drawer": ("libero_90/22", ["libero_90/24", "libero_10/3"]),
    "bottom-drawer-whole-scene": (
        "libero_90/22",
        ["libero_90/23", "libero_90/24", "libero_90/25", "libero_10/3"],
    ),
    "top-drawer": ("libero_90/0", ["libero_90/2", "libero_90/3"]),
    "stove": ("libero_goal/7", ["libero_goal/0", "libero_goal/1", "libero_goal/7"]),
}
SEARCHED = ("microwave", "bottom-drawer-whole-scene", "stove")
SEEDS = (0, 1, 2)
MIN_POOL = 5
QUICK = ("--enough", 20)  # The default search, without proving its best prompt.
JUDGING_SEED = 1000
PPO_STEPS = 12_000
PPO = {"bridge": ["--guard", "bridge"], "published": [], "plain": ["--explore-with", "original"]}


@functools.cache
def base_policy(folder, name):
    tasks = [word for task in TARGETS[name][1] for word in ("--task", task)]
    store = ctxrl(
        "collect", *tasks, "--policy", "scripted", "--episodes", 30, "--out", folder / name / "store"
    )
    return ctxrl("pretrain", store["path"], "--labels", "captions", "--out", folder / name / "base")["path"]


def search(folder, name, label, *options):
    where = ("--task", TARGETS[name][0], "--policy", base_policy(folder, name))
    return ctxrl("search-prompts", *where, *options, "--out", folder / name / label)


def judged(folder, name, tried):
    """A search's cost, and its best prompt's success on 50 layouts that no search saw."""
    found = pool([Trial(**trial) for trial in tried])
    result = {
        "episodes": sum(trial["episodes"] for trial in tried),
        "pool": len(found),
        "best": None,
        "rate": 0,
    }
    if found:
        best = found[0].prompt
        where = (
            "--task",
            TARGETS[name][0],
            "--policy",
            folder / name / "base",
            "--out",
            folder / name / best,
        )
        fresh = ctxrl("collect", *where, "--prompt", best, "--episodes", 50, "--seed", JUDGING_SEED)
        result |= {"best": best, "rate": fresh["successes"] / fresh["episodes"]}
    return result


def compare_searches(folder):
    for seed in SEEDS:
        for name in SEARCHED + ("bottom-drawer",) * (seed == 0):  # There, no wording gets far.
            halving = search(folder, name, f"default-{seed}", "--seed", seed)["tried"]
            paper = search(folder, name, f"paper-{seed}", "--seed", seed, "--preset", "paper")["tried"]
            # --min-pool stops the same search after the first round of five that fills the pool.
            rounds = (paper[:end] for end in range(6, len(paper), 5))
            stopped = next(
                (part for part in rounds if sum(t["successes"] > 0 for t in part) >= MIN_POOL), paper
            )
            searches = {"halving": halving, "paper": paper, "paper_min_pool": stopped}
            yield {"target": name, "seed": seed} | {
                key: judged(folder, name, tried) for key, tried in searches.items()
            }


def compare_captions(folder):
    for name, (target, _) in TARGETS.items():
        if name == "stove":  # Its base learned the target itself, so its captions give the answer away.
            continue
        before = ctxrl("eval", base_policy(folder, name), "--task", target, "--out", folder / name / "before")
        yield {
            "target": name,
            "original_prompt": before["success_rate"],
            "with": judged(folder, name, search(folder, name, "halving-0", *QUICK)["tried"]),
            "without": judged(
                folder, name, search(folder, name, "denied", *QUICK, "--no-training-text")["tried"]
            ),
        }


def compare_ppo(folder):
    name = "microwave"
    for seed in SEEDS:
        found = search(folder, name, f"halving-{seed}", *QUICK, "--seed", seed)
        for method, options in PPO.items():
            # Plain PPO needs no search, so it gets the search's steps as well.
            steps = PPO_STEPS + found["env_steps"] * (method == "plain")
            out = folder / name / f"{method}-{seed}"
            options = [*options, "--algo", "ppo", "--reward", "outcome", "--seed", seed, "--steps", steps]
            trained = ctxrl("finetune", found["path"], *options, "--out", out)
            after = ctxrl("eval", out, "--seed", seed, "--out", f"{out}-eval")
            yield {
                "method": method,
                "seed": seed,
                "env_steps": trained["env_steps"] + found["env_steps"] * (method != "plain"),
                "success_rate": after["success_rate"],
                "pool_success": [point.get("pool_success_rate") for point in trained["curve"]],
                "log_ratio_offset": [point.get("log_ratio_offset") for point in trained["curve"]],
            }


if __name__ == "__main__":
    study, folder = sys.argv[1], Path(sys.argv[2] if sys.argv[2:] else "runs/pde")
    results = []
    for result in {"search": compare_searches, "ppo": compare_ppo, "captions": compare_captions}[study](
        folder
    ):
        print(result, flush=True)
        results.append(result)
    save(f"pde_{study}", results)

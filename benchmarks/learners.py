"""One run each from pixels and from demonstrations: python benchmarks/learners.py pixels|rlpd [FOLDER]

Runs are kept in FOLDER (by default runs/learners), so a repeated command resumes.
"""

import sys
from pathlib import Path

from common import ctxrl, save


def summary(run, **evaluations):
    curve = [f"{point['env_steps']}:{point['successes']}/{point['episodes']}" for point in run["curve"]]
    scores = {name: scored["success_rate"] for name, scored in evaluations.items()}
    return {"learner": run["learner"], "env_steps": run["env_steps"], **scores, "curve": " ".join(curve)}


def pixels(folder):
    """More demonstrations would leave too little to improve."""
    shown, base, tuned = folder / "demonstration", folder / "base", folder / "finetuned"
    cameras = ("--obs", "pixels", "--image-size", 128)
    ctxrl(
        "collect", "--task", "libero_90/9", "--policy", "scripted", "--episodes", 1, *cameras, "--out", shown
    )
    ctxrl("pretrain", shown, "--labels", "prompts", "--updates", 150, "--out", base)
    options = ("--algo", "residual", "--time-limit", 160, "--steps", 20_000, "--until", 0.8)
    run = ctxrl("finetune", base, *options, "--out", tuned)
    before, after = (ctxrl("eval", policy, "--out", f"{policy}-eval") for policy in (base, tuned))
    return summary(run, before=before, after=after)


def rlpd(folder):
    shown, results = folder / "lift", {}
    ctxrl("collect", "--task", "robosuite/Lift", "--policy", "scripted", "--episodes", 50, "--out", shown)
    for reward in ("svm", "outcome"):
        options = f"--algo rlpd --reward {reward} --time-limit 80 --steps 30000 --until 0.95".split()
        run = ctxrl("finetune", shown, *options, "--out", folder / f"rlpd-{reward}")
        results[reward] = summary(run, after=ctxrl("eval", run["path"], "--out", f"{run['path']}-eval"))
    return results


if __name__ == "__main__":
    part, folder = sys.argv[1], Path(sys.argv[2] if sys.argv[2:] else "runs/learners")
    results = {"pixels": pixels, "rlpd": rlpd}[part](folder)
    print(results)
    save(part, results)

"""Memory and disk of a PDE recipe's round: python benchmarks/footprint.py RECIPE

A tiny Pi0.5 with random weights stands in for the real one. It reads the same frames and never succeeds, so
every episode runs to its limit. One epoch is enough, since later ones only read the same frames again.

This file is also an environment backend: LIBERO, with each episode's first frames repeated. They take the
same memory and disk as any others, and a CPU would need hours to render a whole round.
"""

import os
import sys
import tempfile
import tomllib
from dataclasses import replace
from pathlib import Path

from common import ROOT, save, watched

from ctxrl.backends.tasks import make_env, resolve_tasks

PREFIX = "stills/"


def resolve(spec):
    return [replace(task, name=PREFIX + task.name) for task in resolve_tasks([spec.removeprefix(PREFIX)])]


def make(task, view):
    env, frames = make_env(replace(task, name=task.name.removeprefix(PREFIX)), view), {}
    reset, render = env.reset, env._frame

    def reset_and_forget(*arguments):
        frames.clear()
        return reset(*arguments)

    def still(camera):
        frames[camera] = frames[camera].copy() if camera in frames else render(camera).copy()
        frames[camera][:8] += 1  # Or the policy's cache would take them for one frame.
        return frames[camera]

    env.reset, env._frame = reset_and_forget, still
    return env


def measure(recipe, episodes, folder):
    import tiny_pi05

    settings = tomllib.loads(recipe.read_text())
    training, sampler = settings["finetune"], settings["search-prompts"]["policy"].partition("?")[2]
    policy, out = tiny_pi05.write(folder / str(episodes) / "pi05_libero"), folder / str(episodes) / "run"
    result = watched(
        *("finetune", "--config", recipe, "--task", PREFIX + settings["task"], "--out", out),
        *("--policy", f"pi05:{policy}?{sampler}", "--explore-with", "original"),
        *("--iterations", 1, "--round-episodes", episodes, "--epochs", 1),
    )
    # The round's own episodes hold more than the opening round's.
    sizes = sorted(path.stat().st_size for path in out.glob("episodes/*.h5"))[-episodes:]
    episode_mb = sum(sizes) / episodes / 1e6
    return {
        "recipe": recipe.stem,
        "round_episodes": episodes,
        **{name: result[name] for name in ("env_steps", "errors", "seconds", "peak_gb", "own_peak_gb")},
        "episode_mb": episode_mb,
        "all_rounds_gb": episode_mb * training["iterations"] * training["round-episodes"] / 1e3,
    }


if __name__ == "__main__":
    sys.path.append(str(ROOT / "tests"))
    recipe, results = Path(sys.argv[1]), []
    full_size = tomllib.loads(recipe.read_text())["finetune"]["round-episodes"]
    with tempfile.TemporaryDirectory() as scratch:
        (package := Path(scratch, "stills-0.dist-info")).mkdir()
        (package / "METADATA").write_text("Name: stills\nVersion: 0\n")
        (package / "entry_points.txt").write_text("[ctxrl.envs]\nstills = footprint\n")
        paths = [scratch, str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        for episodes in (full_size // 10, full_size):
            results.append(measure(recipe, episodes, Path(scratch)))
            print(results[-1], flush=True)
            save("footprint", results)

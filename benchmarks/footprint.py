"""Memory and disk of a PDE recipe's round: python benchmarks/footprint.py RECIPE EPISODES [OPTION...]

A tiny Pi0.5 with random weights stands in for the real one. It reads the same frames and never succeeds, so
every episode runs to its limit. One epoch is enough, since later ones only read the same frames again.
"""

import json
import sys
import tempfile
import tomllib
from pathlib import Path

from common import ROOT, watched

sys.path.append(str(ROOT / "tests"))
import tiny_pi05


def measure(recipe, episodes, options):
    settings = tomllib.loads(recipe.read_text())
    training, sampler = settings["finetune"], settings["search-prompts"]["policy"].partition("?")[2]
    with tempfile.TemporaryDirectory() as folder:
        policy, out = tiny_pi05.write(Path(folder, "pi05_libero")), Path(folder, "run")
        result = watched(
            *("finetune", "--config", recipe, "--policy", f"pi05:{policy}?{sampler}", "--out", out),
            *("--iterations", 1, "--round-episodes", episodes, "--epochs", 1, "--explore-with", "original"),
            *options,
        )
        # The run's own episodes come last, and hold more than the opening round's.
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
    print(json.dumps(measure(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])))

"""Today's MuJoCo against 3.3.7, with and without the correction: python benchmarks/physics.py FOLDER

Run it again with the same folder to go on. uv fetches MuJoCo 3.3.7, and a Python that it has a build for.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from common import ROOT, save

LAST_COMMIT_ON_3_3_7, SCRIPT_COMMIT = "da5d6ff", "afb77c4"
REFERENCE_PYTHON = ["uv", "run", "--no-project", "--python", "3.12", "--with"]
TIPPED_DEGREES, OFF_ITS_SUPPORT_MM = 10, 10


def differences(folder, kind):
    """For each task: millimetres, millimetres of height and degrees [starts], of the worst object."""
    for path in sorted((folder / "reference").glob("*.npz")):
        old, new = np.load(path)["poses"], np.load(folder / kind / path.name)["poses"]
        moved = 1000 * (new[..., :3] - old[..., :3])
        turned = 2 * np.degrees(np.arccos(np.abs((old[..., 3:] * new[..., 3:]).sum(axis=2)).clip(max=1)))
        measures = np.linalg.norm(moved, axis=2), np.abs(moved[..., 2]), turned
        yield path.stem.replace(".", "/"), np.array(measures).max(axis=2)


def summarise(folder, kind):
    by_task = dict(differences(folder, kind))
    distance, height, angle = np.concatenate(list(by_task.values()), axis=1)
    replayed = np.concatenate([np.load(path)["replayed"] for path in (folder / kind).glob("*.npz")])
    return {
        "starts": len(distance),
        "within_mm": {str(limit): int((distance <= limit).sum()) for limit in (0.1, 1, 5)},
        "worst_mm": distance.max(),
        "tipped_or_off_support": int(((angle > TIPPED_DEGREES) | (height > OFF_ITS_SUPPORT_MM)).sum()),
        "recorded_successes": len(replayed),
        "replayed_successes": int(replayed.sum()),
        "tasks_over_1_mm": {
            task: {"starts": int((found[0] > 1).sum()), "worst_mm": round(found[0].max(), 1)}
            for task, found in by_task.items()
            if found[0].max() > 1
        },
    }


if __name__ == "__main__":
    folder, script = Path(sys.argv[1]).resolve(), ROOT / "benchmarks" / "physics_runs.py"
    old = f"ctxrl[libero] @ git+{ROOT.as_uri()}@{LAST_COMMIT_ON_3_3_7}"
    # That script as it was written for that release's modules.
    old_script = subprocess.check_output(
        ["git", "-C", ROOT, "show", f"{SCRIPT_COMMIT}:benchmarks/{script.name}"]
    )
    subprocess.run(
        [*REFERENCE_PYTHON, old, "python", "-", folder, "reference"], input=old_script, check=True, cwd="/"
    )
    results = {}
    for kind in ("corrected", "uncorrected"):
        subprocess.run([sys.executable, script, folder, kind], check=True)
        results[kind] = summarise(folder, kind)
    save("physics", results)
    print(json.dumps(results, indent=1))

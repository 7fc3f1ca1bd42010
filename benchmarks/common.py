"""What the benchmarks share: running the real program, and keeping results with their hardware."""

import json
import os
import platform
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]


def ctxrl(*arguments):
    """A command's JSON result, with its wall time under `seconds`."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "ctxrl", *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout) | {"seconds": time.perf_counter() - started}


def save(name, results):
    machine = {"cpus": len(os.sched_getaffinity(0)), "platform": platform.machine()}
    path = ROOT / "benchmarks" / "results" / f"{name}.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"machine": machine, "results": results}, indent=1) + "\n")

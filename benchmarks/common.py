"""What the benchmarks share: running the real program, and keeping results with their hardware."""

import contextlib
import json
import os
import platform
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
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


def memory_gb(pid):
    """Of each process below that one, parents first. Pages that several share are split among them."""
    found = []
    with contextlib.suppress(OSError, IndexError):  # A process may end at any moment.
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                kilobytes = Path(f"/proc/{child}/smaps_rollup").read_text().split("Pss:")[1].split()[0]
                found += [int(kilobytes) * 1024 / 1e9, *memory_gb(child)]
    return found


def watched(*arguments):
    """As `ctxrl`, with the peak memory of all its processes together, and of the command's own."""
    with ThreadPoolExecutor(1) as background:
        running, total, own = background.submit(ctxrl, *arguments), 0, 0
        while not running.done():
            sizes = memory_gb(os.getpid()) or [0]
            total, own = max(total, sum(sizes)), max(own, sizes[0])
            time.sleep(2)
    return running.result() | {"peak_gb": total, "own_peak_gb": own}


def save(name, results):
    machine = {"cpus": len(os.sched_getaffinity(0)), "platform": platform.machine()}
    path = ROOT / "benchmarks" / "results" / f"{name}.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"machine": machine, "results": results}, indent=1) + "\n")

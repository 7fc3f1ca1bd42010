"""The demo on three seeds, with its wall time and its processes' peak memory: python benchmarks/demo.py"""

import contextlib
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import ROOT, ctxrl, save

from ctxrl.cli.pages.charts import drawn
from ctxrl.cli.pages.demo import demo_curve


def descendants_gb(pid):
    """Resident memory, with shared libraries counted once for each process."""
    total = 0
    with contextlib.suppress(OSError):  # A process may end at any moment.
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                pages = int(Path(f"/proc/{child}/statm").read_text().split()[1])
                total += pages * os.sysconf("SC_PAGE_SIZE") / 1e9 + descendants_gb(child)
    return total


def measure(seed):
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as background:
        running, peak = background.submit(ctxrl, "demo", "--seed", seed, "--out", folder), 0
        while not running.done():
            peak = max(peak, descendants_gb(os.getpid()))
            time.sleep(0.2)
        result = running.result()
        if seed == 0:
            (ROOT / "docs/demo.png").write_bytes(drawn(demo_curve(Path(folder)), "png"))
        stages = {
            name: ctxrl("store", "info", Path(folder, name))["steps"] for name in ("search", "finetuned")
        }
    rates = {name: result[name]["success_rate"] for name in ("before", "after")}
    return {"seed": seed, **rates, "steps": stages, "seconds": result["seconds"], "peak_gb": peak}


if __name__ == "__main__":
    results = []
    for seed in range(3):
        results.append(measure(seed))
        print(results[-1], flush=True)
    save("demo", results)

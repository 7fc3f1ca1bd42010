"""`auto` against both papers' methods, on real LIBERO: python benchmarks/study.py [FOLDER | --draw]

Runs are kept in FOLDER (by default runs/study), so a repeated command resumes. It ends by writing its tables
and plot into the docs, which is all that --draw does, from the committed results.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import save
from study_report import write_docs
from study_runs import ABLATED, COLD, WARM, before, methods_of, run


def measure(folder):
    targets = COLD + WARM + ABLATED
    cases = [
        (target, name, method, seed)
        for target in targets
        for name, method in methods_of(target).items()
        for seed in range(target.seeds)
    ]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = {"before": dict(pool.map(lambda target: (target.task, before(folder, target)), targets))}
        results["runs"] = []
        for record in pool.map(lambda case: run(folder, *case), cases):
            print({key: value for key, value in record.items() if key != "episodes"}, flush=True)
            results["runs"].append(record)
    save("study", results)


if __name__ == "__main__":
    if sys.argv[1:] != ["--draw"]:
        measure(Path(sys.argv[1] if sys.argv[1:] else "runs/study"))
    write_docs()

"""Every command's wall time, start-up included: python benchmarks/commands.py [LARGE]

LARGE is the large store's episodes, 1,000 by default. It needs `uv pip install py-spy`.
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from common import save

CTXRL = [sys.executable, "-m", "ctxrl"]
TASK, SUITE = "--task libero_90/44", "--task libero_object"  # Nothing was tuned on either.
PROFILED = {"state": "eval suite-base --episodes 3", "pixels": "eval seeing --episodes 20"}
QUICK, REPEATS = 2, 5  # A command of under that many seconds is timed that often.


def cases(large):
    pixels = "--obs pixels --image-size 128"
    return {
        "--help": "--help",
        "finetune --help": "finetune --help",
        "tasks": "tasks",
        "doctor": "doctor",
        "collect, 10": f"collect {TASK} --policy scripted --out small",
        "collect, large": f"collect {TASK} --policy scripted --episodes {large} --out large",
        "collect, suite": f"collect {SUITE} --policy scripted --episodes 1 --out suite",
        "collect, pixels": f"collect {TASK} --policy scripted {pixels} --out frames",
        "collect, failures": f"collect {TASK} --policy random --episodes 4 --out failures",
        "collect, failures, pixels": f"collect {TASK} --policy random --episodes 2 {pixels} --out seen",
        "store info, 10": "store info small",
        "store info, large": "store info large",
        "store export, 10": "store export small --out small.hdf5",
        "store export, large": "store export large --out large.hdf5",
        "store import, 10": "store import small.hdf5 --out small-again",
        "store import, large": "store import large.hdf5 --out large-again",
        "pretrain, 10": "pretrain small --updates 300 --out base",
        "pretrain, large": "pretrain large --updates 300 --out large-base",
        "pretrain, suite": "pretrain suite --updates 300 --out suite-base",
        "pretrain, pixels": "pretrain frames --updates 300 --out seeing",
        "search-prompts, 10": "search-prompts --policy base --enough 5 --rounds 1 --out search",
        "train-disc, 10": "train-disc small failures --out disc",
        "train-disc, large": "train-disc large failures --out large-disc",
        "train-disc, pixels": "train-disc frames seen --out seeing-disc",
        "finetune, 10": "finetune search --steps 1000 --out tuned",
        "finetune, large": "finetune large-base --steps 1000 --out large-tuned",
        "finetune, pixels": "finetune seeing --steps 500 --out seeing-tuned",
        "eval, 1": "eval base --episodes 1 --out one",
        "eval, 10": "eval base --episodes 10 --out ten",
        "eval, 50": "eval tuned --out fifty",
        "eval, suite": "eval suite-base --episodes 1 --out suite-eval",
        "eval, pixels": "eval seeing --episodes 10 --out seeing-eval",
        "compare, 10": "compare ten fifty",
        "compare, large": "compare large large",
        "report, 10": "report small",
        "report, large": "report large",
    }


def seconds(command):
    started = time.perf_counter()
    done = subprocess.run([*CTXRL, *command.split()], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command}: {done.stderr}")
    return time.perf_counter() - started


def timed(command):
    first = seconds(command)
    if first > QUICK or "--out" in command:
        return {"seconds": round(first, 2)}
    return {"seconds": round(statistics.median(seconds(command) for _ in range(REPEATS)), 2)} | {
        "first": round(first, 2)
    }


def shares(command):
    """Of the samples of all its processes. Importing a library counts against it, whichever library."""
    spy = ["py-spy", "record", "--subprocesses", "--format", "raw", "--rate", "50", "--output", "samples"]
    subprocess.run([*spy, "--", *CTXRL, *command.split()], capture_output=True)
    counts = Counter()
    for line in Path("samples").read_text().splitlines():
        stack, _, samples = line.rpartition(" ")
        if "_find_and_load" in stack:
            part = "imports"
        elif "ctxrl/backends/envs/" in stack:
            part = "simulator_and_renderer"
        else:
            part = "network" if "decide (" in stack and "ctxrl/backends/policies/" in stack else "other"
        counts[part] += int(samples)
    return {part: round(count / counts.total(), 3) for part, count in counts.items()}


if __name__ == "__main__":
    large, results = int(sys.argv[1]) if sys.argv[1:] else 1000, {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name, command in cases(large).items():
            results[name] = {"command": command} | timed(command)
            print(name, results[name], flush=True)
        for name, command in PROFILED.items():
            results[f"shares, {name}"] = {"command": command} | shares(command)
            print(name, results[f"shares, {name}"], flush=True)
    save("commands", results)
